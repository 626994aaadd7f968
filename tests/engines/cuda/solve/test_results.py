"""The solves' kernels on a GPU: accuracy beside torch's, races, and the sanitizers."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import solve_cases
from solve_cases import KINDS, Case, on_device

pytestmark = pytest.mark.gpu

OPERATIONS = ("solve_triangular", "cholesky_solve", "triangular_inverse", "cholesky_inverse", "cholesky_backward")


def check(case, **options):
    inputs = case.inputs(device="cuda")
    case.check(inputs, on_device(case, **options)(*inputs))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("batch", "n"), [(300, 12), (40, 32), (9, 61), (5, 128), (3, 131), (2, 900)])
def test_every_operation(batch, n, dtype):
    for operation in OPERATIONS:
        for on in ("", "upper sides_column_major result_column_major"):
            for lines in (1, 7, n + 3) if "solve" in operation else (0,):
                check(Case(operation, batch, n, lines, on, dtype=dtype))


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("n", [12, 128, 1100])
def test_hard_matrices(kind, n):
    batch = 30 if n == 12 else 3  # enough entries for the errors to be more than chance
    for on in ("", "transposed", *(["unit"] if kind == "lu" else [])):
        for lines in (16, n + 40):
            check(Case("solve_triangular", batch, n, lines, on, kind))
    for operation in OPERATIONS[2:]:
        check(Case(operation, batch, n, kind=kind))


@pytest.mark.parametrize("n", [12, 32, 50, 90, 128])
def test_spd_solve(n):
    for on in ("", "upper result_column_major"):
        check(Case("spd_solve", 200, n, 3, on))


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (Case("cholesky_solve", 2, 2100, 1), {}),
        (Case("cholesky_solve", 150, 515, 5), {}),
        (Case("cholesky_backward", 300, 128), {}),
        (Case("solve_triangular", 2, 1412, 300, "upper"), {"band": 3}),
        (Case("cholesky_inverse", 3, 1024), {"portable": True}),
        (Case("cholesky_backward", 50, 516), {}),
        (Case("cholesky_backward", 2, 900, dtype="float64"), {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("debug", [(), (("DELAYS", 1),)], ids=["plain", "delays"])
def test_alternating_inputs_give_the_same_bits(case, options, debug):
    """Stale data must change the bits: it is NaN in the first calls, and the other input's in the last."""
    executor = on_device(case, debug=debug if case.n > 128 else (), **options)
    inputs = [case.inputs(seed, "cuda") for seed in (1, 2)]
    expected = [executor(*each) for each in inputs]
    case.check(inputs[0], expected[0])
    output = torch.empty_like(expected[0])
    workspace = torch.empty(executor.plan.workspace_bytes, dtype=torch.uint8, device="cuda")
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    for call in range(100):
        output.fill_(torch.nan)
        if call < 70:
            workspace.fill_(255)
        executor.run(*inputs[call % 2], output, workspace)
        differences += (output != expected[call % 2]).sum()
    assert differences.item() == 0


@pytest.mark.alone
def test_offsets_past_two_to_the_31():
    """The last of many equal matrices comes out as the first."""
    for batch, n, lines in ((9_000_000, 16, 1), (140_000, 128, 9), (8_300, 512, 1), (8_300, 512, 17)):
        one = Case("cholesky_solve", 1, n, lines)
        triangle, sides = one.inputs(device="cuda")
        result = on_device(Case(one.operation, batch, n, lines))(
            triangle.repeat(batch, 1, 1), sides.repeat(batch, 1, 1)
        )
        assert torch.equal(result[-1:], on_device(one)(triangle, sides))


@pytest.mark.starts_python
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_compute_sanitizer_is_clean():
    for case in solve_cases.SANITIZED:
        on_device(case)

    def sanitize(tool):
        command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=9", sys.executable, solve_cases.__file__]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)

    with ThreadPoolExecutor() as pool:
        for result in pool.map(sanitize, ("memcheck", "racecheck", "synccheck")):
            assert result.returncode == 0 and "all solved" in result.stdout, result.stdout + result.stderr
