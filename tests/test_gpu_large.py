"""The six families on large matrices, through each engine that serves them."""

import pytest
import torch

from families import built_plan
from fastchol.dispatch import ENGINES
from fastchol.engines.base import Problem
from fastchol.runtime.device import open_device
from fastchol.runtime.executor import Executor
from matrices import CONDS
from reference import generate_input, judge

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=[(n, case) for n in (8191, 16384, 24001) for case in CONDS], ids=str)
def data(request):
    n, case = request.param
    if torch.cuda.mem_get_info()[1] < 64 * n * n:
        pytest.skip("needs more GPU memory")
    return generate_input(1, n, CONDS[case], n, case)


@pytest.mark.parametrize("engine", ["cuda", "triton", "cute"])
def test_every_family_passes_the_checker(data, engine):
    device, n = open_device(0), data.shape[-1]
    candidates = ENGINES[engine].candidates(Problem(1, n, precision="fast"), device.card)
    if not candidates:
        pytest.skip(f"{engine} does not serve this card")
    verdict = judge(data, Executor(device, built_plan(engine, 1, n, candidates[0]))(data))
    assert verdict.passed, verdict.message
