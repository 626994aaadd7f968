"""The Triton engine on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastchol.engines.base import Problem
from fastchol.engines.triton.engine import TritonEngine
from fastchol.engines.triton.update import has_wide_products
from fastchol.runtime.device import open_device
from fastchol.runtime.executor import Executor
from matrices import dense, make_room, rbf, residual
from reference import FAMILIES, check_implementation, generate_input

pytest.importorskip("triton")
pytestmark = pytest.mark.gpu

ENGINE = TritonEngine()


def executor(batch, n, precision="full", **options):
    device, problem = open_device(0), Problem(batch, n, precision=precision)
    if options.get("family") == "panels" and not has_wide_products(device.card):
        pytest.skip("the large route needs Hopper or Blackwell")
    plan = ENGINE.plan(problem, device.card, options or ENGINE.candidates(problem, device.card)[0])
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda kernel: kernel.build(device.card.architecture), {step.kernel for step in plan.launches}))
    return Executor(device, plan)


def factor_of(run, data):
    """The factor from poisoned memory and a poisoned upper triangle: directly, then twice as a graph, bit for bit."""
    lower = data.tril() + torch.full_like(data, torch.nan).triu(1)
    output = torch.empty_like(data)
    workspace = torch.empty(run.plan.workspace_bytes + 1024, dtype=torch.uint8, device="cuda")
    results = []
    for _ in range(3):
        run.run(lower, output.fill_(torch.nan), workspace.fill_(255))
        assert (workspace[-1024:] == 255).all()
        results.append(output.clone())
    assert all(torch.equal(results[0].view(torch.int32), other.view(torch.int32)) for other in results[1:])
    assert not output.triu(1).any()
    return output


def every_family(n):
    return torch.cat([generate_input(1, n, 4, n, case) for case in FAMILIES])


@pytest.mark.parametrize("n", [1028, 1, 7, 16, 32, 33, 64, 100, 257, 1023])
def test_every_family_passes_the_checker(n):
    data = every_family(n)
    factor = factor_of(executor(len(data), n), data)
    assert check_implementation(data, factor)[0]
    assert residual(data, factor) < 5e-7


@pytest.mark.parametrize(("n", "precision"), [(2052, "fast"), (1283, "fast"), (2052, "full")])
def test_panels_pass_the_checker_with_hard_matrices_among_easy_ones(n, precision):
    data = torch.cat([dense(1, n, device="cuda"), every_family(n), rbf(1, n, "cuda")])
    run = executor(len(data), n, precision, family="panels", width=640, fast=1)
    factor = factor_of(run, data)
    assert check_implementation(data, factor)[0]
    assert residual(data, factor) < (5e-4 if precision == "fast" else 5e-7)
    assert residual(data[-1], factor[-1]) < 5e-7
    # The dense matrix shows that the fast products were right, and not repaired by the redo.
    assert (residual(data[0], factor[0]) > 1e-5) == (precision == "fast")


@pytest.mark.parametrize("family", ["blocked", "panels"])
def test_full_precision_is_as_accurate_as_torch(family):
    n = 4096
    data = torch.cat([dense(1, n, device="cuda"), rbf(1, n, "cuda"), generate_input(1, n, 4, 1, "lowrank")])
    factors = executor(3, n, family=family, width=512)(data)
    for matrix, factor in zip(data, factors, strict=True):
        assert residual(matrix, factor) < 2 * residual(matrix, torch.linalg.cholesky(matrix))


@pytest.mark.parametrize(("n", "pivot"), [(32, 9), (300, 270)])
def test_a_failed_pivot_shows_there_and_nowhere_earlier(n, pivot):
    data = dense(2, n, device="cuda")
    data[0, pivot, pivot] = 0
    factor = executor(2, n)(data)
    assert factor[0].diagonal().isfinite().tolist() == [True] * pivot + [False] * (n - pivot)
    assert residual(data[1], factor[1]) < 5e-7


@pytest.mark.parametrize(("n", "scale"), [(32, 2.0**-128), (300, 2.0**-100), (300, 2.0**120)])
def test_the_scale_does_not_matter(n, scale):
    data = dense(2, n, device="cuda") * scale
    assert residual(data, executor(2, n)(data)) < (1e-5 if scale < 2.0**-126 else 5e-7)


@pytest.mark.alone
@pytest.mark.parametrize("family", ["blocked", "panels"])
def test_entries_past_two_to_the_31(family):
    batch, n = 2100, 1024
    make_room(40 << 30)
    data = dense(1, n, device="cuda") * torch.linspace(1, 2, batch, device="cuda")[:, None, None]
    factor = executor(batch, n, "fast", family=family, width=512)(data)
    assert residual(data[-3:], factor[-3:]) < (5e-7 if family == "blocked" else 3e-4)
    del data, factor
    torch.cuda.empty_cache()
