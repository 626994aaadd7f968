"""The commonest calls in few steps: dense operands that need one plan, and no copy or broadcast.

The host sets the pace of small calls, and inside a larger program every step finds the CPU's caches cold. So all that
follows from shapes, strides and options is decided once. These functions take plain tensors of any shape. None leaves
the call to the general path, which also raises every error.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Size, Tensor

from fastchol.api import engines
from fastchol.api.compositions import WITH_INFO
from fastchol.api.internals import are_plain
from fastchol.api.operation import need_gradients
from fastchol.engines.cuda.cholesky.flags import FactorFlags
from fastchol.engines.cuda.solve.flags import SolveFlags
from fastchol.routes.table import FACTORIZATION

Kind = tuple[int, torch.dtype, Size, Sequence[int]]  # of a tensor: its GPU, type, shape and strides


def are_unobserved(T: Any, B: Any, upper: Any, unit: Any = False) -> bool:
    """For a public function's arguments: whether they have the right types, and nothing would notice the op."""
    if type(T) is not Tensor or type(B) is not Tensor or type(upper) is not bool or type(unit) is not bool:
        return False
    return not need_gradients((T, B)) and are_plain((T, B))


def factored_directly(A: Tensor, upper: bool, precision: str, column_major: bool) -> Sequence[Tensor] | None:
    """The factors and `info`. U is column-major, and L is row-major unless `column_major`."""
    if engines.reason_against(A) or not (call := _factorization(_kind(A), upper, precision, column_major)):
        return None
    results = call(A)
    return (results[0].mT, results[1]) if upper else results


def solved_directly(operation: str, T: Tensor, B: Tensor, upper: bool = False, unit: bool = False) -> Tensor | None:
    """The result of `solve_triangular` or `cholesky_solve` by columns, or that of `cholesky_backward` by rows."""
    if engines.reason_against(T) or not (call := _solve(operation, _kind(T), _kind(B), upper, unit)):
        return None
    return call(T, B)[0]


def inverted_directly(factor: Tensor, upper: bool) -> Tensor | None:
    """The column-major result of `cholesky_inverse`."""
    if engines.reason_against(factor) or not (call := _inverse(_kind(factor), upper)):
        return None
    return call(factor)[0]


def is_differentiated_directly(A: Tensor) -> bool:
    """Whether these are dense square matrices whose factorization has its backward pass on our engines."""
    return not engines.reason_against(A) and _has_backward(_kind(A))


def _kind(tensor: Tensor) -> Kind:
    return tensor.get_device(), tensor.dtype, tensor.shape, tensor.stride()


@engines.until_release
def _factorization(kind: Kind, upper: bool, precision: str, column_major: bool) -> engines.Prepared | None:
    if (turned := _served_layout(FACTORIZATION, kind, precision)) is None:
        return None
    if _served_layout(WITH_INFO, kind, precision) is None:
        return None
    flags = FactorFlags(True, turned != upper, column_major and not upper)
    return engines.prepared(WITH_INFO, *kind[:3], precision, 0, flags)


@engines.until_release
def _solve(operation: str, kind: Kind, sides: Kind, upper: bool, unit: bool) -> engines.Prepared | None:
    shape, of_sides, backward = kind[2], sides[2], operation == "cholesky_backward"
    if kind[:2] != sides[:2] or len(shape) < 2 or of_sides[:-1] != shape[:-1] or (backward and of_sides != shape):
        return None
    count = 0 if backward else of_sides[-1]
    by_columns = _is_column_major(sides)
    if by_columns is None or (turned := _served_layout(operation, kind, "full", count)) is None:
        return None
    transposed = turned and operation == "solve_triangular"
    flags = SolveFlags(upper != turned, transposed, unit, by_columns, not backward)
    return engines.prepared(operation, *kind[:3], "full", count, flags)


@engines.until_release
def _inverse(kind: Kind, upper: bool) -> engines.Prepared | None:
    if (turned := _served_layout("cholesky_inverse", kind)) is None:
        return None
    flags = SolveFlags(upper != turned, result_column_major=True)
    return engines.prepared("cholesky_inverse", *kind[:3], "full", 0, flags)


@engines.until_release
def _has_backward(kind: Kind) -> bool:
    return _served_layout("cholesky_backward", kind) is not None


def _served_layout(operation: str, kind: Kind, precision: str = "full", right_hand_sides: int = 0) -> bool | None:
    """As `_is_column_major`, but also None unless they are square matrices that our engines serve."""
    index, dtype, shape, _ = kind
    if dtype not in (torch.float32, torch.float64) or len(shape) < 2 or shape[-1] != shape[-2] or 0 in shape:
        return None
    unserved = engines.reason_unserved_for(index, shape, dtype, precision, operation, right_hand_sides)
    return None if unserved else _is_column_major(kind)


def _is_column_major(kind: Kind) -> bool | None:
    """None unless the matrices are densely packed, and have entries."""
    shape, strides = kind[2:]
    batch = [math.prod(shape[d + 1 :]) for d in range(len(shape) - 2)]
    for column_major, inner in ((False, (shape[-1], 1)), (True, (1, shape[-2]))):
        if all(size == 1 or own == dense for size, own, dense in zip(shape, strides, (*batch, *inner), strict=True)):
            return None if 0 in shape else column_major
    return None
