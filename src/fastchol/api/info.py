"""The launch that finds each matrix's first failed pivot. The engines never clamp one, so the diagonal shows it."""

import functools
from pathlib import Path

import torch

from fastchol.runtime.compiler import CudaKernel
from fastchol.runtime.device import open_device
from fastchol.runtime.executor import Executor
from fastchol.runtime.plan import Address, Buffer, Launch, Plan

_SOURCES = {"info.cu": Path(__file__).with_name("info.cu").read_text(encoding="utf-8")}
_WARPS = 4


def info_plan(batch: int, n: int, dtype: torch.dtype) -> Plan:
    """Its input is the contiguous factors, and its output one int32 for each."""
    defines = (("DOUBLE", int(dtype == torch.float64)), ("WARPS", _WARPS), ("BURST", 4 if n <= 128 else 32))
    kernel = CudaKernel("first_failed_pivot", "info.cu", defines, _SOURCES)
    arguments = (Address(Buffer.INPUT), Address(Buffer.OUTPUT), batch, n)
    return Plan("info", (Launch(kernel, -(-batch // _WARPS), 32 * _WARPS, 0, arguments),))


@functools.lru_cache(maxsize=512)
def info_executor(batch: int, n: int, dtype: torch.dtype, index: int) -> Executor:
    """That plan, compiled and loaded on `cuda:index`."""
    return Executor(open_device(index), info_plan(batch, n, dtype))
