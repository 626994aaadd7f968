"""Every private name of torch that the API and the tuner use. A new release of torch can break only this module."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils._device import DeviceContext

_C: Any = torch._C

# One level of differentiation, as a built-in op has it. `torch.func` visits an op once for each of its levels.
OneLevelFunction = _SingleLevelFunction
allow_one_level = enable_single_level_autograd_function
set_forward_mode = forward_ad._set_fwd_grad_enabled
without_autocast = _C._DisableAutocast
below_view_tracking = _C._AutoDispatchBelowADInplaceOrView
without_torch_function = _C.DisableTorchFunction
keep_gpu_idle: Callable[[int], None] = torch.cuda._sleep  # for so many cycles
cholesky_solve_kernel = torch.ops.aten._cholesky_solve_helper.default  # what is left after checking and broadcasting

# All that an ordinary dense tensor carries. Subclasses, wrappers and lazily negated or conjugated views add a key.
_PLAIN_KEYS = ("CPU", "CUDA", "AutogradCPU", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView")
_PLAIN_BITS = 0
for _key in _PLAIN_KEYS:
    _PLAIN_BITS |= _C.DispatchKeySet(getattr(_C.DispatchKey, _key)).raw_repr()


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether only the backward pass could notice an op on them: no compiler, transform, mode, subclass or tracer."""
    if (
        torch.compiler.is_compiling()
        or torch.overrides.has_torch_function(tensors)
        or forward_ad._current_level >= 0
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
    ):
        return False
    for tensor in tensors:
        if tensor.element_size() < 4 or _C._dispatch_keys(tensor).raw_repr() & ~_PLAIN_BITS:  # autocast may widen it
            return False
    return True


def only_sets_default_device() -> bool:
    """Whether the one active mode is that of `torch.set_default_device` or `with torch.device(...)`."""
    return bool(_C._len_torch_function_stack() == 1 and type(_C._get_function_stack_at(0)) is DeviceContext)


def unregister(library: Any) -> None:
    """Takes back all that a `torch.library.Library` has registered."""
    library._destroy()


def below_autograd(op: Any, keys: Any) -> Callable[..., Any]:
    """The rest of the op's dispatch, to be called from inside a `OneLevelFunction`."""
    backward_mode, forward_mode = torch.is_grad_enabled(), _C._is_fwd_grad_enabled()

    def below(*arguments: Any, **options: Any) -> Any:
        # A Function turns both modes off while it runs, but the outer levels of `torch.func` still have to record.
        with torch.set_grad_enabled(backward_mode), set_forward_mode(forward_mode), _C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & _C._after_autograd_keyset, *arguments, **options)

    return below


def primal_of(tensor: Tensor) -> Tensor:
    """Without the tangent of the innermost forward mode."""
    return torch._unpack_dual(tensor, 0)[0]


def raise_on_failure(info: Tensor, caller: str) -> None:
    """Raises torch's own `LinAlgError` for the first failed matrix, if any. Waits for `info`."""
    torch._linalg_check_errors(info, caller, is_matrix=info.dim() == 0)


def current_stream_handle(index: int) -> int:
    """The driver's name for torch's current stream on that GPU. The default stream is 0."""
    handle: int = _C._cuda_getCurrentRawStream(index)
    return handle
