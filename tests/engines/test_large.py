"""Large matrices, through each engine that serves them."""

import pytest
import torch

from families import built_plan
from fastchol.dispatch import ENGINES, choose_plan
from fastchol.engines.base import Problem
from fastchol.runtime.device import open_device
from fastchol.runtime.executor import Executor
from matrices import CONDS, from_fast_pass, good, make_room, probed_residual
from reference import generate_input, judge

pytestmark = pytest.mark.gpu

SHAPES = [(n, case) for n in (4100, 8191, 16384, 32768) for case in CONDS]
SHAPES += [(24001, "dense"), (24001, "lowrank")]  # large and ragged: one is kept by the fast pass, and one redone
INPUTS = [pytest.param(shape, marks=[pytest.mark.alone] * (shape[0] > 8192)) for shape in SHAPES]
LIMITS = {"fast": 5e-4, "full": 5e-6}  # the checker's tolerance grows with n, to 8% of the norm

# Each engine's default, and Triton's last candidate, the blocked family, which is all that Turing has.
ROUTES = [(engine, 0, precision) for engine in ("cuda", "triton", "cute") for precision in LIMITS]
ROUTES += [("triton", -1, "full")]
every_route = pytest.mark.parametrize(("engine", "choice", "precision"), ROUTES)


def factor_of(data, engine, choice, precision):
    device, n = open_device(0), data.shape[-1]
    candidates = ENGINES[engine].candidates(Problem(1, n, precision=precision), device.card)
    if not candidates:
        pytest.skip(f"{engine} does not serve this card")
    executor = Executor(device, built_plan(engine, 1, n, candidates[choice], precision=precision))
    output = torch.full_like(data, torch.nan)  # freed memory may still hold the last route's factor
    workspace = torch.full((executor.plan.workspace_bytes,), 255, dtype=torch.uint8, device="cuda")
    executor.run(data, output, workspace)
    return output


@pytest.mark.alone
@every_route
def test_a_matrix_of_more_than_2_to_the_32_entries(engine, choice, precision):
    n = 66_000
    make_room(16 * n * n)
    data = good(1, n)
    factor = factor_of(data, engine, choice, precision)
    assert probed_residual(data, factor) < LIMITS[precision]
    assert from_fast_pass(factor) == [precision == "fast"]
    assert not factor.triu_(1).any()


@pytest.fixture(scope="module", params=INPUTS, ids=str)
def data(request):
    n, case = request.param
    make_room(40 * n * n)
    return generate_input(1, n, CONDS[case], n, case)


@every_route
def test_every_family_passes_the_checker(data, engine, choice, precision):
    factor = factor_of(data, engine, choice, precision)
    verdict = judge(data, factor)
    assert verdict.passed, verdict.message
    assert probed_residual(data, factor) < LIMITS[precision]


def test_every_family_passes_the_checker_in_loose_precision(data):
    device = open_device(0)
    plan = choose_plan(Problem(1, data.shape[-1], precision="loose"), device.card)
    if not plan.name.endswith("loose"):
        pytest.skip("loose precision is fast precision here")
    verdict = judge(data, Executor(device, plan)(data))
    assert verdict.passed, verdict.message
