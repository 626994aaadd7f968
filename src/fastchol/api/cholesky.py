"""`cholesky`, `cholesky_ex` and `explain`, and their custom op `fastchol::cholesky_ex`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import cholesky_ex as torch_cholesky_ex  # a program may put ours in its place

from fastchol.api import engines
from fastchol.api.arguments import check_out, check_square_matrices, check_type, public, write_out
from fastchol.api.cholesky_backward import gradient_of_input, tangent_of_factor
from fastchol.api.compositions import WITH_INFO, factorization_in
from fastchol.api.internals import are_plain, raise_on_failure
from fastchol.api.operation import Operation, Tensors, is_distributed
from fastchol.api.shortcut import factored_directly, solved_directly
from fastchol.core import check_precision
from fastchol.engines.cuda.cholesky.flags import FactorFlags
from fastchol.engines.cuda.info.engine import InfoFlags
from fastchol.engines.cuda.transpose.engine import TransposeFlags
from fastchol.routes.table import FACTORIZATION

if TYPE_CHECKING:  # torch's stubs lack this type

    class FactorAndInfo(NamedTuple):
        L: Tensor
        info: Tensor

else:
    FactorAndInfo = torch.return_types.linalg_cholesky_ex

_OF_FACTOR = TransposeFlags(factor=True)
_LAYOUTS = [[FactorFlags(True, reads, writes) for writes in (False, True)] for reads in (False, True)]


@public(torch.linalg.cholesky)
def cholesky(A: Tensor, *, upper: bool = False, out: Tensor | None = None, precision: str = "full") -> Tensor:
    """The Cholesky factors of positive definite matrices, like `torch.linalg.cholesky`. Waits for the GPU.

    Args:
        A: matrices of shape `(*, n, n)`. Only the lower triangles are read, or the upper ones with `upper`.
        upper: return U with A = UᴴU, instead of L with A = LLᴴ.
        out: a tensor of A's dtype and device for the result.
        precision: "full" is as accurate as torch. "fast" lets large, well-conditioned matrices have about 3 digits.

    Raises:
        torch.linalg.LinAlgError: a matrix is not positive definite. The message names it.
    """
    _check_arguments(A, upper, precision)
    if out is None:
        return CHECKED(A, upper, precision, "linalg.cholesky")[0]
    check_out(out, A.dtype, A)
    if (info := _straight_into(out, A, upper, precision)) is not None:
        raise_on_failure(info, "linalg.cholesky")
        return out
    return write_out(out, CHECKED(A, upper, precision, "linalg.cholesky")[0])


@public(torch_cholesky_ex)
def cholesky_ex(
    A: Tensor,
    *,
    upper: bool = False,
    check_errors: bool = False,
    out: tuple[Tensor, Tensor] | None = None,
    precision: str = "full",
) -> FactorAndInfo:
    """The named tuple `(L, info)`, like `torch.linalg.cholesky_ex`. Waits for the GPU only with `check_errors`.

    `info` is int32, of the batch's shape and on A's device: 0 for a matrix that was factored, and otherwise the order
    of its first leading minor that is not positive definite. `out` is a pair of tensors for L and `info`. See
    `cholesky` for the other arguments, and for what `check_errors` raises.
    """
    _check_arguments(A, upper, precision)
    if out is not None:
        if not isinstance(out, (tuple, list)) or len(out) != 2:
            raise TypeError(f"expected out to be a pair of tensors (L, info), got {type(out).__name__}")
        check_out(out[0], A.dtype, A)
        check_out(out[1], torch.int32, A)
        if (info := _straight_into(out[0], A, upper, precision, out[1])) is not None:
            if info is not out[1]:
                write_out(out[1], info)
            if check_errors:
                raise_on_failure(info, "linalg.cholesky_ex")
            return FactorAndInfo(tuple(out))  # type: ignore[arg-type, call-arg]
    factor, info = (
        CHECKED(A, upper, precision, "linalg.cholesky_ex") if check_errors else UNCHECKED(A, upper, precision)
    )
    if out is not None:
        factor, info = write_out(out[0], factor), write_out(out[1], info)
    return FactorAndInfo((factor, info))  # type: ignore[arg-type, call-arg]


@public()
def explain(A: Tensor, *, precision: str = "full") -> str:
    """The route that `A` takes, as "fastchol: <plan>" or "torch: <reason>". Compiles and launches nothing."""
    _check_arguments(A, False, precision)
    if is_distributed(A):
        A = A.to_local()  # type: ignore[attr-defined]
    if A.is_floating_point() and A.dtype != torch.float64 and A.is_cuda and torch.is_autocast_enabled("cuda"):
        A = A.float()
    if reason := reason_for_torch(A, precision):
        return f"torch: {reason}"
    if not A.numel():
        return "fastchol: nothing to factor"
    if engines.reason_unserved(WITH_INFO, A, precision):
        return f"fastchol: {engines.plan_name(factorization_in(precision), A, precision)}"
    flags = _LAYOUTS[_is_column_major(A)][A.dtype != torch.float32]
    return f"fastchol: {engines.plan_name(WITH_INFO, A.mT if flags.reads_columns else A, precision, flags=flags)}"


def _check_arguments(A: Tensor, upper: bool, precision: str) -> None:
    check_type("A", A, Tensor)
    check_type("upper", upper, bool)
    check_precision(precision)
    check_square_matrices(A, "linalg.cholesky")


def reason_for_torch(A: Tensor, precision: str) -> str | None:
    """Why torch factors these matrices, or None if our engines do."""
    if reason := engines.reason_against(A):
        return reason
    if A.dtype not in (torch.float32, torch.float64):
        return f"no engine factors {A.dtype}"
    if not A.numel():
        return None if A.dtype == torch.float32 else "there is nothing to factor"
    reason = engines.reason_unserved(FACTORIZATION, A, precision)
    return reason if reason is engines.BY_RULE or A.dtype == torch.float64 else None  # float32 never falls back


def _is_column_major(matrices: Tensor) -> bool:
    return not matrices.is_contiguous() and matrices.mT.is_contiguous()


def _straight_into(out: Tensor, A: Tensor, upper: bool, precision: str, info: Tensor | None = None) -> Tensor | None:
    """Factors into `out`, which may be `A`, and returns `info`, or a new one if that does not fit.

    If the factor would need a copy, does nothing: None.
    """
    if out.shape != A.shape or not A.numel() or not are_plain((A, out)) or reason_for_torch(A, precision):
        return None
    lower, target = (A.mT, out.mT) if upper else (A, out)
    reads, writes, distance = _is_column_major(lower), _is_column_major(target), abs(out.data_ptr() - A.data_ptr())
    dense = (reads or lower.is_contiguous()) and (writes or target.is_contiguous()) and out.data_ptr() % 16 == 0
    in_place = distance == 0 and reads == writes
    if not dense or (distance < A.nbytes and not in_place) or engines.reason_unserved(WITH_INFO, A, precision):
        return None
    given = (lower, A.diagonal(0, -2, -1).clone(memory_format=torch.contiguous_format)) if in_place else (lower,)
    if info is None or info.shape != A.shape[:-2] or not info.is_contiguous() or not are_plain((info,)):
        info = A.new_empty(A.shape[:-2], dtype=torch.int32)
    engines.run(
        WITH_INFO, given, A.shape[:-2], precision, 0, FactorFlags(True, reads, writes, in_place), (target, info)
    )
    torch.autograd.graph.increment_version((out, info))
    return info


def lower_by_rows(A: Tensor, upper: bool) -> Tensor:
    """The triangles that are read, as the lower ones of a contiguous tensor. They are copied only if need be."""
    lower = A.mT if upper else A
    if lower.is_contiguous():
        return lower
    turned = lower.mT
    return engines.run("transpose", (turned,), A.shape[:-2])[0] if turned.is_contiguous() else lower.contiguous()


def on_engines(A: Tensor, upper: bool, precision: str, column_major: bool = False) -> tuple[Tensor, Tensor]:
    """The factors and `info`, for a plain tensor. U is column-major, and L is row-major unless `column_major`.

    The CUDA engine does it all in one launch, in full precision. Other routes work on lower triangles by rows, and
    their `info` is read off the factors' diagonals: a failed pivot is never clamped, so it shows there.
    """
    batch_shape = A.shape[:-2]
    if not A.numel():
        return A.new_empty(A.shape).mT if upper else A.new_empty(A.shape), A.new_zeros(batch_shape, dtype=torch.int32)
    if not engines.reason_unserved(WITH_INFO, A, precision):
        lower = A.mT if upper else A
        flags = _LAYOUTS[_is_column_major(lower)][column_major and not upper]
        given = (lower if flags.reads_columns else lower.contiguous(),)
        factor, info = engines.run(WITH_INFO, given, batch_shape, precision, 0, flags)
        return factor.mT if upper else factor, info
    factors = engines.run(factorization_in(precision), (lower_by_rows(A, upper),), batch_shape, precision)
    if column_major and not upper:
        factor, info = engines.run("transpose", factors, batch_shape, flags=_OF_FACTOR)
        return factor, info
    return factors[0].mT if upper else factors[0], engines.run("info", factors, batch_shape)[0]


def factor_and_info(
    A: Tensor, upper: bool, precision: str = "full", column_major: bool = False
) -> tuple[Tensor, Tensor]:
    """On our engines or with torch, for a plain tensor. Without `column_major`, in whichever layout that gives."""
    if results := factored_directly(A, upper, precision, column_major):
        return results[0], results[1]
    return _with_torch(A, upper) if reason_for_torch(A, precision) else on_engines(A, upper, precision, column_major)


def _with_torch(A: Tensor, upper: bool) -> tuple[Tensor, Tensor]:
    """Torch's `info` can be 0 for a factor full of NaN, as with a float64 batch on a GPU, so it is amended."""
    factor, info = torch_cholesky_ex(A, upper=upper)
    if A.is_cpu:
        return factor, amended_on_host(factor, info)
    if A.is_cuda and A.numel():
        transposed = factor.mT.contiguous()  # no copy
        engines.run("info", (transposed,), info.shape, flags=InfoFlags(amend=True), into=(info,))
    return factor, info


