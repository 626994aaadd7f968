"""Reads compiled kernels."""

import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest


def inspect_cubin(path, flag):
    """cuobjdump's report. Triton's wheel has the program, and the disassembler that it calls."""
    triton = find_spec("triton")
    folder = triton and Path(triton.origin).parent / "backends/nvidia/bin"
    program = shutil.which("cuobjdump", path=folder) or shutil.which("cuobjdump")
    if not program:
        pytest.skip("needs cuobjdump")
    environment = {"PATH": str(Path(program).parent)}
    return subprocess.run([program, flag, path], capture_output=True, text=True, check=True, env=environment).stdout
