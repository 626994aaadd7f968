"""The family `wide`, one block for a matrix up to n = 256. On the emulator and on the GPU."""

from dataclasses import replace

import pytest
import torch

from emulator import emulate
from families import factor_on_gpu
from fastchol.dispatch import Routing, find_route
from fastchol.engines.base import Problem
from fastchol.engines.cuda.engine import CudaEngine
from fastchol.runtime.device import open_device
from fastchol.runtime.plan import Card
from matrices import B200, H100, dense, first_bad_pivot, poison_upper, rbf, residual

WIDE = {"family": "wide"}
both_ways = pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])


def factor(data, on_gpu, options=WIDE, **how):
    card, problem = open_device(0).card if on_gpu else H100, Problem(*data.shape[:2])
    if WIDE not in CudaEngine().candidates(problem, card):
        pytest.skip("needs more shared memory")
    plan = CudaEngine().plan(problem, card, options)
    return factor_on_gpu(plan, data).cpu() if on_gpu else emulate(plan, data, **how)


@both_ways
@pytest.mark.parametrize("n", [129, 160, 203, 256])
def test_easy_hard_and_graded_matrices(on_gpu, n):
    data = torch.cat([dense(1, n), rbf(1, n)])
    scales = 2.0 ** torch.randint(-60, 60, (n,), generator=torch.Generator().manual_seed(n))
    result = factor(poison_upper(data * scales[:, None] * scales), on_gpu, seed=n)
    assert residual(data, result / scales[:, None]) < 3e-7 and not result.triu(1).any()


@both_ways
def test_two_whole_tiles_get_the_dataflow_kernels_bits_under_any_schedule(on_gpu):
    data = dense(300 if on_gpu else 1, 256)
    expected = factor(data, on_gpu, {"family": "dataflow", "express": 0})
    assert all(torch.equal(factor(data, on_gpu, seed=seed), expected) for seed in range(4))


@both_ways
def test_a_bad_pivot_in_either_round_shows_where_it_is(on_gpu):
    data = dense(5, 160)
    for matrix, (place, poison) in enumerate([(0, 0.0), (79, torch.nan), (80, -1.0), (159, torch.inf)]):
        data[matrix, place, place] = poison
    result = factor(data, on_gpu)
    assert first_bad_pivot(result) == [1, 80, 81, 160, 0] and residual(data[4:], result[4:]) < 3e-7


def test_it_is_the_default_for_batches_that_keep_the_card_busy():
    shapes = {(33, 129): False, (34, 224): True, (64, 256): False, (67, 256): True, (4000, 129): True}
    assert {shape: find_route(Problem(*shape), H100, Routing()).plan.name == "wide" for shape in shapes} == shapes
    assert {"family": "dataflow"}.items() <= CudaEngine().candidates(Problem(4000, 129), H100)[1].items()


def test_it_is_a_candidate_where_it_fits():
    def is_offered(problem, card):
        return WIDE in CudaEngine().candidates(problem, card)

    assert [is_offered(Problem(64, n), B200) for n in (128, 129, 256, 257)] == [False, True, True, False]
    assert [is_offered(Problem(64, n), Card((8, 9), 128, 101376)) for n in (192, 193)] == [True, False]
    assert not is_offered(replace(Problem(64, 200), dtype="float64"), H100)
