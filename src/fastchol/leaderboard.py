"""The entry for GPU MODE's `cholesky` leaderboard."""

import os

import torch

from fastchol.core import describe_problem, factorize
from fastchol.dispatch import choose_plan
from fastchol.runtime.device import open_device

ENTRY_PRECISION = os.environ.get("FASTCHOL_PRECISION", "fast")


def custom_kernel(data: torch.Tensor) -> torch.Tensor:
    """The lower Cholesky factors of float32 matrices `(batch, n, n)`, in a new tensor.

    Only the lower triangles are read. A matrix that is not positive definite gets a factor that is not finite. The work
    is queued on CUDA's default handle; a CPU tensor goes to torch.
    """
    if not isinstance(data, torch.Tensor) or data.dtype != torch.float32:
        raise TypeError(f"expected a float32 tensor, got {getattr(data, 'dtype', type(data).__name__)}")
    shape = data.shape
    if len(shape) != 3 or shape[1] != shape[2]:
        raise ValueError(f"expected square matrices of shape (batch, n, n), got {tuple(shape)}")
    if data.is_cuda:
        return factorize(data, ENTRY_PRECISION)
    factor, failed = torch.linalg.cholesky_ex(data)
    return torch.where(failed[:, None, None] != 0, torch.nan, factor)


def route_name(batch: int, n: int) -> str:
    """What `custom_kernel` runs for such a batch on the current GPU."""
    if not torch.cuda.is_available():
        return "torch (CPU)"
    problem = describe_problem(batch, n, torch.float32, ENTRY_PRECISION, aligned=True)
    return choose_plan(problem, open_device(torch.cuda.current_device()).card).name
