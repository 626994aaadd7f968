"""Races between blocks, which racecheck cannot see: stale data must change the bits."""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from families import ABREAST, SANITIZED, built_plan, sanitized_plan
from fastchol.runtime.device import open_device
from fastchol.runtime.executor import Executor
from matrices import dense, from_fast_pass, rbf, residual

pytestmark = pytest.mark.gpu

PANELS = {"family": "panels", "fitted": 0}
CASES = [
    ("cuda", 300, 160, {"family": "wide"}),
    ("cuda", 60, 256, {"family": "pair"}),
    *(("cuda", 900, 64, {"family": family}) for family in ("block", "warp")),
    *((engine, 264, 512, {"family": "dataflow", "resident": 1}) for engine in ("cuda", "portable")),
    ("cuda", 2, 1024, {"family": "dataflow", "express": 1}),
    ("cuda", 3, 643, {"family": "dataflow", "fast": 0, "express": 1}),
    ("cuda", 50, 512, {"family": "dataflow", "express": 0, "group": 8}),
    ("cuda", 9, 900, {"family": "dataflow", "fast": 0, "express": 0}),
    ("cuda", 3, 1412, {"family": "dataflow", "express": 1, "tall": 1, "band": 3}),
    ("cuda", 3, 1924, {**ABREAST, "express": 1, "band": 4}),
    ("cuda", 20, 1156, {**ABREAST, "express": 0, "band": 3}),
    ("portable", 3, 1412, {"family": "dataflow", "express": 1, "tall": 1, "band": 3}),
    ("portable", 50, 512, {"family": "dataflow", "express": 0}),
    ("portable", 9, 900, {"family": "dataflow", "fast": 0, "express": 0}),
    ("float64", 3, 643, {"family": "dataflow", "express": 1}),
    ("float64", 30, 512, {"family": "dataflow", "express": 0, "group": 8}),
    *((engine, 3, 1412, {**PANELS, "width": 384, "tall": 1}) for engine in ("cuda", "triton", "cute")),
    *((engine, 5, 643, {**PANELS, "width": 256, "fast": 0}) for engine in ("cuda", "triton", "cute")),
    ("cuda", 30, 1024, {**PANELS, "width": 384, "tall": 1, "express": 1}),
]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, (*case[:3], case[3]["family"]))))
CHILD_ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}


def assert_repeatable(engine, batch, n, options, calls=200, **switches):
    plan = built_plan(engine, batch, n, options, **switches)
    executor = Executor(open_device(0), plan)
    inputs = [dense(batch, n, seed, "cuda").to(getattr(torch, plan.inputs[0].dtype)) for seed in (1, 2)]
    inputs[1][-1] = rbf(1, n, "cuda")[0]  # in fast precision, every other call has a redo
    expected = [executor(data) for data in inputs]
    assert max(map(residual, inputs, expected)) < 5e-4
    assert from_fast_pass(expected[0].float()) == [plan.name.endswith("fast")] * batch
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


@every_case
@pytest.mark.parametrize("switches", [{}, {"DELAYS": 1}], ids=["plain", "delays"])
def test_alternating_inputs_give_the_same_bits(case, switches):
    assert_repeatable(*case, **switches)


@pytest.fixture
def rival():
    script = (
        "import time, torch; a = torch.randn(4096, 4096, device='cuda'); a @ a\n"
        "print(flush=True); end = time.time() + 120\n"
        "while time.time() < end: (a @ a).sum().item()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.kill()


@pytest.mark.starts_python
def test_the_bits_stay_the_same_while_another_process_keeps_the_gpu_busy(rival):
    """All cases are in one test, so that parallel workers start only one rival."""
    for case in CASES:
        with contextlib.suppress(pytest.skip.Exception):  # the test above shows which are skipped
            assert_repeatable(*case, calls=40)
    assert rival.poll() is None


@pytest.mark.starts_python
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("engine", SANITIZED)
def test_compute_sanitizer_is_clean(engine):
    tools = ("memcheck", "racecheck", "synccheck")
    for (n, options), tool in itertools.product(SANITIZED[engine], tools):
        sanitized_plan(engine, n, options, tool)

    def sanitize(tool):
        command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=9"]
        command += [sys.executable, Path(__file__).parents[1] / "families.py", engine, tool]
        environment = {**CHILD_ENVIRONMENT, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)

    with ThreadPoolExecutor() as pool:
        for result in pool.map(sanitize, tools):
            assert result.returncode == 0 and "all factored" in result.stdout, result.stdout + result.stderr
