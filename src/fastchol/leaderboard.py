"""The entry for GPU MODE's `cholesky` leaderboard."""

import functools
from collections.abc import Callable

import torch

from fastchol.core import executor_for, plan_for
from fastchol.runtime.settings import read_settings

DEFAULT_PRECISION = "fast"  # `tools/bundle.py --precision` sets this
ENTRY_PRECISION = read_settings().precision or DEFAULT_PRECISION


@functools.lru_cache(maxsize=512)
def entry_route(shape: torch.Size, dtype: torch.dtype, index: int, offset: int) -> Callable[[int], torch.Tensor] | None:
    """Checks a kind of input once. The result factors contiguous ones on a GPU that start `offset` past 16 bytes."""
    if dtype != torch.float32:
        raise TypeError(f"expected a float32 tensor, got {dtype}")
    if len(shape) != 3 or shape[1] != shape[2]:
        raise ValueError(f"expected square matrices of shape (batch, n, n), got {tuple(shape)}")
    batch, n, _ = shape
    if index < 0 or batch == 0 or n == 0:
        return None
    return executor_for(index, batch, n, dtype, ENTRY_PRECISION, offset == 0).producer()


def custom_kernel(data: torch.Tensor) -> torch.Tensor:
    """The lower Cholesky factors of float32 matrices `(batch, n, n)`, in a new tensor.

    Only the lower triangles are read. A matrix that is not positive definite gets a factor that is not finite. The work
    is queued on CUDA's default queue; a CPU tensor goes to torch.
    """
    if not isinstance(data, torch.Tensor):
        raise TypeError(f"expected a float32 tensor, got {type(data).__name__}")
    contiguous = data.is_contiguous()
    source = data.data_ptr() if contiguous else 0
    produce = entry_route(data.shape, data.dtype, data.get_device(), source % 16)
    if produce is None:
        if not data.numel():
            return data.new_empty(data.shape)
        factor, failed = torch.linalg.cholesky_ex(data)
        return torch.where(failed[:, None, None] != 0, torch.nan, factor)
    if contiguous:
        return produce(source)
    packed = data.contiguous()
    return produce(packed.data_ptr())


def route_name(batch: int, n: int) -> str:
    """What `custom_kernel` runs for such a batch on the current GPU."""
    if not torch.cuda.is_available():
        return "torch (CPU)"
    return plan_for(torch.cuda.current_device(), batch, n, torch.float32, ENTRY_PRECISION, True).name
