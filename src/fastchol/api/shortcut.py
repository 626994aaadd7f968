"""The commonest solve in few steps. The host sets the pace of small ones, and checks are most of its work."""

import functools
import math
from collections.abc import Sequence

from torch import Size, Tensor

from fastchol.api import engines, substitution
from fastchol.api.internals import are_plain
from fastchol.api.operation import need_gradients
from fastchol.engines.cuda.solve.flags import SolveFlags


def solved_directly(operation: str, T: Tensor, B: Tensor, upper: bool, unit: bool = False) -> Tensor | None:
    """The solution, if these are dense systems for our engines that nothing else would notice. Any arguments may come.

    None leaves the call to the general path, which also raises every error.
    """
    inputs = (T, B)
    if type(T) is not Tensor or type(B) is not Tensor or type(upper) is not bool or type(unit) is not bool:
        return None
    if need_gradients(inputs) or not are_plain(inputs) or T.dtype != B.dtype or T.device != B.device:
        return None
    call = _describe(operation, T.shape, T.stride(), B.shape, B.stride(), upper, unit)
    if call is None or substitution.reason_for_torch(operation, T, B):
        return None
    return engines.run(operation, inputs, *call)[0]


@functools.lru_cache(maxsize=512)
def _describe(
    operation: str, shape: Size, strides: Sequence[int], sides: Size, of_sides: Sequence[int], upper: bool, unit: bool
) -> tuple[Size, str, int, SolveFlags] | None:
    """The last arguments of `engines.run`, unless something is amiss, or must be broadcast or copied."""
    if len(shape) < 2 or shape[-1] != shape[-2] or sides[:-1] != shape[:-1]:
        return None
    turned, sides_column_major = _is_column_major(shape, strides), _is_column_major(sides, of_sides)
    if turned is None or sides_column_major is None:
        return None
    transposed = turned and operation == "solve_triangular"
    return shape[:-2], "full", sides[-1], SolveFlags(upper != turned, transposed, unit, sides_column_major, True)


def _is_column_major(shape: Size, strides: Sequence[int]) -> bool | None:
    """None unless the matrices are densely packed."""
    batch = [math.prod(shape[d + 1 :]) for d in range(len(shape) - 2)]
    for column_major, inner in ((False, (shape[-1], 1)), (True, (1, shape[-2]))):
        if all(size == 1 or own == dense for size, own, dense in zip(shape, strides, (*batch, *inner), strict=True)):
            return column_major
    return None
