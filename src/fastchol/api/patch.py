"""`patch`: torch's own functions on our kernels.

It overrides kernels inside torch's dispatcher, not names in Python, so it reaches every caller, and a traced or
exported graph still holds only torch's ops. Each override hands whatever it does not serve, bad arguments included, to
the kernel that it replaced.
"""

import collections
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fastchol.api import cholesky, cholesky_backward, cholesky_inverse, cholesky_solve, engines, solve_triangular
from fastchol.api.internals import (
    are_plain,
    below_autograd,
    below_view_tracking,
    cholesky_solve_kernel,
    raise_on_failure,
    unregister,
    without_torch_function,
)
from fastchol.api.operation import Operation, Tensors, need_gradients
from fastchol.api.shortcut import factored_directly, inverted_directly, is_differentiated_directly, solved_directly
from fastchol.routes.table import FACTORIZATION

BACKEND = "CUDA"  # the dispatcher's name for the kernels that are overridden

Kernel = Callable[..., Any]
_ATEN: Any = torch.ops.aten


def _accepts(operation: Operation, *arguments: Any) -> bool:
    try:
        operation.check(*arguments)
    except (RuntimeError, TypeError):
        return False
    return True


# Each of these has the arguments of torch's op. It returns the results in torch's strides, or None if torch must.


def _factor(A: Tensor, upper: bool = False, check_errors: bool = False, caller: str = "linalg.cholesky_ex") -> Any:
    if not (results := factored_directly(A, upper, "full", True)):
        if not _accepts(cholesky.UNCHECKED, A, upper, "full") or not A.numel() or cholesky.reason_for_torch(A, "full"):
            return None
        if engines.reason_unserved(FACTORIZATION, A):  # for float32 an error in our own functions, but not in torch's
            return None
        results = cholesky.on_engines(A, upper, "full", column_major=True)
    if check_errors:
        raise_on_failure(results[1], caller)
    return tuple(results)


def _factor_or_raise(A: Tensor, upper: bool = False) -> Any:
    return (results := _factor(A, upper, True, "cholesky")) and results[:1]


