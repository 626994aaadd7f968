"""`cholesky_jittered`, and its custom op."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastchol.api import cholesky, engines, substitution
from fastchol.api.arguments import check_square_matrices, check_type, public
from fastchol.api.cholesky import UNCHECKED
from fastchol.api.cholesky_backward import gradient_of_input, tangent_of_factor
from fastchol.api.compositions import JITTERED
from fastchol.api.operation import Operation, Tensors
from fastchol.engines.cuda.jitter.flags import JitterFlags

_MOST_TRIES = 100


class JitteredFactor(NamedTuple):
    """What `cholesky_jittered` returns."""

    L: Tensor
    info: Tensor
    jitter: Tensor


@public()
def cholesky_jittered(
    A: Tensor, *, jitter: float = 1e-6, tries: int = 3, relative: bool = False, upper: bool = False
) -> JitteredFactor:
    """Like `cholesky_ex`, but a matrix that fails is tried again with more on its diagonal. Does not wait for the GPU.

    Args:
        A: matrices of shape `(*, n, n)`. Only the lower triangles are read, or the upper ones with `upper`.
        jitter: what the first retry adds to A's diagonal. Each later one adds ten times as much instead.
        tries: the most retries for a matrix, after the attempt without jitter.
        relative: multiply the jitter by the mean of that matrix's diagonal.
        upper: return U with A + jitter·I = UᴴU, instead of L.

    Returns:
        The named tuple `(L, info, jitter)`, all of each matrix's last attempt. `jitter` is real, has the batch's shape,
        and is 0 for a matrix that needed none.
    """
    CHOLESKY_JITTERED.check(A, jitter, tries, relative, upper)
    factor, info, added = CHOLESKY_JITTERED(A, float(jitter), tries, relative, upper)
    return JitteredFactor(factor, info, added.detach() if added.requires_grad else added)


def is_one_plan(A: Tensor) -> bool:
    """Whether our kernels make the retries, as well as the first attempt."""
    return not (cholesky.reason_for_torch(A, "full") or substitution.reason_for_torch(JITTERED, A))


def _in_whole_attempts(A: Tensor, flags: JitterFlags, upper: bool) -> Tensors:
    """With `cholesky_ex`. The CPU retries the failed matrices. A GPU retries all, as counting them would wait."""
    factor, info = UNCHECKED.compute(A, upper, "full")
    diagonal = A.diagonal(0, -2, -1).real
    added = diagonal.new_zeros(info.shape)
    unit = (diagonal / A.shape[-1]).sum(-1) if flags.relative else 1
    for size in flags.sizes() if A.numel() else ():
        failed = info != 0
        if A.is_cpu and not failed.any():
            break
        added = added.where(~failed, unit * size)
        chosen = failed if A.is_cpu else ...
        shifted = A[chosen].clone()
        shifted.diagonal(0, -2, -1).add_(added[chosen][..., None])
        factor[chosen], info[chosen] = UNCHECKED.compute(shifted, upper, "full")
    return factor, info, added


def _jitter_per_trace(factor: Tensor, added: Tensor) -> Tensor:
    """A relative jitter's derivative with respect to each diagonal entry of A."""
    factor, added = factor.detach(), added.detach()
    trace = torch.linalg.vector_norm(factor, dim=(-2, -1)).square() - factor.shape[-1] * added
    return torch.where(added == 0, 0, added / trace)


def _traces(matrices: Tensor) -> Tensor:
    return matrices.diagonal(0, -2, -1).sum(-1).real


def _shifted(matrices: Tensor, shifts: Tensor) -> Tensor:
    return matrices + torch.diag_embed(shifts[..., None].expand(*shifts.shape, matrices.shape[-1]))


class JitteredFactorization(Operation):
    """The derivatives are those of the factor of A + jitter·I, for the attempt that was returned."""

    differentiable_results = 2

    def check(self, A: Tensor, jitter: float, tries: int, relative: bool, upper: bool) -> None:
        check_type("A", A, Tensor)
        check_type("relative", relative, bool)
        check_type("upper", upper, bool)
        check_type("tries", tries, int)
        if not isinstance(jitter, int):
            check_type("jitter", jitter, float)
        if not 0 < jitter < math.inf:
            raise ValueError(f"expected jitter to be positive and finite, got {jitter}")
        if not 0 <= tries <= _MOST_TRIES:
            raise ValueError(f"expected tries to be from 0 to {_MOST_TRIES}, got {tries}")
        check_square_matrices(A, "cholesky_jittered")

    def compute(self, A: Tensor, jitter: float, tries: int, relative: bool, upper: bool) -> Tensors:
        flags = JitterFlags(jitter, tries, relative)
        if not is_one_plan(A):
            return _in_whole_attempts(A, flags, upper)
        lower = cholesky.lower_by_rows(A, upper)
        factor, info, added = engines.run(JITTERED, (lower,), A.shape[:-2], flags=flags)
        return factor.mT if upper else factor, info, added

    def empty(self, A: Tensor, *options: Any) -> Tensors:
        return *UNCHECKED.empty(A), A.real.new_empty(A.shape[:-2])

    def is_row_major(self, A: Tensor, jitter: float, tries: int, relative: bool, upper: bool) -> bool:
        return not upper

    def saved(self, inputs: Tensors, results: Tensors) -> Tensors:
        return results[0], results[2]

    def gradients(
        self, saved: Tensors, incoming: Tensors, needed: Sequence[bool], _: float, __: int, relative: bool, upper: bool
    ) -> Tensors:
        gradient = gradient_of_input(saved[0], incoming[0], upper)
        if relative:
            gradient = _shifted(gradient, _jitter_per_trace(*saved) * (_traces(gradient) + incoming[2]))
        return (gradient,)

    def tangents(
        self, saved: Tensors, incoming: Tensors, _: float, __: int, relative: bool, upper: bool
    ) -> tuple[Tensor, None, Tensor]:
        of_added = _jitter_per_trace(*saved) * _traces(incoming[0]) if relative else torch.zeros_like(saved[1])
        return tangent_of_factor(saved[0], _shifted(incoming[0], of_added), upper), None, of_added


CHOLESKY_JITTERED = JitteredFactorization(
    "cholesky_jittered(Tensor A, float jitter, int tries, bool relative, bool upper) -> (Tensor, Tensor, Tensor)"
)
