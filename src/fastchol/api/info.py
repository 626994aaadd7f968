"""`info`, from the factors' diagonals: a failed pivot is never clamped, so it shows there."""

import torch
from torch import Tensor


def amended_on_host(factor: Tensor, info: Tensor) -> Tensor:
    """What the kernel does with `amend`, for CPU tensors."""
    finite = factor.diagonal(0, -2, -1).isfinite()
    if finite.all():
        return info
    order = finite.cumprod(-1).sum(-1, dtype=torch.int32) + 1
    return order.where((order <= factor.shape[-1]) & ((info == 0) | (order < info)), info)
