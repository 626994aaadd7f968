"""The `info` kernel, and the route through the engines, on the CPU emulator."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import fastchol
from api_inputs import definite
from emulator import emulate
from fastchol.api import compute
from fastchol.api.info import amended_on_host, info_plan
from fastchol.engines.base import Problem
from fastchol.engines.cuda.engine import CudaEngine
from fastchol.engines.cuda.plans import registers_plan
from fastchol.runtime.plan import Plan
from matrices import A100, B200, H100

PRELUDE = """#include "builtins.h"
#define __shfl_xor_sync(lanes, value, mask) __shfl_sync(lanes, value, threadIdx.x % 32 ^ mask)
"""


def emulated_info(factors, known=None):
    """With `known`, the kernel amends that."""
    batch, n, _ = factors.shape
    (launch,) = info_plan(batch, n, factors.dtype, amend=known is not None).launches
    kernel = replace(launch.kernel, sources={"info.cu": PRELUDE + launch.kernel.sources["info.cu"]})
    info = torch.tensor((known or [-1] * batch) + [-1] * 8, dtype=torch.int32)
    arguments = (factors.data_ptr(), info.data_ptr(), *launch.arguments[2:])
    emulate(Plan("info", (replace(launch, kernel=kernel, arguments=arguments),)), torch.empty(1))
    assert (info[batch:] == -1).all(), "wrote past the batch"
    return info[:batch].tolist()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_a_librarys_verdict_stands_unless_an_earlier_entry_failed(dtype):
    factors = torch.eye(40, dtype=dtype).repeat(6, 1, 1)
    factors[2:, 34, 34] = torch.nan
    known, expected = [0, 7, 0, 7, 35, 39], [0, 7, 35, 7, 35, 35]
    assert emulated_info(factors, known) == expected
    assert amended_on_host(factors, torch.tensor(known, dtype=torch.int32)).tolist() == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("n", [1, 33, 128, 1100])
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


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("batch", [(), (3,), (2, 1, 3), (2, 0)])
def test_the_engines_route_at_any_rank(batch, upper, monkeypatch):
    def executor_for(count, n, dtype, precision, aligned, index):
        plan = registers_plan(Problem(count, n, aligned=aligned), H100)
        return lambda data, *_: emulate(plan, data) if data.is_contiguous() else pytest.fail("not contiguous")

    def info_executor(count, n, *_):
        def run(factor, info, *_):
            info.view(count).copy_(torch.tensor(emulated_info(factor.view(count, n, n))))

        return SimpleNamespace(run=run)

    monkeypatch.setattr(compute, "reason_for_torch", lambda *_: None)
    monkeypatch.setattr(compute, "executor_for", executor_for)
    monkeypatch.setattr(compute, "info_executor", info_executor)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    A = definite(*batch, 32)
    A.view(-1, 32, 32)[2::3, 4, 4] = -1
    A = A.triu() if upper else A.tril()
    result, expected = fastchol.cholesky_ex(A, upper=upper), torch.linalg.cholesky_ex(A, upper=upper)
    torch.testing.assert_close(result.info, expected.info)
    torch.testing.assert_close(result.L[result.info == 0], expected.L[expected.info == 0])


@pytest.mark.parametrize("card", [A100, H100, B200], ids=lambda card: card.architecture)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_compiles_without_spills(card, dtype):
    (launch,) = info_plan(1, 4096, dtype).launches
    _, log = launch.kernel.compile_with_log(card.architecture, "--ptxas-options=-v")
    assert " 0 bytes spill stores" in log
