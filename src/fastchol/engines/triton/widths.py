"""Uneven panel widths for the large route: each update ends on a nearly full wave, and the last panel is wide.

The constants are fitted to an H100's launches. On Blackwell the update is taken to be 1.7 times as quick, which is a
guess; the waves, which matter more, come from the card's own multiprocessor count.
"""

import functools
import math

from fastchol.engines.cuda.cholesky.dataflow import TILE, Dataflow
from fastchol.engines.panels import cheapest_widths
from fastchol.engines.triton.update import wide_tiling


def _estimated_microseconds(dataflow: Dataflow, first: int, end: int) -> float:
    """To update and factor these columns of tiles."""
    problem, card, rows, width = dataflow.problem, dataflow.card, dataflow.tiles - first, end - first
    hopper = card.capability == (9, 0)
    # A wave of the update at a depth of one tile; a tile's solve, and its product with each tile to its left (by
    # mma.sync, then by wgmma); a tile of the pivot chain.
    deep, solve, products, chain = (1.39, 12.0, (1.3, 0.95), 10.0) if dataflow.fast else (2.3, 15.0, (3.7, 2.8), 10.6)
    if dataflow.tall:
        products, chain = (1.1, 0.85), 7.0
    pairs = width * (width - 1) * (3 * rows - 2 * width + 1) // 6
    work = solve * (width * rows - width * (width - 1) // 2) + products[hopper and not problem.portable] * pairs
    work *= problem.batch / card.multiprocessors
    panel = max(chain * width + 0.15 * work, work + 0.3 * chain * width)
    if not first:
        return panel
    tiling = wide_tiling(card, 1 if dataflow.fast else 2)
    load = problem.batch * tiling.count(TILE * rows, TILE * width) / card.multiprocessors
    # A wave that is partly empty runs at a higher clock.
    update = deep * first * (0.83 * math.ceil(load) + 0.17 * load) + tiling.columns / 21 * load
    return panel + 5 + update / (1 if hopper else 1.7)


@functools.lru_cache(maxsize=64)
def triton_widths(dataflow: Dataflow, widest: int) -> tuple[int, ...]:
    """The widths, of at most `widest`, with the least estimated time. They add up to n rounded up to whole tiles."""
    least = 6  # a narrower update would be bound by reading its operands
    return cheapest_widths(dataflow.tiles, least, widest // TILE, functools.partial(_estimated_microseconds, dataflow))
