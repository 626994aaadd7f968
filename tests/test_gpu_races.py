"""Races between blocks, which racecheck cannot see: stale data must change the bits."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from fastchol.engines.base import Problem
from fastchol.engines.cuda.plans import Dataflow
from fastchol.runtime.device import open_device
from fastchol.runtime.executor import Executor
from matrices import dense, rbf, residual

pytestmark = pytest.mark.gpu

# (batch, n, fast, express)
CASES = [(2, 1024, True, True), (3, 643, False, True), (50, 512, True, False), (9, 900, False, False)]
CHILD_ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}


def assert_repeatable(batch, n, fast, express, calls, debug=()):
    device = open_device(0)
    plan = Dataflow(Problem(batch, n), device.card, fast, express=express, debug=debug).plan()
    executor = Executor(device, plan)
    inputs = [dense(batch, n, seed, "cuda") for seed in (1, 2)]
    inputs[1][-1] = rbf(1, n, "cuda")[0]  # in fast precision, every other call has a redo
    expected = [executor(data) for data in inputs]
    assert max(map(residual, inputs, expected)) < 5e-4
    output = torch.empty_like(inputs[0])
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    for call in range(calls + calls // 4):
        output.fill_(torch.nan)
        if call < calls:  # the calls after these find the other input's finite leftovers instead
            workspace.fill_(255)
        executor.run(inputs[call % 2], output, workspace)
        differences += (output != expected[call % 2]).sum()
    assert differences.item() == 0


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("debug", [(), (("DELAYS", 1),)], ids=["plain", "delays"])
def test_alternating_inputs_give_the_same_bits(case, debug):
    assert_repeatable(*case, calls=1000, debug=debug)


def test_the_same_while_another_process_keeps_the_gpu_busy():
    script = (
        "import time, torch; a = torch.randn(4096, 4096, device='cuda'); a @ a\n"
        "print(flush=True); end = time.time() + 60\n"
        "while time.time() < end: (a @ a).sum().item()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as rival:
        try:
            rival.stdout.readline()
            for case in CASES:
                assert_repeatable(*case, calls=1000)
            assert rival.poll() is None
        finally:
            rival.kill()


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_compute_sanitizer_is_clean():
    def sanitize(tool):
        command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=9", "--kernel-name=kns=cholesky_"]
        command += [sys.executable, Path(__file__).with_name("sanitized.py")]
        environment = {**CHILD_ENVIRONMENT, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)

    with ThreadPoolExecutor() as pool:
        for result in pool.map(sanitize, ("memcheck", "racecheck", "synccheck")):
            assert result.returncode == 0 and "all factored" in result.stdout, result.stdout + result.stderr
