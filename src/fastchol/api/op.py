"""The custom op `fastchol::cholesky_ex`, and its rules for autograd, `torch.func`, `torch.compile` and autocast.

The overload `checked` also raises for a failed matrix, in the name of `caller`. It waits for the GPU to do so, which is
why it is an overload of its own: the compiler must keep it out of CUDA graphs.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.autograd.function import _SingleLevelFunction

from fastchol.api.compute import factor_and_info
from fastchol.api.derivatives import factor_tangent, input_gradient

_LIBRARY: Any = torch.library.Library("fastchol", "DEF")  # type: ignore[no-untyped-call]


def check_matrices(A: Tensor) -> None:
    """Raises as torch does unless `A` holds square matrices of a floating-point or complex type."""
    shape = A.shape
    if len(shape) < 2:
        raise RuntimeError("linalg.cholesky: The input tensor A must have at least 2 dimensions.")
    rows, columns = shape[-2], shape[-1]
    if rows != columns:
        raise RuntimeError(
            f"linalg.cholesky: A must be batches of square matrices, but they are {rows} by {columns} matrices"
        )
    if not (A.is_floating_point() or A.is_complex()):
        raise RuntimeError(f"linalg.cholesky: Expected a floating point or complex tensor as input. Got {A.dtype}")
    if A.layout != torch.strided:
        raise NotImplementedError(f"linalg.cholesky: Expected a dense tensor as input. Got {A.layout}")


def raise_on_failure(info: Tensor, caller: str) -> None:
    """Raises torch's own `LinAlgError` for the first failed matrix, if any. Waits for `info`."""
    torch._linalg_check_errors(info, caller, is_matrix=info.dim() == 0)


def _is_row_major(A: Tensor, upper: bool) -> bool:
    """The compiler needs the result's strides without knowing the route: ours for float32 on a GPU, else torch's."""
    return A.is_cuda and A.dtype == torch.float32 and not upper


def _kernel(A: Tensor, upper: bool, precision: str, caller: str | None = None) -> tuple[Tensor, Tensor]:
    check_matrices(A)
    # Stateless, since the compiler's CUDA graphs claim all memory allocated in their warm-up, which is no capture yet.
    # Below view tracking, since autograd forbids writing to a view that was made inside an op.
    with torch._C._AutoDispatchBelowADInplaceOrView():
        factor, info = factor_and_info(A, upper, precision, stateless=True)
        factor = factor.contiguous() if _is_row_major(A, upper) else factor.mT.contiguous().mT
    if caller:
        raise_on_failure(info, caller)
    return factor, info


def _fake(A: Tensor, upper: bool, precision: str, caller: str | None = None) -> tuple[Tensor, Tensor]:
    check_matrices(A)
    factor = A.new_empty(A.shape)
    return factor if _is_row_major(A, upper) else factor.mT, A.new_empty(A.shape[:-2], dtype=torch.int32)


def _batched(op: Any, _: object, dims: tuple[int, ...], A: Tensor, *options: object) -> Any:
    return op(A.movedim(dims[0], 0), *options), (0, 0)


class FastCholesky(_SingleLevelFunction):
    """One level of differentiation, as a built-in op has it. `torch.func` visits the op once for each of its levels.

    `torch.library.register_autograd` offers neither forward mode nor `torch.func`, and a `torch.autograd.Function` with
    a `jvp` breaks the compiler's graph.
    """

    @staticmethod
    def forward(A: Tensor, upper: bool, below: Any) -> Any:
        return below(A)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        factor, info = output
        ctx.upper = inputs[1]
        ctx.mark_non_differentiable(info)
        ctx.save_for_backward(factor)
        ctx.save_for_forward(factor)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return input_gradient(ctx.saved_tensors[0], gradients[0], ctx.upper), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, None]:
        with _set_fwd_grad_enabled(True):  # or an outer `jvp` would take this tangent for a constant
            return factor_tangent(ctx.saved_tensors[0], tangents[0], ctx.upper), None


def _differentiable(op: Any, keys: Any, A: Tensor, upper: bool, *options: object) -> Any:
    backward_mode, forward_mode = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

    def below(A: Tensor) -> Any:
        # A Function turns both modes off while it runs, but the outer levels of `torch.func` still have to record.
        with (
            torch.set_grad_enabled(backward_mode),
            _set_fwd_grad_enabled(forward_mode),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return op.redispatch(keys & torch._C._after_autograd_keyset, A, upper, *options)

    with enable_single_level_autograd_function():
        return FastCholesky.apply(A, upper, below)  # type: ignore[attr-defined]


def _register(overload: str, more_arguments: str, *tags: torch.Tag) -> Any:
    name = f"cholesky_ex.{overload}".removesuffix(".default")
    schema = f"{name}(Tensor A, bool upper, str precision{more_arguments}) -> (Tensor, Tensor)"
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    op = getattr(torch.ops.fastchol.cholesky_ex, overload)
    _LIBRARY.impl(name, _kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, partial(_differentiable, op), "Autograd", with_keyset=True)
    torch.library.register_fake(op, _fake, lib=_LIBRARY)
    torch.library.register_vmap(op, partial(_batched, op), lib=_LIBRARY)
    for device_type in ("cpu", "cuda"):
        torch.library.register_autocast(op, device_type, torch.float32, lib=_LIBRARY)
    return op


UNCHECKED_OP = _register("default", "")
CHECKED_OP = _register("checked", ", str caller", torch.Tag.cudagraph_unsafe)
