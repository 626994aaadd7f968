"""`DTensor` inputs. Imported only when one arrives, since `torch.distributed.tensor` is slow to import."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard


def _sharded_dimension(inputs: Sequence[DTensor], axis: int, batch_shape: torch.Size) -> int | None:
    """The batch dimension, counted from the batch's end, of the first input that this axis of the mesh splits so."""
    for each in inputs:
        if type(placement := each.placements[axis]) is Shard:
            dimension = placement.dim % each.dim() - (each.dim() - 2)
            if dimension < 0 and _spans(each, dimension, batch_shape):
                return dimension
    return None


def _spans(matrices: Tensor, dimension: int, batch_shape: torch.Size) -> bool:
    """Whether they have that batch dimension in full, rather than being broadcast along it."""
    return matrices.dim() - 2 >= -dimension and matrices.shape[dimension - 2] == batch_shape[dimension]


def on_local_matrices(tensors: Sequence[Tensor], compute: Callable[..., Sequence[Tensor]]) -> tuple[Tensor, ...]:
    """Each rank works on the matrices that it holds. Only those that are split or partial need communication first."""
    inputs = [each for each in tensors if isinstance(each, DTensor)]
    mesh = inputs[0].device_mesh
    if len(inputs) < len(tensors) or any(each.device_mesh != mesh for each in inputs):
        raise RuntimeError("expected every input to be a DTensor on one mesh, since one of them is")
    batch_shape = torch.broadcast_shapes(*(each.shape[:-2] for each in inputs))  # type: ignore[no-untyped-call]
    dimensions = [_sharded_dimension(inputs, axis, batch_shape) for axis in range(mesh.ndim)]

    def placements(matrices: DTensor, broadcast: Placement) -> "list[Placement]":  # torch.compile cannot evaluate it
        rank = matrices.dim() - 2
        return [
            Replicate() if d is None else Shard(rank + d) if _spans(matrices, d, batch_shape) else broadcast
            for d in dimensions
        ]

    def local(matrices: DTensor) -> Tensor:
        if (wanted := placements(matrices, Replicate())) != list(matrices.placements):
            matrices = matrices.redistribute(mesh, wanted)
        # What every rank uses for its own share of the batch gets a part of its gradient from each.
        return matrices.to_local(grad_placements=placements(matrices, Partial()))

    def spread(result: Tensor) -> Tensor:
        shape = batch_shape + result.shape[len(batch_shape) :]
        stride = torch.empty(shape, device="meta").stride()
        shares = [Replicate() if d is None else Shard(len(batch_shape) + d) for d in dimensions]
        return DTensor.from_local(result.contiguous(), mesh, shares, run_check=False, shape=shape, stride=stride)

    return tuple(spread(result) for result in compute(*(local(each) for each in inputs)))
