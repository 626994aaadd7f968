"""The factorization in float64, on the emulator and on the GPU."""

from fractions import Fraction

import pytest
import torch

from emulator import emulate
from families import factor_on_gpu
from fastchol.dispatch import choose_plan
from fastchol.engines.base import Problem
from fastchol.engines.cuda.cholesky.dataflow import Dataflow
from fastchol.engines.cuda.engine import CudaEngine
from fastchol.runtime.device import open_device
from fastchol.runtime.plan import Card
from matrices import H100, first_bad_pivot, poison_upper, residual

EMULATED = [(3, 3), (3, 8), (3, 13), (2, 32), (2, 47), (2, 112), (1, 260)]
ON_GPU = [(1000, 3), (70, 8), (9, 13), (9, 32), (5, 47), (200, 64), (3, 127), (3, 128), (2, 1024), (3, 515), (70, 384)]
every_family = pytest.mark.parametrize(
    ("on_gpu", "batch", "n"),
    [(False, *shape) for shape in EMULATED] + [pytest.param(True, *shape, marks=pytest.mark.gpu) for shape in ON_GPU],
)


def factor(data, on_gpu):
    plan = choose_plan(Problem(*data.shape[:2], "float64"), open_device(0).card if on_gpu else H100)
    return (factor_on_gpu if on_gpu else emulate)(plan, poison_upper(data)).cpu()


def conditioned(batch, n, decades):
    basis = torch.linalg.qr(torch.randn(n, n, dtype=torch.float64, generator=torch.Generator().manual_seed(n))).Q
    values = torch.stack([torch.logspace(0, -decades, n, dtype=torch.float64).roll(i) for i in range(batch)])
    matrices = basis * values[:, None] @ basis.T
    return (matrices + matrices.mT) / 2


@every_family
def test_ill_conditioned_matrices_with_rows_over_the_whole_range(on_gpu, batch, n):
    data = conditioned(batch, n, 13)
    scales = torch.randint(-480, 480, (n,), generator=torch.Generator().manual_seed(n)).double().exp2()
    result = factor(data * scales[:, None] * scales, on_gpu)
    assert not result.triu(1).any()
    assert residual(data, result / scales[:, None]) < 4 * max(residual(data, torch.linalg.cholesky(data)), 2**-53)


@every_family
def test_denormal_diagonals_and_a_bad_pivot(on_gpu, batch, n):
    data = torch.diag_embed(torch.logspace(-300, -320, n, dtype=torch.float64)).repeat(batch, 1, 1)
    data[0, -2, -2] = -1
    result = factor(data, on_gpu)
    assert first_bad_pivot(result) == [n - 1] + [0] * (batch - 1)
    assert torch.allclose(result[:, :-2, :-2], data[:, :-2, :-2].sqrt(), rtol=1e-15, atol=0)


def test_rows_that_are_not_aligned_without_express():
    data = conditioned(2, 131, 3)
    assert residual(data, emulate(Dataflow(Problem(2, 131, "float64"), H100).plan(), data)) < 4e-16


def test_an_entry_that_looks_like_the_express_mark_is_not_waited_for():
    data = torch.eye(260, dtype=torch.float64)[None]
    data[0, 130, 0] = data[0, 20, 1] = torch.tensor(0x3FD0_0000_7FFE_7FFE).view(torch.float64)
    assert torch.allclose(factor(data, False), torch.linalg.cholesky(data), rtol=3e-16, atol=0)


def test_a_card_with_little_shared_memory_gets_only_the_small_families():
    card = Card((8, 9), 128, 101376)
    assert [bool(CudaEngine().candidates(Problem(1, n, "float64"), card)) for n in (128, 129)] == [True, False]


@pytest.mark.parametrize(
    ("on_gpu", "batch", "n"),
    [(False, 1, 400), *(pytest.param(True, *shape, marks=pytest.mark.gpu) for shape in [(1, 4096), (70, 1024)])],
)
@pytest.mark.parametrize("common", [0, 0.75])
def test_faint_updates_reach_the_pivots(on_gpu, batch, n, common):
    """Each column takes 0.4 ulp off the diagonal, after a first that takes the share `common` of it."""
    faint = (0.4 * 2**-53 * (1 - common)) ** 0.5
    data = torch.full((n, n), common + faint, dtype=torch.float64).fill_diagonal_(0.99)
    data[0], data[:, 0], data[0, 0] = common**0.5, common**0.5, 1
    first, diagonal, other = (Fraction(data[place].item()) for place in ((1, 0), (1, 1), (2, 1)))
    diagonal, other = diagonal - first**2, other - first**2
    exact = diagonal - (n - 2) * other**2 / (diagonal + (n - 3) * other)
    last = factor(data.expand(batch, n, n).contiguous(), on_gpu)[-1, -1, -1].item()
    assert abs(Fraction(last) ** 2 - exact) < 10 * 2**-53
