"""What the functions that factor on the way to their result share: failed matrices, and the bound on memory."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastchol.api import engines
from fastchol.api.internals import raise_on_failure

# With two tiles a side or barely three, the factorization's workspace is padded to more than the matrices' size.
_PADDED_SIZES = range(129, 288)
_SPARE_BYTES = 64 << 20


def in_halves(compute: Callable[..., Sequence[Tensor]], A: Tensor, *others: Tensor) -> Sequence[Tensor]:
    """`compute(A, *others)`, in two parts where that workspace and the factors would outgrow twice the inputs."""
    if A.shape[-1] not in _PADDED_SIZES or A.nbytes <= _SPARE_BYTES or engines.reason_against(A):
        return compute(A, *others)
    axis = max(range(-A.dim(), -2), key=A.size)
    halves = [
        each.chunk(2, axis) if each.dim() >= -axis and each.size(axis) > 1 else (each, each) for each in (A, *others)
    ]
    results, infos = zip(*map(compute, *halves), strict=True)
    return torch.cat(results, axis), torch.cat(infos, axis + 2)


def is_captured(info: Tensor) -> bool:
    """Whether a CUDA graph is being captured, so that the host may not wait for `info`."""
    if not info.is_cuda:
        return False
    with torch.cuda.device(info.device):
        return torch.cuda.is_current_stream_capturing()


def raise_as_cholesky(info: Tensor) -> None:
    """Torch words its error by the caller's name, and would call any other function's input singular."""
    raise_on_failure(info, "linalg.cholesky")


def spoiled(results: Tensor, info: Tensor) -> Tensor:
    """Fills the results of the failed matrices with NaN, in place."""
    return results.masked_fill_((info != 0)[..., None, None], torch.nan)
