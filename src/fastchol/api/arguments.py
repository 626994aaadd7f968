"""Checks of the public functions' arguments, with torch's errors, and the argument `out`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from fastchol.api.internals import only_sets_default_device, without_torch_function

_ORDINARY = (Tensor, torch.nn.Parameter)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def public(torchs: Callable[..., Any] | None = None) -> Callable[[_Function], _Function]:
    """Lets a function take what its namesake `torchs` takes, and spares it the cost of a default device.

    The first argument may be called `input`. An object that is no tensor, but has `__torch_function__`, gets the call
    that it would get from torch's function.
    """

    def decorate(function: _Function) -> _Function:
        first = function.__code__.co_varnames[0]

        @functools.wraps(function)
        def called(*arguments: Any, **keywords: Any) -> Any:
            if not arguments and (first in keywords or "input" in keywords):
                arguments = (keywords.pop(first if first in keywords else "input"),)
            given = (*arguments, *keywords.values()) if keywords else arguments
            if torch.compiler.is_compiling() or not has_torch_function(given):
                return function(*arguments, **keywords)
            special = [each for each in given if type(each) not in _ORDINARY and hasattr(each, "__torch_function__")]
            if torchs and not all(isinstance(each, Tensor) for each in special):
                return torchs(*arguments, **{key: value for key, value in keywords.items() if key != "precision"})
            if special or not only_sets_default_device():
                return function(*arguments, **keywords)
            with without_torch_function():  # that mode runs Python at every look at a tensor, and we name our devices
                return function(*arguments, **keywords)

        return cast(_Function, called)

    return decorate


def check_type(name: str, value: object, kind: type) -> None:
    """Raises `TypeError` for any other kind of argument."""
    if not isinstance(value, kind):
        raise TypeError(f"expected {name} to be a {kind.__name__.lower()}, got {type(value).__name__}")


def check_square_matrices(A: Tensor, caller: str) -> None:
    """Raises as torch's function `caller` does unless `A` holds square matrices of a floating-point or complex type."""
    shape = A.shape
    if len(shape) < 2:
        raise RuntimeError(f"{caller}: The input tensor A must have at least 2 dimensions.")
    rows, columns = shape[-2], shape[-1]
    if rows != columns:
        raise RuntimeError(f"{caller}: A must be batches of square matrices, but they are {rows} by {columns} matrices")
    if not (A.is_floating_point() or A.is_complex()):
        raise RuntimeError(f"{caller}: Expected a floating point or complex tensor as input. Got {A.dtype}")
    if A.layout != torch.strided:
        raise NotImplementedError(f"{caller}: Expected a dense tensor as input. Got {A.layout}")


def check_out(out: Tensor, dtype: torch.dtype, *inputs: Tensor) -> None:
    """Raises as torch does unless `out` can take a result of that type from these inputs."""
    check_type("out", out, Tensor)
    if out.dtype != dtype:
        raise RuntimeError(f"Expected out tensor to have dtype {dtype}, but got {out.dtype} instead")
    if out.device != inputs[0].device:
        raise RuntimeError(f"Expected out tensor to have device {inputs[0].device}, but got {out.device} instead")
    if torch.is_grad_enabled() and any(each.requires_grad for each in (out, *inputs)):
        raise RuntimeError(
            "functions with out=... arguments don't support automatic differentiation, "
            "but one of the arguments requires grad."
        )


def write_out(out: Tensor, result: Tensor) -> Tensor:
    """Copies the result into `out`, which is resized as torch would."""
    if out.shape != result.shape:
        if out.numel():
            message = f"An output with one or more elements was resized from {list(out.shape)} to {list(result.shape)}"
            warnings.warn(message, stacklevel=3)
        out.resize_(result.shape)
    return out.copy_(result)
