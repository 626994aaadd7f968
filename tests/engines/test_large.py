"""Large matrices, through each engine that serves them."""

import pytest
import torch

from families import built_plan
from fastchol.dispatch import ENGINES
from fastchol.engines.base import Problem
from fastchol.engines.triton.engine import TRITON_PANELS_ABOVE
from fastchol.engines.triton.loose import loose_plan
from fastchol.engines.triton.update import has_wide_products
from fastchol.runtime.device import open_device
from fastchol.runtime.executor import Executor
from matrices import CONDS, from_fast_pass, good, make_room, probed_residual
from reference import generate_input, judge

pytestmark = pytest.mark.gpu

SHAPES = [(n, case) for n in (4100, 8191, 16384) for case in CONDS]
SHAPES += [(n, case) for n in (24001, 32768) for case in ("dense", "lowrank")]  # one is kept, and one redone
LOOSE_SHAPES = [(n, case) for n in (16384, 32768) for case in CONDS] + [(24001, "dense")]
JUDGED_UP_TO = 8192  # beyond, the checker is slow, and far looser than the probes
LIMITS = {"fast": 5e-4, "full": 5e-6}  # the checker's tolerance grows with n, to 8% of the norm

# Each engine's default, and Triton's last candidate, the blocked family, which is all that Turing has.
ROUTES = [(engine, 0, precision) for engine in ("cuda", "triton", "cute") for precision in LIMITS]
ROUTES += [("triton", -1, "full")]

# Making a large input takes longer than factoring it, so each input's cases follow each other. None is loose precision.
CASES = [
    pytest.param(shape, route, marks=[pytest.mark.alone] * (shape[0] > 8192), id="-".join(map(str, (*shape, *name))))
    for shape in sorted({*SHAPES, *LOOSE_SHAPES})
    for route in ROUTES * (shape in SHAPES) + [None] * (shape in LOOSE_SHAPES)
    for name in [route or ["loose"]]
]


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
@pytest.mark.parametrize(("engine", "precision"), [("cuda", "fast"), ("triton", "fast"), ("cute", "full")])
def test_a_matrix_of_more_than_2_to_the_32_entries(engine, precision):
    n = 66_000
    make_room(16 * n * n)
    data = good(1, n)
    factor = factor_of(data, engine, 0, precision)
    assert probed_residual(data, factor) < LIMITS[precision]
    assert from_fast_pass(factor) == [precision == "fast"]
    assert not factor.triu_(1).any()


@pytest.fixture(scope="module")
def input_of():
    """Keeps the last input only."""
    kept = {}

    def make(n, case):
        if (n, case) not in kept:
            kept.clear()
            make_room(40 * n * n)
            kept[n, case] = generate_input(1, n, CONDS[case], n, case)
        return kept[n, case]

    yield make
    kept.clear()


def loose_factor_of(data):
    """In 8 bits from where the tolerance admits them, which is before they are quicker."""
    device = open_device(0)
    if not has_wide_products(device.card):
        pytest.skip("loose precision is fast precision on this card")
    return Executor(device, loose_plan(Problem(1, data.shape[-1]), device.card))(data)


@pytest.mark.parametrize(("shape", "route"), CASES)
def test_every_family_is_factored(input_of, shape, route):
    (n, case), data = shape, input_of(*shape)
    factor = factor_of(data, *route) if route else loose_factor_of(data)
    if not route or n <= JUDGED_UP_TO:
        verdict = judge(data, factor)
        assert verdict.passed, verdict.message
    if route:
        assert probed_residual(data, factor) < LIMITS[route[2]]
        blocked = route[0] == "triton" and n <= TRITON_PANELS_ABOVE  # that family has only full precision
        assert case != "dense" or from_fast_pass(factor) == [route[2] == "fast" and not blocked]
        assert (factor.diagonal(dim1=1, dim2=2) > 0).all() and not factor.triu_(1).any()
