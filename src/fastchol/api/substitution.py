"""What the operations on a triangular matrix share: torch's checks, who serves them, layouts and broadcasting."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastchol.api import engines
from fastchol.api.arguments import check_out, check_type, write_out
from fastchol.engines.cuda.solve.flags import SolveFlags


def check_matrices(name: str, matrices: Tensor, caller: str) -> None:
    """Raises as torch's function `caller` does unless its argument `name` is a dense batch of matrices."""
    if matrices.dim() < 2:
        raise RuntimeError(f"{caller}: The input tensor {name} must have at least 2 dimensions.")
    if matrices.layout != torch.strided:
        raise NotImplementedError(f"{caller}: Expected a dense tensor as input. Got {matrices.layout}")


def check_square(A: Tensor, caller: str) -> None:
    """The same for square matrices. Torch itself refuses the types that it lacks, when they reach it."""
    check_matrices("A", A, caller)
    rows, columns = A.shape[-2:]
    if rows != columns:
        raise RuntimeError(f"{caller}: A must be batches of square matrices, but they are {rows} by {columns} matrices")


def check_sides(A: Tensor, B: Tensor, caller: str, left: bool = True) -> None:
    """Raises unless B holds right-hand sides for the square matrices A: of AX = B, or else of XA = B."""
    check_matrices("B", B, caller)
    shape, sides = A.shape, B.shape
    if sides[-2 if left else -1] != shape[-1]:
        raise RuntimeError(
            f"{caller}: Incompatible shapes of A and B for the equation {'AX' if left else 'XA'} = B "
            f"({shape[-2]}x{shape[-1]} and {sides[-2]}x{sides[-1]})"
        )
    if A.device != B.device:
        raise RuntimeError(
            f"Expected b and A to be on the same device, but found b on {B.device} and A on {A.device} instead."
        )
    common_batch(A, B)


def check_same_dtype(A: Tensor, B: Tensor) -> None:
    """For use below autocast, which may yet make them the same."""
    if A.dtype != B.dtype:
        raise RuntimeError(
            f"Expected b and A to have the same dtype, but found b of type {B.dtype} and A of type {A.dtype} instead."
        )


def common_batch(A: Tensor, B: Tensor) -> tuple[int, ...]:
    """The broadcast batch shape, or torch's error. `torch.broadcast_shapes` takes longer than a small solve."""
    own, other = A.shape[:-2], B.shape[:-2]
    if len(own) == len(other) and own == other:
        return own
    rank, sizes = max(len(own), len(other)), []
    padded = ((*[1] * (rank - len(shape)), *shape) for shape in (other, own))
    for dimension, (first, second) in enumerate(zip(*padded, strict=True)):
        if first != second and first != 1 and second != 1:
            raise RuntimeError(
                f"The size of tensor a ({first}) must match the size of tensor b ({second}) "
                f"at non-singleton dimension {dimension}"
            )
        sizes.append(second if first == 1 else first)
    return tuple(sizes)


def empty_solution(A: Tensor, B: Tensor) -> Tensor:
    """A contiguous tensor of the solution's shape."""
    return A.new_empty((*common_batch(A, B), *B.shape[-2:]))


def check_wider_out(out: Tensor, caller: str, *inputs: Tensor) -> None:
    """As `check_out`, for torch's older functions: they cast their result to any type that can hold it."""
    check_type("out", out, Tensor)
    if not torch.can_cast(inputs[0].dtype, out.dtype):
        raise RuntimeError(
            f"{caller}: Expected result to be safely castable from {inputs[0].dtype} dtype, "
            f"but got result with dtype {out.dtype}"
        )
    check_out(out, out.dtype, *inputs)


def write_columns(out: Tensor, result: Tensor) -> Tensor:
    """As `write_out`, but an empty `out` becomes column-major, as torch's does."""
    if not out.numel() and out.shape != result.shape:
        out.resize_(result.mT.shape).transpose_(-2, -1)
    return write_out(out, result)


def reason_for_torch(operation: str, T: Tensor, B: Tensor | None = None) -> str | None:
    """Why torch does this operation, or None if our engines do. The columns of B are the right-hand sides."""
    if reason := engines.reason_against(T):
        return reason
    if not T.numel() or (B is not None and not B.numel()):
        return "there is nothing to compute"
    return engines.reason_unserved(operation, T, "full", 0 if B is None else B.shape[-1])


def dense(matrices: Tensor) -> tuple[Tensor, bool]:
    """The same matrices densely packed, and whether they are column-major. Only other layouts are copied."""
    if matrices.is_contiguous():
        return matrices, False
    if matrices.mT.is_contiguous():
        return matrices, True
    return matrices.contiguous(), False


def substitute(
    operation: str, T: Tensor, B: Tensor, upper: bool, unit: bool = False, column_major: bool = True, held: bool = False
) -> Tensor:
    """Runs `solve_triangular` or `cholesky_solve` on our engines, with any strides and batches that broadcast."""
    batch_shape = T.shape[:-2]
    if B.shape[:-2] != batch_shape or 0 in T.stride():
        batch_shape = torch.Size(common_batch(T, B))
        T, B = T.expand(*batch_shape, -1, -1), B.expand(*batch_shape, -1, -1)
        if shared := [d for d, size in enumerate(batch_shape) if size > 1 and T.stride(d) == 0]:
            solution = _substitute_shared(operation, T, B, upper, unit, held, shared)
            return engines.packed(solution, batch_shape, column_major)
    (T, turned), (B, sides_column_major) = dense(T), dense(B)
    transposed = turned and operation == "solve_triangular"  # a factor stands for the same matrix either way
    flags = SolveFlags(upper != turned, transposed, unit, sides_column_major, column_major, held=held)
    return engines.run(operation, (T, B), batch_shape, "full", B.shape[-1], flags)[0]


def _substitute_shared(
    operation: str, T: Tensor, B: Tensor, upper: bool, unit: bool, held: bool, shared: Sequence[int]
) -> Tensor:
    """The batch dimensions along which T repeats become more right-hand sides, so that T is never copied out."""
    rank, n = T.dim() - 2, T.shape[-1]
    own, last = rank - len(shared), tuple(range(rank - len(shared), rank))
    columns = B.mT.movedim(tuple(shared), last)
    distinct = T[tuple(0 if d in shared else slice(None) for d in range(rank))]
    side_by_side = columns.reshape(*columns.shape[:own], math.prod(columns.shape[own:-1]), n).mT
    solution = substitute(operation, distinct, side_by_side, upper, unit, held=held)
    return solution.mT.view(columns.shape).movedim(last, tuple(shared)).mT