def _solve_triangular(A: Tensor, B: Tensor, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    if A.is_neg() or B.is_neg():  # the dispatcher leaves a lazy negation to this op alone
        A, B = A.resolve_neg(), B.resolve_neg()
    if left and (solution := solved_directly("solve_triangular", A, B, upper, unitriangular)) is not None:
        return (solution,)
    arguments = (A, B, upper, left, unitriangular)
    if not _accepts(solve_triangular.SOLVE_TRIANGULAR, *arguments) or solve_triangular.reason_for_torch(*arguments):
        return None
    return (solve_triangular.on_engines(*arguments),)


def _solve(B: Tensor, factor: Tensor, upper: bool = False) -> Any:
    if (solution := solved_directly("cholesky_solve", factor, B, upper)) is not None:
        return (solution,)
    arguments = (B, factor, upper)
    if not _accepts(cholesky_solve.CHOLESKY_SOLVE, *arguments) or cholesky_solve.reason_for_torch(*arguments):
        return None
    return (cholesky_solve.on_engines(*arguments),)


def _invert(factor: Tensor, upper: bool = False) -> Any:
    if (inverse := inverted_directly(factor, upper)) is not None:
        return (inverse,)
    arguments = (factor, upper)
    if not _accepts(cholesky_inverse.CHOLESKY_INVERSE, *arguments) or cholesky_inverse.reason_for_torch(*arguments):
        return None
    return (cholesky_inverse.on_engines(*arguments),)


def _computing(ours: Kernel, torchs: Any) -> Kernel:
    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        with without_torch_function():
            results = ours(*arguments, **options)
        if results is None:
            return torchs.call_boxed(keys, *arguments, **options)
        return results if len(results) > 1 else results[0]

    return kernel


def _writing(ours: Kernel, torchs: Any, names: tuple[str, ...]) -> Kernel:
    """For the overload with outputs of these names. Those that need a cast, a warning or an error are torch's."""

    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        outs = [options[name] for name in names]
        with without_torch_function():
            results = ours(*arguments, **{key: value for key, value in options.items() if key not in names})
            if results is not None and all(map(_fits, outs, results)):
                for out, result in zip(outs, results, strict=True):
                    if out.shape != result.shape:
                        out.resize_(result.shape).as_strided_(result.shape, result.stride())
                    out.copy_(result)
                return tuple(outs) if len(outs) > 1 else outs[0]
        return torchs.call_boxed(keys, *arguments, **options)

    return kernel


def _fits(out: Tensor, result: Tensor) -> bool:
    return (out.dtype, out.device) == (result.dtype, result.device) and (out.shape == result.shape or not out.numel())


class _Gradient(NamedTuple):
    """Our derivatives for one of torch's ops, whose own formulas multiply whole matrices without tensor cores."""

    ours: Kernel
    operation: Operation
    arguments: Callable[..., tuple[Any, ...] | None]  # the operation's, from the op's; None if torch must differentiate


def _of_factor(A: Tensor, upper: bool = False, check_errors: bool = False) -> tuple[Any, ...] | None:
    arguments = (A, upper, "full")
    if is_differentiated_directly(A):
        return arguments
    served = _accepts(cholesky.UNCHECKED, *arguments) and not cholesky_backward.reason_for_torch(A, A)
    return arguments if served else None


def _of_solve(B: Tensor, factor: Tensor, upper: bool = False) -> tuple[Any, ...] | None:
    arguments = (B, factor, upper)
    served = _accepts(cholesky_solve.CHOLESKY_SOLVE, *arguments) and not cholesky_solve.reason_for_torch(*arguments)
    return arguments if served else None


def _of_inverse(factor: Tensor, upper: bool = False) -> tuple[Any, ...] | None:
    arguments, operation = (factor, upper), cholesky_inverse.CHOLESKY_INVERSE
    return arguments if _accepts(operation, *arguments) and not cholesky_inverse.reason_for_torch(*arguments) else None


def _differentiating(op: Any, gradient: _Gradient, torchs: Any) -> Kernel:
    """Only in eager code. The compiler and `torch.func` get torch's formulas, whose solves still reach our kernels.

    A second way through the dispatcher would cost more than a small launch, so this also computes the results.
    """
    ours, operation, arguments_for = gradient

    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        def compute(*_: Any) -> Tensors:
            with below_view_tracking():
                results = ours(*arguments, **options) or below_autograd(op, keys)(*arguments, **options)
            return results if isinstance(results, tuple) else (results,)

        inputs, results = arguments[: operation.tensor_count], None
        if are_plain(inputs):
            if not need_gradients(inputs):
                with below_view_tracking():
                    results = ours(*arguments, **options)
            elif own := arguments_for(*arguments, **options):
                results = operation.recorded(compute, *own)
        if results is None:
            return torchs.call_boxed(keys, *arguments, **options)
        return results if len(results) > 1 else results[0]

    return kernel


_GRADIENTS = {
    _ATEN.linalg_cholesky_ex.default: _Gradient(_factor, cholesky.UNCHECKED, _of_factor),
    _ATEN.cholesky_solve.default: _Gradient(_solve, cholesky_solve.CHOLESKY_SOLVE, _of_solve),
    _ATEN.cholesky_inverse.default: _Gradient(_invert, cholesky_inverse.CHOLESKY_INVERSE, _of_inverse),
}


def _overrides() -> Iterator[tuple[Any, str, Callable[[Any], Kernel]]]:
    """Each op, its dispatch key, and what makes our kernel from torch's."""
    if BACKEND == "CUDA" and not torch.version.cuda:  # a build for the CPU or for AMD's cards
        return
    with_out: list[tuple[Any, Kernel, str, tuple[str, ...]]] = [
        (_ATEN.linalg_cholesky_ex, _factor, "L", ("L", "info")),
        (_ATEN.linalg_solve_triangular, _solve_triangular, "out", ("out",)),
        (_ATEN.cholesky_inverse, _invert, "out", ("out",)),
    ]
    for packet, ours, out_overload, outputs in with_out:
        yield packet.default, BACKEND, functools.partial(_computing, ours)
        yield getattr(packet, out_overload), BACKEND, functools.partial(_writing, ours, names=outputs)
    yield cholesky_solve_kernel, BACKEND, functools.partial(_computing, _solve)
    if hasattr(_ATEN, "cholesky"):  # `Tensor.cholesky`, up to torch 2.13
        yield _ATEN.cholesky.default, BACKEND, functools.partial(_computing, _factor_or_raise)
    for op, gradient in _GRADIENTS.items():
        yield op, f"Autograd{BACKEND}", functools.partial(_differentiating, op, gradient)


class _Installation:
    """The overrides, which are in place while any patch is."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._patches: set[Patch] = set()
        self._library: Any = None
        # Another thread may have looked one of our kernels up, and be waiting for the interpreter while it is undone.
        self._kept_alive: collections.deque[Any] = collections.deque(maxlen=1024)

    def add(self, patch: "Patch") -> None:
        with self._lock:
            if not self._patches:
                self._install()
            self._patches.add(patch)

    def remove(self, patch: "Patch") -> None:
        with self._lock:
            if self._patches == {patch}:
                unregister(self._library)
            self._patches.discard(patch)

    def _install(self) -> None:
        kernels = [(op, key, make(torch.library.get_kernel(op, key))) for op, key, make in _overrides()]
        self._library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for op, key, kernel in kernels:
                self._library.impl(op, kernel, key, with_keyset=True, allow_override=True)
                self._kept_alive.append(torch.library.get_kernel(op, key))


_INSTALLATION = _Installation()


class Patch:
    """What `patch` returns. It holds until `undo`, or the end of its `with` block, even if it is not kept."""

    def undo(self) -> None:
        """Torch has its own kernels again once every patch is undone. A second call does nothing."""
        _INSTALLATION.remove(self)

    def __enter__(self) -> Self:
        _INSTALLATION.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch() -> Patch:
    """Runs torch's Cholesky factorizations, solves and inverses, and their gradients, on our kernels, in all threads.

    These are `cholesky`, `cholesky_ex` and `solve_triangular` in `torch.linalg`, `torch.cholesky_solve` and
    `torch.cholesky_inverse`. They keep torch's strides and errors. Call it, or use it in a `with` statement.
    """
    return Patch().__enter__()
