"""Elimination by one warp with a row in every lane, and the kernel for n <= 32 that is little else.

A tile is taken apart into a tuple of columns. Triton then keeps each column in one register of every lane, and turns
`tl.gather` into one shuffle.
"""

from dataclasses import dataclass

from fastchol.engines.base import Problem
from fastchol.engines.configuration import Configuration
from fastchol.engines.triton.toolchain import TritonKernel, device_function, matrix_types, tl
from fastchol.engines.triton.update import column_halves
from fastchol.runtime.plan import INPUT, OUTPUT, Plan


@device_function
def to_columns(tile: tl.tensor) -> tl.tuple:
    """The columns of a tile."""
    if tile.shape[1] == 1:
        columns: tl.tuple = (tile.reshape(tile.shape[0]),)
    else:
        first, second = column_halves(tile)
        columns = to_columns(first) + to_columns(second)
    return columns


@device_function
def from_columns(columns: tl.tuple) -> tl.tensor:
    """Undoes `to_columns`."""
    if len(columns) == 1:
        tile = columns[0][:, None]
    else:
        pairs = tl.join(from_columns(columns[::2]), from_columns(columns[1::2]))
        tile = pairs.reshape(pairs.shape[0], len(columns))
    return tile


@device_function
def divided(entries: tl.tensor, root: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """Rounded as a division is, from an approximate inverse: an exactly singular matrix must leave a pivot of zero."""
    quotient = entries * inverse
    return tl.fma(tl.fma(-quotient, root, entries), inverse, quotient)


@device_function
def eliminate_columns(square: tl.tuple, below: tl.tuple, origins: tl.tensor, DENORMALS: tl.constexpr) -> tl.tuple:
    """Factors the columns `square`, a multiple of eight, and solves the columns `below` against them.

    `origins` holds, for each lane, the lane with the first row of its matrix. Entries above the diagonal may hold
    anything, and so may trailing rows: neither reaches an earlier row.

    A loop cannot index registers, so each pivot shifts the columns by one, and every eighth drops the spent ones.
    """
    factor, solved = square[:0], below[:0]
    for start in tl.static_range(0, len(square), 8):
        done, done_below = square[:8], below[:8]
        for j in range(start, start + 8):
            pivot = tl.gather(square[0], origins + j, 0)
            inverse = tl.rsqrt(pivot)
            if DENORMALS:  # which that instruction takes for zero
                inverse = tl.where(pivot < 2.0**-100, tl.rsqrt(pivot * 2.0**64) * 2.0**32, inverse)
            root = pivot * inverse
            root = tl.fma(tl.fma(-root, root, pivot), 0.5 * inverse, root)
            column, column_below = divided(square[0], root, inverse), divided(below[0], root, inverse)
            rest, rest_below = square[:0], below[:0]
            for k in tl.static_range(1, len(square)):
                multiplier = tl.gather(column, (origins + (j + k)) & 31, 0)
                rest += (square[k] - column * multiplier,)
                rest_below += (below[k] - column_below * multiplier,)
            square, below = rest + (column,), rest_below + (column_below,)  # noqa: RUF005 (Triton has no stars)
            done, done_below = done[1:] + (column,), done_below[1:] + (column_below,)  # noqa: RUF005
        factor, solved = factor + done, solved + done_below
        square, below = square[:-8], below[:-8]
    return factor, solved


@device_function
def factor_in_registers(
    source: tl.tensor, target: tl.tensor, batch: tl.tensor, n: tl.tensor, SIZE: tl.constexpr
) -> None:
    """For n <= SIZE: a block is one warp, and holds 32 // SIZE matrices."""
    lanes, columns = tl.arange(0, 32), tl.arange(0, SIZE)[None, :]
    members, rows = tl.program_id(0).to(tl.int64) * (32 // SIZE) + lanes // SIZE, lanes % SIZE
    places = ((members * n + rows) * n)[:, None] + columns
    inside = ((members < batch) & (rows < n))[:, None] & (columns < n)
    square = to_columns(tl.load(source + places, inside & (columns < (rows // 4 * 4 + 4)[:, None]), 0.0))
    factor = eliminate_columns(square, square, lanes - rows, True)[0]  # the unused solve costs nothing
    tl.store(target + places, tl.where(columns <= rows[:, None], from_columns(factor), 0.0), inside)


@dataclass(frozen=True)
class TritonRegistersConfiguration(Configuration):
    """The size of the matrices decides everything."""

    family = "registers"


def triton_registers_plan(problem: Problem) -> Plan:
    """For n <= 32, in one launch."""
    batch, n = problem.batch, problem.n
    size = 8 if n <= 8 else 16 if n <= 16 else 32
    floats, length = matrix_types(problem.aligned and n % 4 == 0)
    kernel = TritonKernel(factor_in_registers, (floats, floats, "i64", length), (("SIZE", size),), 1, 1, 4096)
    launch = kernel.launch(-(-batch * size // 32), source=INPUT, target=OUTPUT, batch=batch, n=n)
    return Plan("triton/registers", (launch,), (problem.matrices,), (problem.matrices,))
