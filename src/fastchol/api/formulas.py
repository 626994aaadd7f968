"""The pieces that the derivatives are written in. They are torch's operations, so they can be differentiated again."""

import torch
from torch import Tensor


def widened(matrices: Tensor) -> Tensor:
    """Double precision where products would be TF32. Torch's formulas turn TF32 off, by a switch that Python lacks."""
    if matrices.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return matrices.to(torch.promote_types(matrices.dtype, torch.float64))
    return matrices


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, never in TF32."""
    return (widened(left) @ widened(right)).to(left.dtype)


def halved_lower(matrices: Tensor) -> Tensor:
    """The lower triangle with its diagonal halved, written Φ: a Hermitian M is Φ(M) + Φ(M)ᴴ."""
    return 0.5 * (matrices.tril() + matrices.tril(-1))


def mirrored_half(matrices: Tensor) -> Tensor:
    """Half of the lower triangle, mirrored into the upper one: the adjoint of Φ on Hermitian matrices."""
    return 0.5 * (matrices.tril() + matrices.tril(-1).mH)


def plus_adjoint(matrices: Tensor) -> Tensor:
    """M + Mᴴ."""
    return matrices + matrices.mH


def turned(matrices: Tensor, upper: bool) -> Tensor:
    """From an upper factor to the lower one, or back, if `upper`. The formulas are written for lower factors."""
    return matrices.mH if upper else matrices


def side_by_side(sides: Tensor, A: Tensor) -> Tensor:
    """All the columns that each matrix of A served, as one matrix. A product over them then sums what was broadcast."""
    batch_shape = A.shape[:-2]
    extra = sides.dim() - A.dim()
    shared = [d for d in range(sides.dim() - 2) if d < extra or batch_shape[d - extra] == 1]
    if not shared:
        return sides
    columns = sides.movedim(shared, list(range(-1 - len(shared), -1))).flatten(-1 - len(shared))
    return columns.reshape(*batch_shape, *columns.shape[-2:])
