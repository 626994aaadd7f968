"""`cholesky_of_inverse`, and its custom op.

With J the reversal of rows or columns, JAJ = CCᴴ gives A⁻¹ = (JC⁻¹J)ᴴ(JC⁻¹J), and JC⁻¹J is upper triangular.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastchol.api import engines, substitution
from fastchol.api.arguments import check_square_matrices, check_type, public
from fastchol.api.cholesky import factor_and_info
from fastchol.api.formulas import halved_lower, mirrored_half, product, turned
from fastchol.api.operation import Operation, Tensors
from fastchol.api.temporary_factor import in_halves, is_captured, raise_as_cholesky, spoiled
from fastchol.engines.cuda.solve.flags import SolveFlags

_IN_PLACE_FROM = 129  # from here the inverse reads a copy in its workspace, so the result can take the factor's memory


@public()
def cholesky_of_inverse(A: Tensor, *, upper: bool = False) -> Tensor:
    """The Cholesky factors of A⁻¹, without forming it. Waits for the GPU, unless a CUDA graph is being captured.

    Args:
        A: positive definite matrices of shape `(*, n, n)`. Only the lower triangles are read, or else the upper ones.
        upper: return U with A⁻¹ = UᴴU, instead of L with A⁻¹ = LLᴴ.

    Raises:
        torch.linalg.LinAlgError: a matrix is not positive definite. In a graph, its result is NaN instead.
    """
    CHOLESKY_OF_INVERSE.check(A, upper)
    return CHOLESKY_OF_INVERSE(A, upper)[0]


def _reversed(A: Tensor, upper: bool) -> Tensor:
    """JAJ, in the layout that the factorization takes as it is, so that only one copy is alive while it runs."""
    return engines.packed(A.flip(-2, -1), A.shape[:-2], column_major=not upper)


def _reversed_inverse(factor: Tensor, upper: bool) -> Tensor:
    """J·T⁻¹·J, row-major, for the triangle T that reversing made of the caller's: lower if `upper`."""
    if substitution.reason_for_torch("triangular_inverse", factor):
        identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
        inverse: Tensor = torch.linalg.solve_triangular(factor, identity, upper=not upper)
        return inverse.flip(-2, -1).contiguous()
    factor, column_major = substitution.dense(factor)
    flags = SolveFlags(upper=upper == column_major, transposed=column_major, flipped=True)
    into = (factor.mT if column_major else factor,) if factor.shape[-1] >= _IN_PLACE_FROM else ()
    return engines.run("triangular_inverse", (factor,), factor.shape[:-2], flags=flags, into=into)[0]


def _result_and_info(A: Tensor, upper: bool) -> Tensors:
    factor, info = factor_and_info(_reversed(A, upper), not upper)
    return _reversed_inverse(factor, upper), info


class InverseFactorization(Operation):
    """A⁻¹ = WWᴴ gives dW = −W·Φ(Wᴴ·dA·W), where dA is Hermitian, as for `cholesky`."""

    def check(self, A: Tensor, upper: bool) -> None:
        check_type("A", A, Tensor)
        check_type("upper", upper, bool)
        check_square_matrices(A, "cholesky_of_inverse")

    def compute(self, A: Tensor, upper: bool) -> Tensors:
        result, info = in_halves(partial(_result_and_info, upper=upper), A)
        if is_captured(info):
            return (spoiled(result, info),)
        if info.any():
            # This `info` counts trailing minors. At float32's limit, only the whole matrix may be known to fail.
            leading = factor_and_info(A, upper)[1]
            raise_as_cholesky(leading.where((leading != 0) | (info == 0), A.shape[-1]))
        return (result,)

    def empty(self, A: Tensor, upper: bool) -> Tensors:
        return (A.new_empty(A.shape),)

    def is_row_major(self, *arguments: Any) -> bool:
        return True

    def saved(self, inputs: Tensors, results: Tensors) -> Tensors:
        return results

    def gradients(self, saved: Tensors, incoming: Tensors, needed: Sequence[bool], upper: bool) -> Tensors:
        W = turned(saved[0], upper)
        return (-product(product(W, mirrored_half(product(W.mH, turned(incoming[0], upper)))), W.mH),)

    def tangents(self, saved: Tensors, incoming: Tensors, upper: bool) -> Tensors:
        W = turned(saved[0], upper)
        return (turned(-product(W, halved_lower(product(product(W.mH, incoming[0]), W))), upper),)


CHOLESKY_OF_INVERSE = InverseFactorization(
    "cholesky_of_inverse(Tensor A, bool upper) -> Tensor", torch.Tag.cudagraph_unsafe
)
