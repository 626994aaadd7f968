"""How an operation reaches our engines: on plain CUDA tensors with at least one entry, on torch's current stream.

The matrices are the first input. Their batch dimensions may have any rank, and are never reshaped, which would make a
32×32 call slower than torch's.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastchol.api.internals import current_stream_handle
from fastchol.core import describe_problem, executor_for, plan_for
from fastchol.dispatch import find_route, is_installed
from fastchol.runtime.device import open_device, opened_devices


def reason_against(A: Tensor) -> str | None:
    """Why no operation on this tensor can run on our engines, or None if it is on a GPU."""
    return None if A.is_cuda else f"the tensor is on {A.device.type}"


def _facts(
    operation: str,
    inputs: Sequence[Tensor],
    batch_shape: Sequence[int],
    precision: str,
    aligned: bool,
    right_hand_sides: int = 0,
    flags: tuple[Any, ...] = (),
) -> tuple[Any, ...]:
    """The arguments of `executor_for`."""
    A, batch = inputs[0], math.prod(batch_shape)
    return A.get_device(), batch, A.shape[-1], A.dtype, precision, aligned, operation, right_hand_sides, flags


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
    facts = _facts(operation, inputs, batch_shape, precision, low_bits % 16 == 0, right_hand_sides, flags)
    executor, handle = executor_for(*facts), current_stream_handle(facts[0])
    captured = handle != 0 and _is_capturing(facts[0])  # the default stream cannot be captured
    if not into:
        return executor.produce(sources, batch_shape, handle, captured)
    workspace = inputs[0].new_empty(executor.plan.workspace_bytes, dtype=torch.uint8)
    executor.run(*inputs, *into, workspace, handle=handle, captured=captured)
    return into


def _is_capturing(index: int) -> bool:
    with torch.cuda.device(index):
        return torch.cuda.is_current_stream_capturing()


def packed(matrices: Tensor, batch_shape: Sequence[int], column_major: bool = False) -> Tensor:
    """The same matrices, broadcast to that batch shape and densely packed. They are copied only if need be."""
    if matrices.shape[:-2] != batch_shape:
        matrices = matrices.expand(*batch_shape, -1, -1)
    return matrices.mT.contiguous().mT if column_major else matrices.contiguous()


def plan_name(operation: str, A: Tensor, precision: str, **problem: Any) -> str:
    """What `run` would launch for these matrices, once they are packed. Compiles nothing."""
    aligned = not A.is_contiguous() or A.data_ptr() % 16 == 0
    return plan_for(*_facts(operation, (A,), A.shape[:-2], precision, aligned, **problem)).name


def is_served(operation: str, A: Tensor, precision: str, **problem: Any) -> bool:
    """Whether an installed engine has a plan for these matrices."""
    return _is_served(*_facts(operation, (A,), A.shape[:-2], precision, True, **problem))


@functools.lru_cache(maxsize=512)
def _is_served(index: int, *facts: Any) -> bool:
    route = find_route(describe_problem(*facts), open_device(index).card)
    return route is not None and is_installed(route.engine)


def release() -> None:
    """Drops the plans, CUDA graphs and device memory that fastchol keeps between calls.

    Results, work still in flight and graphs that the caller has captured stay valid. Later calls rebuild the rest.
    """
    executor_for.cache_clear()
    _is_served.cache_clear()
    for device in opened_devices():
        device.release()
