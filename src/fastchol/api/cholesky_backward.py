"""The derivatives of the factorization. Its backward pass is a custom op, which can be differentiated in turn."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastchol.api import engines, substitution
from fastchol.api.formulas import halved_lower, mirrored_half, product, turned, widened
from fastchol.api.operation import Operation, Tensors
from fastchol.api.shortcut import solved_directly
from fastchol.api.solve_triangular import inverse_times, times_inverse
from fastchol.engines.cuda.solve.flags import SolveFlags


def gradient_of_input(factor: Tensor, gradient: Tensor, upper: bool) -> Tensor:
    """The Hermitian gradient for A, from that for its factor."""
    return CHOLESKY_BACKWARD(turned(factor, upper), turned(gradient, upper))[0]


def tangent_of_factor(factor: Tensor, tangent: Tensor, upper: bool) -> Tensor:
    """dL = L·Φ(L⁻¹·dA·L⁻ᴴ), for a Hermitian dA."""
    lower = turned(factor, upper)
    inner = times_inverse(inverse_times(lower, turned(tangent, upper)), lower, adjoint=True)
    return turned(product(lower, halved_lower(inner)), upper)


def reason_for_torch(lower: Tensor, gradient: Tensor) -> str | None:
    """Why torch computes this gradient, or None if our engines do."""
    if lower.dtype != gradient.dtype or not gradient.numel():
        return "the gradient is empty or of another dtype"
    return substitution.reason_for_torch("cholesky_backward", lower)


def on_engines(lower: Tensor, gradient: Tensor) -> Tensor:
    """The row-major gradient for A, for plain tensors."""
    batch_shape = substitution.common_batch(lower, gradient)
    if lower.shape != gradient.shape:
        lower, gradient = (each.expand(*batch_shape, -1, -1) for each in (lower, gradient))
    (lower, column_major), (gradient, sides_column_major) = substitution.dense(lower), substitution.dense(gradient)
    flags = SolveFlags(upper=column_major, sides_column_major=sides_column_major)
    return engines.run("cholesky_backward", (lower, gradient), batch_shape, flags=flags)[0]


def _with_torch(lower: Tensor, gradient: Tensor) -> Tensor:
    factor = widened(lower)
    inner = torch.linalg.solve_triangular(factor.mH, mirrored_half(factor.mH @ widened(gradient)), upper=True)
    result: Tensor = torch.linalg.solve_triangular(factor, inner, upper=False, left=False)
    return result.to(lower.dtype).contiguous()  # torch 2.11 gathers an uneven DTensor to change its layout


class BackwardPass(Operation):
    """S = L⁻ᴴ·Ψ(LᴴG)·L⁻¹, where Ψ is `mirrored_half`, from a lower factor L and its gradient G."""

    def check(self, lower: Tensor, gradient: Tensor) -> None:
        substitution.check_square(lower, "cholesky_backward")
        substitution.check_square(gradient, "cholesky_backward")
        substitution.check_sides(lower, gradient, "cholesky_backward")

    def compute(self, lower: Tensor, gradient: Tensor) -> Tensors:
        if (result := solved_directly("cholesky_backward", lower, gradient)) is not None:
            return (result,)
        return (_with_torch(lower, gradient) if reason_for_torch(lower, gradient) else on_engines(lower, gradient),)

    def empty(self, lower: Tensor, gradient: Tensor) -> Tensors:
        return (substitution.empty_solution(lower, gradient),)

    def is_row_major(self, *arguments: Any) -> bool:
        return True

    def saved(self, inputs: Tensors, results: Tensors) -> Tensors:
        return *inputs, *results

    def gradients(self, saved: Tensors, incoming: Tensors, needed: Sequence[bool]) -> tuple[Tensor | None, Tensor]:
        (L, G, S), (H,) = saved, incoming
        of_middle = times_inverse(inverse_times(L, H), L, adjoint=True)
        of_product = 0.5 * (of_middle.tril() + of_middle.mH.tril(-1))
        of_G = product(L, of_product)
        if not needed[0]:
            return None, of_G
        through_solves = times_inverse(product(S, H.mH) + product(S.mH, H), L, adjoint=True)
        return (product(G, of_product.mH) - through_solves).tril(), of_G

    def tangents(self, saved: Tensors, incoming: Tensors) -> Tensors:
        (L, G, S), of_L = saved, incoming[0].tril()
        middle = mirrored_half(product(of_L.mH, G) + product(L.mH, incoming[1]))
        left = inverse_times(L, times_inverse(middle, L) - product(of_L.mH, S), adjoint=True)
        return (left - times_inverse(product(S, of_L), L),)


CHOLESKY_BACKWARD = BackwardPass("cholesky_backward(Tensor lower, Tensor gradient) -> Tensor")
