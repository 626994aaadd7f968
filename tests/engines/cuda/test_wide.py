"""The families `wide` and `pair`, one block or two for a matrix up to n = 256. On the emulator and on the GPU."""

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
from matrices import A100, B200, H100, dense, first_bad_pivot, poison_upper, rbf, residual

WIDE, PAIR = {"family": "wide"}, {"family": "pair"}
both_families = pytest.mark.parametrize("family", [WIDE, PAIR], ids=["wide", "pair"])
both_ways = pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])


def factor(data, on_gpu, options, **how):
    card, problem = open_device(0).card if on_gpu else H100, Problem(*data.shape[:2])
    if options in (WIDE, PAIR) and options not in CudaEngine().candidates(problem, card):
        pytest.skip("needs a larger card")
    plan = CudaEngine().plan(problem, card, options)
    return factor_on_gpu(plan, data).cpu() if on_gpu else emulate(plan, data, **how)


@both_ways
@both_families
@pytest.mark.parametrize("n", [129, 160, 203, 256])
def test_easy_hard_and_graded_matrices(on_gpu, family, n):
    data = torch.cat([dense(1, n), rbf(1, n)])
    scales = 2.0 ** torch.randint(-60, 60, (n,), generator=torch.Generator().manual_seed(n))
    result = factor(poison_upper(data * scales[:, None] * scales), on_gpu, family, seed=n)
    assert residual(data, result / scales[:, None]) < 3e-7 and not result.triu(1).any()


@both_ways
@both_families
def test_two_whole_tiles_get_the_dataflow_kernels_bits_under_any_schedule(on_gpu, family):
    data = dense(1 if not on_gpu else 300 if family == WIDE else 48, 256)
    expected = factor(data, on_gpu, {"family": "dataflow", "express": 0})
    assert all(torch.equal(factor(data, on_gpu, family, seed=seed), expected) for seed in range(4))


@both_ways
@both_families
def test_a_bad_pivot_in_either_round_shows_where_it_is(on_gpu, family):
    data, half = dense(5, 160), 80 if family == WIDE else 128
    for matrix, (place, poison) in enumerate([(0, 0.0), (half - 1, torch.nan), (half, -1.0), (159, torch.inf)]):
        data[matrix, place, place] = poison
    result = factor(data, on_gpu, family)
    assert first_bad_pivot(result) == [1, half, half + 1, 160, 0] and residual(data[4:], result[4:]) < 3e-7


def test_a_matrix_gets_two_blocks_while_the_card_has_clusters_and_room():
    def names(card, shapes):
        return [find_route(Problem(*shape), card, Routing()).plan.name for shape in shapes]

    assert names(H100, [(1, 129), (66, 256), (67, 256), (4000, 129)]) == ["pair", "pair", "wide", "wide"]
    assert names(A100, [(27, 129), (28, 224), (54, 256)]) == ["dataflow/full", "wide", "dataflow/full"]
    assert {"family": "dataflow"}.items() <= CudaEngine().candidates(Problem(4000, 129), H100)[1].items()


def test_wide_is_a_candidate_where_it_fits():
    def is_offered(problem, card):
        return WIDE in CudaEngine().candidates(problem, card)

    assert [is_offered(Problem(64, n), B200) for n in (128, 129, 256, 257)] == [False, True, True, False]
    assert [is_offered(Problem(64, n), Card((8, 9), 128, 101376)) for n in (192, 193)] == [True, False]
    assert not is_offered(replace(Problem(64, 200), dtype="float64"), H100)
