"""`DTensor` inputs. Imported only when one arrives, since `torch.distributed.tensor` is slow to import."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard


def on_local_matrices(A: Tensor, factor: Callable[[Tensor], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Each rank factors the matrices that it holds. Only those that are split or partial need communication first."""
    assert isinstance(A, DTensor)
    mesh = A.device_mesh
    placements = [
        each if type(each) is Shard and each.dim % A.dim() < A.dim() - 2 else Replicate() for each in A.placements
    ]
    whole = A if placements == list(A.placements) else A.redistribute(mesh, placements)

    def spread(local: Tensor) -> Tensor:
        shape = A.shape[: local.dim()]
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(local.contiguous(), mesh, placements, run_check=False, shape=shape, stride=stride)

    factors, info = factor(whole.to_local())
    return spread(factors), spread(info)
