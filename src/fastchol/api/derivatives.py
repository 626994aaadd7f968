"""The factor's derivatives, with torch's convention that the input varies over Hermitian matrices.

With Φ for the lower triangle with its diagonal halved, A = LLᴴ gives dL = L Φ(L⁻¹ dA L⁻ᴴ).
"""

import torch
from torch import Tensor


def _widened(matrices: Tensor) -> Tensor:
    """Double precision where products would be TF32. Torch's formulas turn TF32 off, by a switch that Python lacks."""
    if matrices.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return matrices.to(torch.promote_types(matrices.dtype, torch.float64))
    return matrices


def _halved_lower(matrices: Tensor) -> Tensor:
    return 0.5 * (matrices.tril() + matrices.tril(-1))


def factor_tangent(factor: Tensor, tangent: Tensor, upper: bool) -> Tensor:
    """The factor's change for a Hermitian change of the input."""
    with torch._C._DisableAutocast():
        lower = _widened(factor.mH if upper else factor)
        inner = torch.linalg.solve_triangular(lower, _widened(tangent.mH if upper else tangent), upper=False)
        inner = torch.linalg.solve_triangular(lower.mH, inner, upper=True, left=False)
        change = (lower @ _halved_lower(inner)).to(factor.dtype)
        return change.mH if upper else change


def input_gradient(factor: Tensor, gradient: Tensor, upper: bool) -> Tensor:
    """The Hermitian gradient of the input, from that of the factor."""
    with torch._C._DisableAutocast():
        lower = _widened(factor.mH if upper else factor)
        inner = (lower.mH @ _widened(gradient.mH if upper else gradient)).tril()
        inner = torch.linalg.solve_triangular(lower.mH, 0.5 * (inner + inner.tril(-1).mH), upper=True)
        result: Tensor = torch.linalg.solve_triangular(lower, inner, upper=False, left=False)
        return result.to(factor.dtype).contiguous()  # torch 2.11 gathers an uneven DTensor to change its layout
