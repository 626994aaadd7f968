"""`cholesky_solve`, and its custom op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import cholesky_solve as torch_cholesky_solve  # a program may put ours in its place

from fastchol.api import substitution
from fastchol.api.arguments import check_type, public, write_out
from fastchol.api.formulas import plus_adjoint, product, side_by_side, turned
from fastchol.api.operation import Operation, Tensors
from fastchol.api.shortcut import are_unobserved, solved_directly


@public(torch_cholesky_solve)
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False, *, out: Tensor | None = None) -> Tensor:
    """X with AX = B, from the Cholesky factors of A, like `torch.cholesky_solve`. Does not wait for the GPU.

    Args:
        input: the right-hand sides B, of shape `(*, n, k)`.
        input2: the factors, of shape `(*, n, n)`, whose batch broadcasts with B's. The other triangle is not read.
        upper: the factors are U with A = UᴴU, instead of L with A = LLᴴ.
        out: a tensor on the same device for the result.
    """
    simple = out is None and are_unobserved(input2, input, upper)
    if simple and (solution := solved_directly("cholesky_solve", input2, input, upper)) is not None:
        return solution
    CHOLESKY_SOLVE.check(input, input2, upper)
    if out is None:
        return CHOLESKY_SOLVE(input, input2, upper)[0]
    substitution.check_wider_out(out, "cholesky_solve", input, input2)
    return write_out(out, CHOLESKY_SOLVE(input, input2, upper)[0])


def reason_for_torch(B: Tensor, factor: Tensor, upper: bool) -> str | None:
    """Why torch solves these systems, or None if our engines do."""
    if B.dtype != factor.dtype:
        return "B and the factors differ in dtype"
    return substitution.reason_for_torch("cholesky_solve", factor, B)


def on_engines(B: Tensor, factor: Tensor, upper: bool) -> Tensor:
    """The column-major solution, for plain tensors and checked arguments."""
    return substitution.substitute("cholesky_solve", factor, B, upper)


class FactoredSolve(Operation):
    """LLᴴX = B gives LLᴴ·dX = dB − (dL·Lᴴ + L·dLᴴ)·X. As in torch, dL is a whole matrix, not a triangle."""

    def check(self, B: Tensor, factor: Tensor, upper: bool) -> None:
        check_type("input", B, Tensor)
        check_type("input2", factor, Tensor)
        check_type("upper", upper, bool)
        sides, shape = B.shape, factor.shape
        if len(sides) < 2 or len(shape) < 2:
            name, rank = ("b", len(sides)) if len(sides) < 2 else ("u", len(shape))
            raise RuntimeError(f"{name} should have at least 2 dimensions, but has {rank} dimensions instead")
        substitution.check_square(factor, "cholesky_solve")
        if sides[-2] != shape[-1]:
            raise RuntimeError(
                f"Incompatible matrix sizes for cholesky_solve: each A matrix is {shape[-1]} by {shape[-1]} "
                f"but each b matrix is {sides[-2]} by {sides[-1]}"
            )
        substitution.check_sides(factor, B, "cholesky_solve")

    def compute(self, B: Tensor, factor: Tensor, upper: bool) -> Tensors:
        if reason_for_torch(B, factor, upper):
            return (torch_cholesky_solve(B, factor, upper),)
        return (on_engines(B, factor, upper),)

    def empty(self, B: Tensor, factor: Tensor, upper: bool) -> Tensors:
        substitution.check_same_dtype(factor, B)
        return (substitution.empty_solution(factor, B),)

    def is_row_major(self, *arguments: Any) -> bool:
        return False

    def saved(self, inputs: Tensors, results: Tensors) -> Tensors:
        return inputs[1], results[0]

    def gradients(
        self, saved: Tensors, incoming: Tensors, needed: Sequence[bool], upper: bool
    ) -> tuple[Tensor, Tensor | None]:
        factor, X = saved
        (of_B,) = self(incoming[0], factor, upper)
        if not needed[1]:
            return of_B, None
        lower, X, G = turned(factor, upper).tril(), side_by_side(X, factor), side_by_side(of_B, factor)
        if 3 * X.shape[-1] < X.shape[-2]:  # in this order, no product of two n×n matrices is needed
            of_lower = product(torch.cat([G, X], -1), -product(torch.cat([X, G], -1).mH, lower))
        else:
            of_lower = product(plus_adjoint(product(-G, X.mH)), lower)
        return of_B, turned(of_lower, upper)

    def tangents(self, saved: Tensors, incoming: Tensors, upper: bool) -> Tensors:
        factor, X = saved
        lower, of_lower = turned(factor, upper).tril(), turned(incoming[1], upper)
        change = product(of_lower, product(lower.mH, X)) + product(lower, product(of_lower.mH, X))
        return self(incoming[0] - change, factor, upper)


CHOLESKY_SOLVE = FactoredSolve("cholesky_solve(Tensor B, Tensor factor, bool upper) -> Tensor")
