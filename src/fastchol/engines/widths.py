"""Uneven panel widths for the large route: each update ends on a nearly full wave, and the last panel is wide.

One cost model serves every engine's update. Its constants are fitted to an H100's launches. On Blackwell an update is
taken to be 1.7 times as quick, which is a guess; the waves, which matter more, come from the card's multiprocessors.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from fastchol.engines.cuda.cholesky.dataflow import TILE, Dataflow


@dataclass(frozen=True)
class UpdateRates:
    """What the model needs to know of an engine's update."""

    tiles: Callable[[int, int], int]  # how many of its tiles cover so many rows and columns of one matrix
    wave: int  # how many of them run at once
    deep_us: float  # a wave's time for every 128 of depth
    finish_us: float  # and to read and write its tiles
    narrowest: int  # in tiles of 128; a narrower update would be bound by reading its operands


def _panel_microseconds(dataflow: Dataflow, rows: int, width: int) -> float:
    """To factor a panel of so many tiles."""
    problem, card = dataflow.problem, dataflow.card
    # A tile's solve; its product with each tile to its left (by mma.sync, then by wgmma); a tile of the pivot chain.
    solve, products, chain = (12.0, (1.3, 0.95), 10.0) if dataflow.fast else (15.0, (3.7, 2.8), 10.6)
    if dataflow.tall:
        products, chain = (1.1, 0.85), 7.0
    product = products[card.capability == (9, 0) and not problem.portable]
    pairs = width * (width - 1) * (3 * rows - 2 * width + 1) // 6
    work = (solve * (width * rows - width * (width - 1) // 2) + product * pairs) * problem.batch / card.multiprocessors
    return max(chain * width + 0.15 * work, work + 0.3 * chain * width)


def _step_microseconds(dataflow: Dataflow, rates: UpdateRates, first: int, end: int) -> float:
    """To update and factor these columns of tiles."""
    rows, width = dataflow.tiles - first, end - first
    panel = _panel_microseconds(dataflow, rows, width)
    if not first:
        return panel
    load = dataflow.problem.batch * rates.tiles(TILE * rows, TILE * width) / rates.wave
    # A wave that is partly empty runs at a higher clock.
    update = rates.deep_us * first * (0.83 * math.ceil(load) + 0.17 * load) + rates.finish_us * load
    return panel + 5 + update / (1 if dataflow.card.capability == (9, 0) else 1.7)


@functools.lru_cache(maxsize=64)
def fitted_widths(dataflow: Dataflow, widest: int, rates_for: Callable[[Dataflow], UpdateRates]) -> tuple[int, ...]:
    """The widths, of at most `widest`, with the least estimated time. They add up to n rounded up to whole tiles."""
    rates, tiles, most = rates_for(dataflow), dataflow.tiles, widest // TILE
    rest: dict[int, tuple[float, tuple[int, ...]]] = {tiles: (0.0, ())}
    for first in reversed(range(tiles)):
        # An update's tiles are two of these wide; the first panel has no update.
        widths = range(min(rates.narrowest, most), most + 1, 2 if first else 1)
        ends = {min(first + width, tiles) for width in widths}
        time, end = min((_step_microseconds(dataflow, rates, first, end) + rest[end][0], end) for end in ends)
        rest[first] = (time, (TILE * (end - first), *rest[end][1]))
    return rest[0][1]
