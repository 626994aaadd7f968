"""`cholesky_inverse`, and its custom op."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch import cholesky_inverse as torch_cholesky_inverse  # a program may put ours in its place

from fastchol.api import engines, substitution
from fastchol.api.arguments import check_type, public
from fastchol.api.cholesky_solve import CHOLESKY_SOLVE
from fastchol.api.formulas import plus_adjoint, turned
from fastchol.api.operation import Operation, Tensors
from fastchol.api.shortcut import inverted_directly
from fastchol.api.solve_triangular import times_inverse
from fastchol.engines.cuda.solve.flags import SolveFlags


@public(torch_cholesky_inverse)
def cholesky_inverse(input: Tensor, upper: bool = False, *, out: Tensor | None = None) -> Tensor:
    """A⁻¹ from the Cholesky factors of A, like `torch.cholesky_inverse`. Does not wait for the GPU.

    As in torch, a zero on a factor's diagonal raises on the CPU, and on a GPU gives an inverse that is not finite.

    Args:
        input: the factors, of shape `(*, n, n)`. The other triangle is not read.
        upper: the factors are U with A = UᴴU, instead of L with A = LLᴴ.
        out: a tensor on the same device for the result.
    """
    CHOLESKY_INVERSE.check(input, upper)
    if out is None:
        return CHOLESKY_INVERSE(input, upper)[0]
    substitution.check_wider_out(out, "cholesky_inverse", input)
    return substitution.write_columns(out, CHOLESKY_INVERSE(input, upper)[0])


def reason_for_torch(factor: Tensor, upper: bool) -> str | None:
    """Why torch inverts these matrices, or None if our engines do."""
    return substitution.reason_for_torch("cholesky_inverse", factor)


def on_engines(factor: Tensor, upper: bool) -> Tensor:
    """The column-major inverses, for a plain tensor and checked arguments."""
    factor, column_major = substitution.dense(factor)
    flags = SolveFlags(upper != column_major, result_column_major=True)
    return engines.run("cholesky_inverse", (factor,), factor.shape[:-2], flags=flags)[0]


class FactoredInverse(Operation):
    """d(A⁻¹) is −A⁻¹·dL·L⁻¹ plus its adjoint, which takes solves alone. As in torch, dL is a whole matrix."""

    def check(self, factor: Tensor, upper: bool) -> None:
        check_type("input", factor, Tensor)
        check_type("upper", upper, bool)
        substitution.check_square(factor, "cholesky_inverse")

    def compute(self, factor: Tensor, upper: bool) -> Tensors:
        if (inverse := inverted_directly(factor, upper)) is not None:
            return (inverse,)
        if reason_for_torch(factor, upper):
            return (torch_cholesky_inverse(factor, upper),)
        return (on_engines(factor, upper),)

    def empty(self, factor: Tensor, upper: bool) -> Tensors:
        return (factor.new_empty(factor.shape),)

    def is_row_major(self, *arguments: Any) -> bool:
        return False

    def saved(self, inputs: Tensors, results: Tensors) -> Tensors:
        return inputs

    def gradients(self, saved: Tensors, incoming: Tensors, needed: Sequence[bool], upper: bool) -> Tensors:
        halfway = times_inverse(-plus_adjoint(incoming[0]), turned(saved[0], upper), adjoint=True)
        return (turned(CHOLESKY_SOLVE(halfway, saved[0], upper)[0], upper),)

    def tangents(self, saved: Tensors, incoming: Tensors, upper: bool) -> Tensors:
        halfway = times_inverse(-turned(incoming[0], upper), turned(saved[0], upper))
        return (plus_adjoint(CHOLESKY_SOLVE(halfway, saved[0], upper)[0]),)


CHOLESKY_INVERSE = FactoredInverse("cholesky_inverse(Tensor factor, bool upper) -> Tensor")
