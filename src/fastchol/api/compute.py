"""Factors a plain tensor, below autograd and every transform: on our engines where they serve it, else with torch."""

import functools
import math

import torch
from torch import Tensor

from fastchol.api.info import amended_on_host
from fastchol.core import describe_problem, executor_for
from fastchol.dispatch import choose_plan, find_route, is_installed
from fastchol.engines.cuda.info.engine import InfoFlags
from fastchol.runtime.device import open_device

_LONE_FLOAT64_FROM = 1024  # docs/mathdx.md has the times


def reason_for_torch(A: Tensor, precision: str) -> str | None:
    """Why torch factors these matrices, or None if our engines do."""
    if not A.is_cuda:
        return f"the tensor is on {A.device.type}"
    if A.dtype == torch.float32:
        return None
    if A.dtype != torch.float64:
        return f"no engine factors {A.dtype}"
    batch = math.prod(A.shape[:-2])
    if batch == 1 and A.shape[-1] >= _LONE_FLOAT64_FROM:
        return "torch is faster on a single large torch.float64 matrix"
    if A.numel() and _serves_float64(batch, A.shape[-1], precision, A.get_device()):
        return None
    return f"no installed engine serves torch.float64 at n = {A.shape[-1]}"


@functools.lru_cache(maxsize=512)
def _serves_float64(batch: int, n: int, precision: str, index: int) -> bool:
    problem = describe_problem(batch, n, torch.float64, precision, aligned=True)
    route = find_route(problem, open_device(index).card)
    return route is not None and is_installed(route.engine)


def plan_name(A: Tensor, precision: str) -> str:
    """What our engines run for a CUDA tensor with at least one entry."""
    aligned = not A.is_contiguous() or A.data_ptr() % 16 == 0
    problem = describe_problem(math.prod(A.shape[:-2]), A.shape[-1], A.dtype, precision, aligned)
    return choose_plan(problem, open_device(A.get_device()).card).name


def factor_and_info(A: Tensor, upper: bool, precision: str, stateless: bool = False) -> tuple[Tensor, Tensor]:
    """The factors of square matrices, and `info`. A `stateless` call keeps no device memory once it has returned."""
    if reason_for_torch(A, precision):
        return _with_torch(A, upper)
    if upper:
        factor, info = _lower_on_engines(A.mT, precision, stateless)
        return factor.mT, info
    return _lower_on_engines(A, precision, stateless)


def _with_torch(A: Tensor, upper: bool) -> tuple[Tensor, Tensor]:
    """Torch's `info` can be 0 for a factor full of NaN, as with a float64 batch on a GPU, so it is amended."""
    factor, info = torch.linalg.cholesky_ex(A, upper=upper)
    if A.is_cpu:
        return factor, amended_on_host(factor, info)
    if A.is_cuda and A.numel():
        index = A.get_device()
        amend = executor_for(index, info.numel(), A.shape[-1], A.dtype, "full", True, "info", 0, InfoFlags(amend=True))
        amend.run(factor.mT.contiguous(), info, None, queue=torch._C._cuda_getCurrentRawStream(index))  # no copy
    return factor, info


def _lower_on_engines(A: Tensor, precision: str, stateless: bool) -> tuple[Tensor, Tensor]:
    """At any rank, and without reshaping, which would make a 32x32 call slower than torch's."""
    shape, entries = A.shape, A.numel()
    if not entries:
        return A.new_empty(shape), A.new_zeros(shape[:-2], dtype=torch.int32)
    A, n, index = A.contiguous(), shape[-1], A.get_device()
    batch = entries // (n * n)
    handle = torch._C._cuda_getCurrentRawStream(index)
    captured = stateless or (handle != 0 and _is_capturing(index))  # the default stream cannot be captured
    source, batch_shape = A.data_ptr(), shape[:-2]
    factorize = executor_for(index, batch, n, A.dtype, precision, source % 16 == 0)
    (factor,) = factorize.produce((source,), batch_shape, handle, captured)
    inspect = executor_for(index, batch, n, A.dtype, "full", True, "info")
    (info,) = inspect.produce((factor.data_ptr(),), batch_shape, handle, captured)
    return factor, info


def _is_capturing(index: int) -> bool:
    with torch.cuda.device(index):
        return torch.cuda.is_current_stream_capturing()


def release() -> None:
    """Drops the plans, CUDA graphs and device memory that fastchol keeps between calls.

    Results, work still in flight and graphs that the caller has captured stay valid. The memory goes back to torch's
    allocator, and later calls rebuild what they need.
    """
    executor_for.cache_clear()
    _serves_float64.cache_clear()
    if open_device.cache_info().currsize:
        for index in range(torch.cuda.device_count()):
            # Opening a GPU that has no context would create one.
            if torch._C._cuda_hasPrimaryContext(index):  # type: ignore[attr-defined]
                open_device(index).release()