def amended_on_host(factor: Tensor, info: Tensor) -> Tensor:
    """What the operation `info` does with `amend`, for CPU tensors."""
    finite = factor.diagonal(0, -2, -1).isfinite()
    if finite.all():
        return info
    order = finite.cumprod(-1).sum(-1, dtype=torch.int32) + 1
    return order.where((order <= factor.shape[-1]) & ((info == 0) | (order < info)), info)


class Factorization(Operation):
    """The factors and `info`. With a `caller`, it also raises in that name for a failed matrix.

    The derivatives follow torch's convention that the input varies over Hermitian matrices.
    """

    def check(self, A: Tensor, upper: bool, precision: str, caller: str = "") -> None:
        _check_arguments(A, upper, precision)

    def compute(self, A: Tensor, upper: bool, precision: str, caller: str = "") -> Tensors:
        factor, info = factor_and_info(A, upper, precision, column_major=A.dtype != torch.float32)
        if caller:
            raise_on_failure(info, caller)
        return factor, info

    def empty(self, A: Tensor, *options: Any) -> Tensors:
        return A.new_empty(A.shape), A.new_empty(A.shape[:-2], dtype=torch.int32)

    def is_row_major(self, A: Tensor, upper: bool, *options: Any) -> bool:
        """Our layout for float32 on a GPU, and otherwise torch's."""
        return engines.reason_against(A) is None and A.dtype == torch.float32 and not upper

    def saved(self, inputs: Tensors, results: Tensors) -> Tensors:
        return results[:1]

    def gradients(self, saved: Tensors, incoming: Tensors, needed: Sequence[bool], upper: bool, *_: Any) -> Tensors:
        return (gradient_of_input(saved[0], incoming[0], upper),)

    def direct_gradients(self, saved: Tensors, incoming: Tensors, upper: bool, *_: Any) -> Tensors | None:
        if upper or not are_plain((saved[0], incoming[0])):
            return None
        gradient = solved_directly("cholesky_backward", saved[0], incoming[0])
        return None if gradient is None else (gradient,)

    def tangents(self, saved: Tensors, incoming: Tensors, upper: bool, *_: Any) -> tuple[Tensor, None]:
        return tangent_of_factor(saved[0], incoming[0], upper), None


UNCHECKED = Factorization("cholesky_ex(Tensor A, bool upper, str precision) -> (Tensor, Tensor)")
# Raising waits for the GPU, so the compiler must keep this overload out of CUDA graphs.
CHECKED = Factorization(
    "cholesky_ex.checked(Tensor A, bool upper, str precision, str caller) -> (Tensor, Tensor)",
    torch.Tag.cudagraph_unsafe,
)
