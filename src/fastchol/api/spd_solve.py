"""`spd_solve`, and its custom op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastchol.api import engines, substitution
from fastchol.api.arguments import check_square_matrices, check_type, public
from fastchol.api.cholesky import factor_and_info
from fastchol.api.cholesky_solve import CHOLESKY_SOLVE
from fastchol.api.formulas import plus_adjoint, product, side_by_side
from fastchol.api.operation import Operation, Tensors
from fastchol.api.temporary_factor import in_halves, is_captured, raise_as_cholesky, spoiled
from fastchol.engines.cuda.solve.flags import SolveFlags


@public()
def spd_solve(A: Tensor, B: Tensor) -> Tensor:
    """X with AX = B for positive definite matrices A. Waits for the GPU, unless a CUDA graph is being captured.

    Args:
        A: matrices of shape `(*, n, n)`. Only the lower triangles are read.
        B: right-hand sides of shape `(*, n, k)` and of A's dtype, whose batch broadcasts with A's.

    Raises:
        torch.linalg.LinAlgError: a matrix is not positive definite. In a graph, its solution is NaN instead.
    """
    SPD_SOLVE.check(A, B, True)
    return SPD_SOLVE(A, B, True)[0]


def is_one_launch(A: Tensor, B: Tensor) -> bool:
    """Whether one kernel factors and solves. A matrix that several of B's share is better factored once."""
    return A.shape[:-2] == B.shape[:-2] and not substitution.reason_for_torch("spd_solve", A, B)


def _in_two_steps(A: Tensor, B: Tensor) -> Tensors:
    factor, info = factor_and_info(A, False)
    if substitution.reason_for_torch("cholesky_solve", factor, B):
        return CHOLESKY_SOLVE.compute(B, factor, False)[0], info
    return substitution.substitute("cholesky_solve", factor, B, upper=False, held=True), info


def _solution_and_info(A: Tensor, B: Tensor) -> Sequence[Tensor]:
    if not is_one_launch(A, B):
        return in_halves(_in_two_steps, A, B)
    (A, column_major), (B, sides_column_major) = substitution.dense(A), substitution.dense(B)
    flags = SolveFlags(upper=column_major, sides_column_major=sides_column_major, result_column_major=True)
    return engines.run("spd_solve", (A, B), A.shape[:-2], "full", B.shape[-1], flags)


class DefiniteSolve(Operation):
    """AX = B gives A·dX = dB − dA·X, where dA is Hermitian, as for `cholesky`.

    The derivatives factor A again. That is half the work of a backward pass through the factor, and keeps none.
    """

    def check(self, A: Tensor, B: Tensor, checked: bool) -> None:
        check_type("A", A, Tensor)
        check_type("B", B, Tensor)
        check_square_matrices(A, "spd_solve")
        substitution.check_sides(A, B, "spd_solve")

    def compute(self, A: Tensor, B: Tensor, checked: bool) -> Tensors:
        substitution.check_same_dtype(A, B)
        solution, info = _solution_and_info(A, B)
        if checked and is_captured(info):
            spoiled(solution, info)
        elif checked:
            raise_as_cholesky(info)
        return (engines.packed(solution, solution.shape[:-2], column_major=True),)

    def empty(self, A: Tensor, B: Tensor, checked: bool) -> Tensors:
        substitution.check_same_dtype(A, B)
        return (substitution.empty_solution(A, B),)

    def is_row_major(self, *arguments: Any) -> bool:
        return False

    def saved(self, inputs: Tensors, results: Tensors) -> Tensors:
        return inputs[0], results[0]

    def gradients(
        self, saved: Tensors, incoming: Tensors, needed: Sequence[bool], checked: bool
    ) -> tuple[Tensor | None, Tensor]:
        A, X = saved
        (of_B,) = self(A, incoming[0], False)
        if not needed[0]:
            return None, of_B
        return plus_adjoint(product(side_by_side(-0.5 * of_B, A), side_by_side(X, A).mH)), of_B

    def tangents(self, saved: Tensors, incoming: Tensors, checked: bool) -> Tensors:
        A, X = saved
        return self(A, incoming[1] - product(incoming[0], X), False)


SPD_SOLVE = DefiniteSolve("spd_solve(Tensor A, Tensor B, bool checked) -> Tensor", torch.Tag.cudagraph_unsafe)
