"""The public functions: their arguments, and the choice between a direct call and the custom op."""

import warnings
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastchol.api.compute import factor_and_info, plan_name, reason_for_torch
from fastchol.api.op import CHECKED_OP, UNCHECKED_OP, check_matrices, raise_on_failure
from fastchol.core import PRECISIONS

if TYPE_CHECKING:  # torch's stubs lack this type

    class FactorAndInfo(NamedTuple):
        L: Tensor
        info: Tensor

else:
    FactorAndInfo = torch.return_types.linalg_cholesky_ex

# All that an ordinary dense tensor carries. Subclasses, wrappers and lazily negated or conjugated views add a key.
_PLAIN_KEYS = ("CPU", "CUDA", "AutogradCPU", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView")
_PLAIN_BITS = 0
for _key in _PLAIN_KEYS:
    _PLAIN_BITS |= torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _key)).raw_repr()


def cholesky(A: Tensor, *, upper: bool = False, out: Tensor | None = None, precision: str = "full") -> Tensor:
    """The Cholesky factors of positive definite matrices, like `torch.linalg.cholesky`. Waits for the GPU.

    Args:
        A: matrices of shape `(*, n, n)`. Only the lower triangles are read, or the upper ones with `upper`.
        upper: return U with A = UᴴU, instead of L with A = LLᴴ.
        out: a tensor of A's dtype and device for the result.
        precision: "full" is as accurate as torch. "fast" allows a relative residual of up to about 1e-3.

    Raises:
        torch.linalg.LinAlgError: a matrix is not positive definite. The message names it.
    """
    _check_arguments(A, upper, precision)
    if out is None:
        return _factor(A, upper, precision, "linalg.cholesky")[0]
    _check_out(out, A, A.dtype)
    return _write(out, _factor(A, upper, precision, "linalg.cholesky")[0])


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
        _check_out(out[0], A, A.dtype)
        _check_out(out[1], A, torch.int32)
    factor, info = _factor(A, upper, precision, "linalg.cholesky_ex" if check_errors else None)
    if out is not None:
        factor, info = _write(out[0], factor), _write(out[1], info)
    return FactorAndInfo((factor, info))  # type: ignore[arg-type, call-arg]


def explain(A: Tensor, *, precision: str = "full") -> str:
    """The route that `A` takes, as "fastchol: <plan>" or "torch: <reason>". Compiles and launches nothing."""
    _check_arguments(A, False, precision)
    if _is_distributed(A):
        A = A.to_local()  # type: ignore[attr-defined]
    if A.is_floating_point() and A.dtype != torch.float64 and A.is_cuda and torch.is_autocast_enabled("cuda"):
        A = A.float()
    if reason := reason_for_torch(A, precision):
        return f"torch: {reason}"
    return f"fastchol: {plan_name(A, precision) if A.numel() else 'nothing to factor'}"


def _check_arguments(A: Tensor, upper: bool, precision: str) -> None:
    if not isinstance(A, Tensor):
        raise TypeError(f"expected A to be a tensor, got {type(A).__name__}")
    if not isinstance(upper, bool):
        raise TypeError(f"expected upper to be a bool, got {type(upper).__name__}")
    if precision not in PRECISIONS:
        raise ValueError(f"expected precision 'fast' or 'full', got {precision!r}")
    check_matrices(A)


def _factor(A: Tensor, upper: bool, precision: str, caller: str | None) -> tuple[Tensor, Tensor]:
    """With a `caller`, raises in its name for a failed matrix."""
    if _is_plain(A):
        factor, info = factor_and_info(A, upper, precision)
        if caller:
            raise_on_failure(info, caller)
    elif _is_distributed(A):
        from fastchol.api.sharding import on_local_matrices

        factor, info = on_local_matrices(A, lambda local: _factor(local, upper, precision, caller))
    elif caller:
        factor, info = CHECKED_OP(A, upper, precision, caller)
    else:
        factor, info = UNCHECKED_OP(A, upper, precision)
    return factor, info


def _is_plain(A: Tensor) -> bool:
    """Whether nothing would notice the custom op. Its dispatch costs more host time than a small factorization."""
    return not (
        torch.compiler.is_compiling()
        or torch.overrides.has_torch_function_unary(A)
        or (A.requires_grad and torch.is_grad_enabled())
        or forward_ad._current_level >= 0
        or A.element_size() < 4  # autocast may widen it
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._dispatch_keys(A).raw_repr() & ~_PLAIN_BITS
    )


def _is_distributed(A: Tensor) -> bool:
    return type(A).__name__ == "DTensor"


def _check_out(out: Tensor, A: Tensor, dtype: torch.dtype) -> None:
    if not isinstance(out, Tensor):
        raise TypeError(f"expected out to be a tensor, got {type(out).__name__}")
    if out.dtype != dtype:
        raise RuntimeError(f"Expected out tensor to have dtype {dtype}, but got {out.dtype} instead")
    if out.device != A.device:
        raise RuntimeError(f"Expected out tensor to have device {A.device}, but got {out.device} instead")
    if torch.is_grad_enabled() and (A.requires_grad or out.requires_grad):
        raise RuntimeError(
            "functions with out=... arguments don't support automatic differentiation, "
            "but one of the arguments requires grad."
        )


def _write(out: Tensor, result: Tensor) -> Tensor:
    if out.shape != result.shape:
        if out.numel():
            message = f"An output with one or more elements was resized from {list(out.shape)} to {list(result.shape)}"
            warnings.warn(message, stacklevel=3)
        out.resize_(result.shape)
    return out.copy_(result)
