"""`info`, from the factors' diagonals: a failed pivot is never clamped, so it shows there."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from fastchol.runtime.compiler import CudaKernel
from fastchol.runtime.device import open_device
from fastchol.runtime.executor import Executor
from fastchol.runtime.plan import Address, Buffer, Launch, Plan

_SOURCES = {"info.cu": Path(__file__).with_name("info.cu").read_text(encoding="utf-8")}
_WARPS = 4


def info_plan(batch: int, n: int, dtype: torch.dtype, amend: bool = False) -> Plan:
    """Its input is the factors, densely packed, and its output one int32 for each. See info.cu for `amend`."""
    defines = {
        "DOUBLE": int(dtype.to_real() == torch.float64),
        "PARTS": 2 if dtype.is_complex else 1,
        "AMEND": int(amend),
        "WARPS": _WARPS,
        "BURST": 4 if n <= 128 else 32,
    }
    kernel = CudaKernel("first_failed_pivot", "info.cu", tuple(defines.items()), _SOURCES)
    arguments = (Address(Buffer.INPUT), Address(Buffer.OUTPUT), batch, n)
    return Plan("info", (Launch(kernel, -(-batch // _WARPS), 32 * _WARPS, 0, arguments),))


@functools.lru_cache(maxsize=512)
def info_executor(batch: int, n: int, dtype: torch.dtype, amend: bool, index: int) -> Executor:
    """That plan, compiled and loaded on `cuda:index`."""
    return Executor(open_device(index), info_plan(batch, n, dtype, amend))


def amended_on_host(factor: Tensor, info: Tensor) -> Tensor:
    """What the kernel does with `amend`, for CPU tensors."""
    finite = factor.diagonal(0, -2, -1).isfinite()
    if finite.all():
        return info
    order = finite.cumprod(-1).sum(-1, dtype=torch.int32) + 1
    return order.where((order <= factor.shape[-1]) & ((info == 0) | (order < info)), info)
