"""How an operation reaches our engines: on plain CUDA tensors with at least one entry, on torch's current stream.

The matrices are the first input. Their batch dimensions may have any rank, and are never reshaped, which would make a
32×32 call slower than torch's.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastchol.api.internals import current_stream_handle
from fastchol.core import describe_problem, executor_for, plan_for
from fastchol.dispatch import find_route, is_installed, is_left_to_torch
from fastchol.runtime.device import open_device, opened_devices

BY_RULE = "a route rule names torch"

Prepared = Callable[..., Sequence[Tensor]]

_Decision = TypeVar("_Decision")
_DECISIONS: list[Any] = []


def until_release(decide: Callable[..., _Decision]) -> Callable[..., _Decision]:
    """Caches a function whose answers depend on the routes."""
    _DECISIONS.append(cached := functools.lru_cache(maxsize=2048)(decide))
    return cached


def reason_against(A: Tensor) -> str | None:
    """Why no operation on this tensor can run on our engines, or None if it is on a GPU."""
    return None if A.is_cuda else f"the tensor is on {A.device.type}"


def run(
    operation: str,
    inputs: Sequence[Tensor],
    batch_shape: tuple[int, ...],
    precision: str = "full",
    right_hand_sides: int = 0,
    flags: tuple[Any, ...] = (),
    into: Sequence[Tensor] = (),
) -> Sequence[Tensor]:
    """The plan's outputs, with that batch shape: new tensors, or those of `into`. Each input must have the layout that
    the plan states, which is dense. `packed` makes it so.
    """
    sources, low_bits = [], 0
    for tensor in inputs:
        sources.append(source := tensor.data_ptr())
        low_bits |= source
    A, batch, aligned = inputs[0], math.prod(batch_shape), low_bits % 16 == 0
    index = A.get_device()
    executor = executor_for(index, batch, A.size(-1), A.dtype, precision, aligned, operation, right_hand_sides, flags)
    handle = current_stream_handle(index)
    captured = handle != 0 and _is_capturing(index)  # the default stream cannot be captured
    if not into:
        return executor.produce(sources, batch_shape, handle, captured)
    workspace = inputs[0].new_empty(executor.plan.workspace_bytes, dtype=torch.uint8)
    executor.run(*inputs, *into, workspace, handle=handle, captured=captured)
    return into


def prepared(operation: str, index: int, dtype: torch.dtype, shape: torch.Size, *options: Any) -> Prepared:
    """`run` for one or two inputs, where the first is of this kind, with all its `options` but `into`."""
    batch_shape, produce = tuple(shape[:-2]), None
    precision, right_hand_sides, flags = options

    def call(*inputs: Tensor) -> Sequence[Tensor]:
        nonlocal produce
        sources = (inputs[0].data_ptr(), inputs[1].data_ptr()) if len(inputs) > 1 else (inputs[0].data_ptr(),)
        if current_stream_handle(index) or (sources[0] | sources[-1]) % 16:
            return run(operation, inputs, batch_shape, *options)
        if produce is None:
            facts = (math.prod(batch_shape), shape[-1], dtype, precision, True, operation, right_hand_sides, flags)
            produce = executor_for(index, *facts).produce
        return produce(sources, batch_shape)

    return call


def _is_capturing(index: int) -> bool:
    with torch.cuda.device(index):
        return torch.cuda.is_current_stream_capturing()


def packed(matrices: Tensor, batch_shape: Sequence[int], column_major: bool = False) -> Tensor:
    """The same matrices, broadcast to that batch shape and densely packed. They are copied only if need be."""
    if matrices.shape[:-2] != batch_shape:
        matrices = matrices.expand(*batch_shape, -1, -1)
    return matrices.mT.contiguous().mT if column_major else matrices.contiguous()


def plan_name(operation: str, A: Tensor, precision: str, right_hand_sides: int = 0, flags: tuple[Any, ...] = ()) -> str:
    """What `run` would launch for these matrices, once they are packed. Compiles nothing."""
    batch, aligned = math.prod(A.shape[:-2]), not A.is_contiguous() or A.data_ptr() % 16 == 0
    facts = (batch, A.size(-1), A.dtype, precision, aligned, operation, right_hand_sides, flags)
    return plan_for(A.get_device(), *facts).name


def reason_unserved(operation: str, A: Tensor, precision: str = "full", right_hand_sides: int = 0) -> str | None:
    """Why these matrices, which are on a GPU, get no plan: `BY_RULE` or another reason. None if they get one."""
    return reason_unserved_for(A.get_device(), A.shape, A.dtype, precision, operation, right_hand_sides)


@until_release
def reason_unserved_for(
    index: int, shape: torch.Size, dtype: torch.dtype, precision: str, operation: str, right_hand_sides: int
) -> str | None:
    """The same for such matrices on `cuda:index`."""
    problem = describe_problem(math.prod(shape[:-2]), shape[-1], dtype, precision, True, operation, right_hand_sides)
    card = open_device(index).card
    if is_left_to_torch(problem, card):
        return BY_RULE
    if not (route := find_route(problem, card)) or not is_installed(route.engine):
        return f"no installed engine serves {operation} in {dtype} at n = {problem.n} on this card"
    if (route.engine, problem.dtype, problem.batch) == ("mathdx", "float64", 1) and problem.n >= 1024:
        return "torch is quicker than MathDx on a single large matrix"
    return None


def release() -> None:
    """Drops the plans, CUDA graphs and device memory that fastchol keeps between calls.

    Results, work still in flight and graphs that the caller has captured stay valid. Later calls rebuild the rest.
    """
    executor_for.cache_clear()
    for decisions in _DECISIONS:
        decisions.cache_clear()
    for device in opened_devices():
        device.release()
