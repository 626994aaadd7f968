"""The `info` kernel on the CPU emulator."""

import pytest
import torch

from api_inputs import definite
from emulator import emulate
from fastchol.api.cholesky import amended_on_host
from fastchol.dispatch import choose_plan
from fastchol.engines.base import Problem
from fastchol.engines.cuda.engine import CudaEngine
from fastchol.engines.cuda.info.engine import InfoFlags
from matrices import A100, B200, H100


def info_plan(batch, n, dtype, amend=False):
    return choose_plan(Problem(batch, n, str(dtype)[6:], operation="info", flags=InfoFlags(amend)), H100)


def emulated_info(factors, known=None):
    """With `known`, the kernel amends that."""
    plan = info_plan(*factors.shape[:2], factors.dtype, amend=known is not None)
    return emulate(plan, factors, initial=[torch.tensor(known)] if known else []).tolist()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_a_librarys_verdict_stands_unless_an_earlier_entry_failed(dtype):
    factors = torch.eye(40, dtype=dtype).repeat(6, 1, 1)
    factors[2:, 34, 34] = torch.nan
    known, expected = [0, 7, 0, 7, 35, 39], [0, 7, 35, 7, 35, 35]
    assert emulated_info(factors, known) == expected
    assert amended_on_host(factors, torch.tensor(known, dtype=torch.int32)).tolist() == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("n", [1, 16, 33, 1100])
def test_finds_the_first_entry_that_is_not_finite_and_positive(n, dtype):
    limits = torch.finfo(dtype)
    factors = torch.full((7, n, n), torch.nan, dtype=dtype)
    diagonals = factors.diagonal(dim1=1, dim2=2)
    diagonals[:] = limits.max
    diagonals[6] = limits.tiny / 2
    places = [0, n - 1, n // 2, n // 3, 31 % n]
    for matrix, value in enumerate([torch.nan, torch.inf, 0, -1, -torch.inf]):
        diagonals[matrix, places[matrix] :: 5] = value
    assert emulated_info(factors) == [place + 1 for place in places] + [0, 0]


@pytest.mark.parametrize("n", [32, 100, 300])
def test_the_cuda_kernels_show_the_first_failing_minor(n):
    A = definite(6, n)
    A[0, -1, -1] = torch.nan
    A[1] = 1
    A[2, n // 2, 3] = torch.inf
    A[3, 17, 17] = -1
    A[4, 20, 20] = torch.inf
    engine, problem = CudaEngine(), Problem(6, n, portable=True)
    factors = emulate(engine.plan(problem, H100, engine.candidates(problem, H100)[0]), A)
    assert emulated_info(factors) == [n, 2, n // 2 + 1, 18, 21, 0]


@pytest.mark.parametrize("card", [A100, H100, B200], ids=lambda card: card.architecture)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_compiles_without_spills(card, dtype):
    (launch,) = info_plan(1, 4096, dtype).launches
    _, log = launch.kernel.compile_with_log(card.architecture, "--ptxas-options=-v")
    assert " 0 bytes spill stores" in log
