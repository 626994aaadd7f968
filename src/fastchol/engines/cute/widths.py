"""Panel widths that fit the card. Tiles run in waves, and an update pays in full for a half-empty last one."""

import functools

from fastchol.engines.cuda.cholesky.dataflow import TILE, Dataflow
from fastchol.engines.cute.tiling import CuteTiling
from fastchol.engines.panels import cheapest_widths


def _panel_microseconds(dataflow: Dataflow, first: int, end: int) -> float:
    """Roughly what an H100 takes to update and factor these columns of tiles. Only the ratios matter."""
    batch, blocks, rows, width = (
        dataflow.problem.batch,
        dataflow.card.multiprocessors,
        dataflow.tiles - first,
        end - first,
    )
    # For a wave at 128 of depth; for a tile of the panel, and each tile to its left; for a tile of the pivot chain.
    deep, solve, product, chain = (1.4, 9.1, 1.65, 9.7) if dataflow.fast else (2.1, 11.0, 2.9, 12.5)
    if dataflow.tall:
        solve, product, chain = 12.0, 0.85, 7.0
    waves = -(-batch * CuteTiling(1 if dataflow.fast else 2).count(TILE * rows, TILE * width) // (blocks // 2))
    tiles = width * rows - width * (width - 1) // 2
    products = width * (width - 1) * (3 * rows - 2 * width + 1) // 6
    update = waves * (deep * first + 7) + 4 if first else 0
    return update + max(chain * width, batch * (solve * tiles + product * products) / blocks + 15)


@functools.lru_cache(maxsize=64)
def fitted_widths(dataflow: Dataflow, widest: int) -> tuple[int, ...]:
    """The widths, of at most `widest`, with the least estimated time. They add up to n rounded up to whole tiles."""
    least = 4  # a narrower update would be bound by reading its operands
    return cheapest_widths(dataflow.tiles, least, widest // TILE, functools.partial(_panel_microseconds, dataflow))
