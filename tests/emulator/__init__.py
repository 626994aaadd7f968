"""Runs a plan's real CUDA source on the CPU: g++ compiles it against an emulation of ptx.cuh (see machine.h)."""

import ctypes
import functools
import platform
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from fastchol.runtime.compiler import cached_build
from fastchol.runtime.plan import Address, Buffer

HERE = Path(__file__).parent
FLAGS = ["-std=c++20", "-O2", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-fno-gnu-unique"]
FLAGS += ["-mf16c", "-mfma", "-fcf-protection=none"] if platform.machine() == "x86_64" else []
GUARD = 4096


class HostCall(NamedTuple):
    """Stands in a plan for a launch that a test writes in Python: `run(*arguments)`."""

    run: object
    arguments: tuple


@functools.cache
def build(kernel):
    files = {
        **kernel.sources,
        **{p.name: p.read_text() for p in sorted(HERE.iterdir()) if p.suffix in (".h", ".cuh", ".cpp")},
    }
    flags = [*FLAGS, f'-DKERNEL_FILE="{kernel.file}"', f"-DKERNEL_ENTRY={kernel.entry}"]
    flags += [f"-D{name}={value}" for name, value in kernel.defines]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "kernel.so"

        def compile_library():
            for name, text in files.items():
                (Path(folder) / name).write_text(text)
            subprocess.run(["g++", *flags, "launch.cpp", "-o", library], cwd=folder, check=True)
            return library.read_bytes()

        library.write_bytes(cached_build((flags, files), compile_library))
        launch = ctypes.CDLL(str(library)).launch
    launch.restype = ctypes.c_char_p
    return launch


def emulate(plan, data, resident=3, seed=0, blank=255, workspace=None):
    """The plan's output. Writes past output or workspace, and dirty control words, are errors.

    Both start with every byte `blank`, which is NaN by default. At most `resident` blocks run at once.
    `workspace` receives a copy of the final workspace.
    """
    sizes = {
        Buffer.OUTPUT: 4 * data.numel(),
        Buffer.WORKSPACE: plan.workspace_bytes,
        Buffer.CONTROL: 4 * plan.control_words,
    }
    fenced = {buffer: torch.full((size + 2 * GUARD,), 255, dtype=torch.uint8) for buffer, size in sizes.items()}
    memory = {buffer: whole[GUARD:-GUARD] for buffer, whole in fenced.items()}
    memory[Buffer.CONTROL].zero_(), memory[Buffer.OUTPUT].fill_(blank), memory[Buffer.WORKSPACE].fill_(blank)
    memory[Buffer.INPUT] = data.contiguous()
    before = memory[Buffer.INPUT].clone()
    for launch in plan.launches:
        words = [memory[a.buffer].data_ptr() + a.offset if isinstance(a, Address) else a for a in launch.arguments]
        if isinstance(launch, HostCall):
            launch.run(*words)
            continue
        packed = (ctypes.c_uint64 * len(words))(*words)
        fault = build(launch.kernel)(packed, launch.blocks, launch.threads, launch.shared_bytes, resident, seed)
        assert fault is None, fault
    for buffer, whole in fenced.items():
        assert (whole[:GUARD] == 255).all() and (whole[-GUARD:] == 255).all(), f"wrote outside {buffer}"
    assert not memory[Buffer.CONTROL].any(), "control words were left dirty"
    assert torch.equal(memory[Buffer.INPUT].view(torch.int32), before.view(torch.int32)), "the input was changed"
    if workspace is not None:
        workspace.copy_(memory[Buffer.WORKSPACE])
    return memory[Buffer.OUTPUT].view(torch.float32).view(data.shape)
