"""Failed matrices in a function that raises for them, but may also be captured into a CUDA graph."""

import torch
from torch import Tensor

CALLER = "linalg.cholesky"  # torch words its error by this name, and would call another function's input singular


def can_wait_for(info: Tensor) -> bool:
    """Whether the host may read it, which it may not during a capture."""
    if not info.is_cuda:
        return True
    with torch.cuda.device(info.device):
        return not torch.cuda.is_current_stream_capturing()


def spoiled(results: Tensor, info: Tensor) -> Tensor:
    """Fills the results of the failed matrices with NaN, in place."""
    return results.masked_fill_((info != 0)[..., None, None], torch.nan)
