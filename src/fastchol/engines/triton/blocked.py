"""A whole factorization in Triton, left-looking at two levels and always in full precision.

`trapezoid_update` brings a panel up to date, and one launch factors each 32 of its columns. There a block is one warp.
It solves 32 rows, and factors the diagonal block for itself, so that no block waits for another. Since they all read
that block, its factor stays in the workspace until the next step.
"""

from dataclasses import dataclass
from typing import Annotated

from fastchol.engines.base import Problem
from fastchol.engines.configuration import Configuration
from fastchol.engines.panels import Update
from fastchol.engines.triton.registers import eliminate_columns, from_columns, to_columns
from fastchol.engines.triton.toolchain import TritonKernel, device_function, matrix_types, tl
from fastchol.engines.triton.update import diagonal_scales, load_lower, update_launch, update_scratch_bytes
from fastchol.runtime.plan import INPUT, OUTPUT, Address, Buffer, Card, Plan


@device_function
def split_product(high: tl.tensor, low: tl.tensor, other_high: tl.tensor, other_low: tl.tensor) -> tl.tensor:
    """Tensor cores truncate as they add: the small terms go first, and the caller adds up these products in fp32."""
    return tl.dot(high, other_high.T, tl.dot(high, other_low.T, tl.dot(low, other_high.T)))


@device_function
def factor_step(
    source: tl.tensor,
    updated: tl.tensor,
    target: tl.tensor,
    operands: tl.tensor,
    corners: tl.tensor,
    omitted: tl.tensor,
    n: tl.tensor,
    padded: tl.tensor,
    first: tl.tensor,
    left: tl.tensor,
    strips: tl.tensor,
) -> None:
    """Factors 32 columns from `left`, in the panel that starts at `first`, with `strips` blocks for each matrix.

    `updated` is the input in the first panel, and after that the output, where the update has left the panel scaled.
    `corners` has two 32×32 slots for each matrix, which the steps use in turn. `omitted` has, for each row, the sum of
    the squares of its low parts, which the products leave out. The numerics are those of halves.cuh.
    """
    member, strip = (tl.program_id(0) // strips.to(tl.int32)).to(tl.int64), tl.program_id(0) % strips.to(tl.int32)
    source, updated, target = source + member * n * n, updated + member * n * n, target + member * n * n
    lanes, plane, last = tl.arange(0, 32), padded * padded, left + 32 >= n
    columns = left + lanes
    rows = columns + 32 * (strip + 1)
    present = (rows < n)[:, None]
    square = load_lower(updated, n, columns, columns, "")
    below = tl.load(updated + rows[:, None] * n + columns, present, 0.0)
    row_scales, column_scales = diagonal_scales(source, n, rows), diagonal_scales(source, n, columns)
    across = tl.where(first == 0, column_scales, 1.0)
    square = square * across[:, None] * across[None, :]
    below = below * tl.where(first == 0, row_scales, 1.0)[:, None] * across[None, :]

    # The last step has no rows below, and repeats its own so as to stay inside the operands.
    lefts = operands + member * 2 * plane + tl.where(last, columns, rows)[:, None] * padded
    rights = operands + member * 2 * plane + columns[:, None] * padded
    for start in range(first, left, 16):
        k = start + tl.arange(0, 16)
        high, low = tl.load(rights + k), tl.load(rights + k + plane)
        square -= split_product(high, low, high, low)
        below -= split_product(tl.load(lefts + k), tl.load(lefts + k + plane), high, low)
    omitted += member * padded
    square -= tl.where(lanes == lanes[:, None], tl.load(omitted + columns, left > 0, 0.0)[:, None], 0.0)

    factor, solved = eliminate_columns(to_columns(square), to_columns(below), tl.full([32], 0, tl.int32), False)
    below = from_columns(solved)
    rounded = below.to(tl.float16)
    rest = tl.fma(below, 0.15 * 2.0**-23, below - rounded.to(tl.float32))
    tl.store(lefts + columns, rounded, present)
    tl.store(lefts + columns + plane, rest.to(tl.float16), present)
    squares = tl.load(omitted + rows, (rows < n) & (left > 0), 0.0)
    for index in tl.static_range(32):
        low_part = solved[index] - solved[index].to(tl.float16).to(tl.float32)
        squares += low_part * low_part
    tl.store(omitted + rows, squares, rows < n)
    tl.store(target + rows[:, None] * n + columns, below * (1 / row_scales)[:, None], present)
    tl.store(target + columns[:, None] * n + rows, 0.0, (rows < n)[None, :])
    if strip == 0:
        square = tl.where(lanes <= lanes[:, None], from_columns(factor) * (1 / column_scales)[:, None], 0.0)
        slots, turn = corners + member * 2048 + lanes[:, None] * 32 + lanes, left // 32 % 2 * 1024
        corner = target + columns[:, None] * n + columns
        if left > 0:
            tl.store(corner - 32 * (n + 1), tl.load(slots + (1024 - turn)))
        if last:
            tl.store(corner, square, (columns < n)[:, None] & (columns < n))
        else:
            tl.store(slots + turn, square)


@dataclass(frozen=True)
class TritonBlockedConfiguration(Configuration):
    """How many columns a panel has."""

    family = "blocked"
    width: Annotated[int, range(64, (1 << 18) + 1, 64)] = 256


def triton_blocked_plan(problem: Problem, card: Card, width: int) -> Plan:
    """For any n, in panels of `width` columns, a multiple of 64."""
    batch, n = problem.batch, problem.n
    aligned, padded = problem.aligned and n % 4 == 0, -(-n // 32) * 32
    floats, length = matrix_types(aligned)
    types = (floats, floats, floats, "*fp16:16", "*fp32:16", "*fp32:16", length, "i64:32", "i64:32", "i64:32", "i64")
    step = TritonKernel(factor_step, types, (), 1, 3, 16384)
    corners = Address(Buffer.WORKSPACE)
    omitted = Address(Buffer.WORKSPACE, batch * 2 * 32 * 32 * 4)
    operands = Address(Buffer.WORKSPACE, omitted.offset + batch * padded * 4)
    scratch = {"operands": operands, "corners": corners, "omitted": omitted}
    launches = []
    for first in range(0, n, width):
        end = min(first + width, n)
        if first:
            launches.append(update_launch(Update(batch, n, first, end, padded, 2, operands, aligned), card))
        tensors = {"source": INPUT, "updated": OUTPUT if first else INPUT, "target": OUTPUT}
        for left in range(first, end, 32):
            strips = max(1, (padded - left) // 32 - 1)
            sizes = {"n": n, "padded": padded, "first": first, "left": left, "strips": strips}
            launches.append(step.launch(batch * strips, **tensors, **scratch, **sizes))
    workspace_bytes = operands.offset + 4 * batch * padded * padded + update_scratch_bytes(card)
    return Plan("triton/blocked", tuple(launches), (problem.matrices,), (problem.matrices,), workspace_bytes)
