"""`solve_triangular`, and its custom op."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.linalg import solve_triangular as torch_solve_triangular  # a program may put ours in its place

from fastchol.api import substitution
from fastchol.api.arguments import check_out, check_type, public
from fastchol.api.formulas import product, side_by_side
from fastchol.api.operation import Operation, Tensors
from fastchol.api.shortcut import are_unobserved, solved_directly

_CALLER = "linalg.solve_triangular"


@public(torch_solve_triangular)
def solve_triangular(
    input: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False, out: Tensor | None = None
) -> Tensor:
    """X with AX = B for triangular matrices A, like `torch.linalg.solve_triangular`. Does not wait for the GPU.

    Args:
        input: the matrices A, of shape `(*, n, n)`. The other triangle is not read.
        B: right-hand sides of shape `(*, n, k)`, whose batch broadcasts with A's. They are cast to A's dtype.
        upper: whether A is upper triangular.
        left: if false, solve XA = B instead, with B of shape `(*, k, n)`.
        unitriangular: take A's diagonal as ones, without reading it.
        out: a tensor of A's dtype and device for the result. It may be B.
    """
    if out is None and left is True and are_unobserved(input, B, upper, unitriangular):
        solution = solved_directly("solve_triangular", input, B, upper, unitriangular)
        if solution is not None:
            return solution
    SOLVE_TRIANGULAR.check(input, B, upper, left, unitriangular)
    if out is not None:
        check_out(out, input.dtype, input, B)
    if B.dtype != input.dtype and input.element_size() >= 4:  # a narrower A is an error, or autocast widens it
        B = B.to(input.dtype)
    (solution,) = SOLVE_TRIANGULAR(input, B, upper, left, unitriangular)
    return solution if out is None else substitution.write_columns(out, solution)


def reason_for_torch(A: Tensor, B: Tensor, upper: bool, left: bool, unitriangular: bool) -> str | None:
    """Why torch solves these systems, or None if our engines do."""
    if A.dtype != B.dtype:
        return "A and B differ in dtype"
    return substitution.reason_for_torch("solve_triangular", A, B if left else B.mT)


def on_engines(A: Tensor, B: Tensor, upper: bool, left: bool, unitriangular: bool) -> Tensor:
    """The column-major solution, for plain tensors and checked arguments. XA = B is AᵀXᵀ = Bᵀ."""
    if left:
        return substitution.substitute("solve_triangular", A, B, upper, unitriangular)
    return substitution.substitute("solve_triangular", A.mT, B.mT, not upper, unitriangular, column_major=False).mT


def _entries_read(matrices: Tensor, upper: bool, unitriangular: bool) -> Tensor:
    return matrices.triu(int(unitriangular)) if upper else matrices.tril(-int(unitriangular))


class TriangularSolve(Operation):
    """AX = B gives A·dX = dB − dA·X."""

    def check(self, A: Tensor, B: Tensor, upper: bool, left: bool, unitriangular: bool) -> None:
        check_type("input", A, Tensor)
        check_type("B", B, Tensor)
        check_type("upper", upper, bool)
        check_type("left", left, bool)
        check_type("unitriangular", unitriangular, bool)
        substitution.check_square(A, _CALLER)
        substitution.check_sides(A, B, _CALLER, left)

    def compute(self, A: Tensor, B: Tensor, upper: bool, left: bool, unitriangular: bool) -> Tensors:
        if reason_for_torch(A, B, upper, left, unitriangular):
            return (torch_solve_triangular(A, B, upper=upper, left=left, unitriangular=unitriangular),)
        return (on_engines(A, B, upper, left, unitriangular),)

    def empty(self, A: Tensor, B: Tensor, *options: Any) -> Tensors:
        return (substitution.empty_solution(A, B),)

    def is_row_major(self, *arguments: Any) -> bool:
        return False

    def saved(self, inputs: Tensors, results: Tensors) -> Tensors:
        return inputs[0], results[0]

    def gradients(
        self, saved: Tensors, incoming: Tensors, needed: Sequence[bool], upper: bool, left: bool, unitriangular: bool
    ) -> tuple[Tensor | None, Tensor]:
        A, X = saved
        (of_B,) = self(A.mH, incoming[0], not upper, left, unitriangular)
        if not needed[0]:
            return None, of_B
        first, second = (side_by_side(each, A) for each in ((-of_B, X) if left else (X.mH, -of_B.mH)))
        return _entries_read(product(first, second.mH), upper, unitriangular), of_B

    def tangents(self, saved: Tensors, incoming: Tensors, upper: bool, left: bool, unitriangular: bool) -> Tensors:
        (A, X), of_A = saved, _entries_read(incoming[0], upper, unitriangular)
        return self(A, incoming[1] - (product(of_A, X) if left else product(X, of_A)), upper, left, unitriangular)


SOLVE_TRIANGULAR = TriangularSolve(
    "solve_triangular(Tensor A, Tensor B, bool upper, bool left, bool unitriangular) -> Tensor"
)


def inverse_times(lower: Tensor, matrices: Tensor, adjoint: bool = False) -> Tensor:
    """L⁻¹M, or L⁻ᴴM, for the derivatives of other operations."""
    return SOLVE_TRIANGULAR(lower.mH if adjoint else lower, matrices, adjoint, True, False)[0]


def times_inverse(matrices: Tensor, lower: Tensor, adjoint: bool = False) -> Tensor:
    """ML⁻¹, or ML⁻ᴴ."""
    return SOLVE_TRIANGULAR(lower.mH if adjoint else lower, matrices, adjoint, False, False)[0]
