"""The Numba/MathDx engine: one block a matrix while it fits shared memory, and a chain of tile kernels beyond."""

import math
from dataclasses import dataclass

from fastchol.engines.base import Options, Problem
from fastchol.engines.configuration import Configuration, configure
from fastchol.engines.mathdx.build import MathdxKernel
from fastchol.engines.mathdx.kernels import DxLayout
from fastchol.runtime.plan import INPUT, OUTPUT, Card, Launch, Plan

DX_LARGEST_N = 2048  # here torch is already as fast on a single matrix
# For each compiled size, the threads and matrices of a block. With 128 threads, size 128 takes 30 times as long.
_DX_BLOCKS = {8: (64, 16), 16: (128, 8), 32: (128, 4), 64: (128, 1), 96: (256, 1), 128: (256, 1), 160: (512, 1)}
_DX_BLOCK_WINS_UP_TO = {"float32": 160, "float64": 96}


@dataclass(frozen=True)
class DxBlockConfiguration(Configuration):
    """Whole matrices in shared memory. Their size decides everything."""

    family = "block"


@dataclass(frozen=True)
class DxTiledConfiguration(Configuration):
    """A chain of tile kernels. The card's shared memory decides the tile."""

    family = "tiled"


def _dx_block_bytes(layout: DxLayout) -> int:
    return layout.matrices * (layout.size * layout.stride * layout.entry_bytes + 4)


def _dx_update_bytes(layout: DxLayout) -> int:
    return layout.size * (2 * layout.operand_stride + layout.stride) * layout.entry_bytes + 4


def _dx_block_layout(problem: Problem, card: Card) -> DxLayout | None:
    """The smallest compiled size that holds the matrix. The last is the largest that fits the card."""
    layouts = [DxLayout(problem.dtype, size, *block) for size, block in _DX_BLOCKS.items()]
    largest = math.isqrt(card.shared_bytes // layouts[0].entry_bytes)
    layouts += [DxLayout(problem.dtype, size, 1024) for size in (largest, largest - 1)]
    return next(
        (each for each in layouts if each.size >= problem.n and _dx_block_bytes(each) <= card.shared_bytes), None
    )


def _dx_block_plan(problem: Problem, layout: DxLayout) -> Plan:
    kernel, blocks = MathdxKernel("block", layout), -(-problem.batch // layout.matrices)
    arguments = {"source": INPUT, "output": OUTPUT, "batch": problem.batch, "n": problem.n}
    launch = Launch(kernel, blocks, layout.threads, _dx_block_bytes(layout), arguments)
    return Plan("mathdx/block", (launch,), (problem.matrices,), (problem.matrices,))


def _dx_tiled_plan(problem: Problem, card: Card) -> Plan:
    """Right-looking, in place in the output: two launches for each column of tiles."""
    layout = DxLayout(problem.dtype, 64, 256)
    if _dx_update_bytes(layout) > card.shared_bytes:
        layout = DxLayout(problem.dtype, 32, 128)
    batch, n, tiles = problem.batch, problem.n, -(-problem.n // layout.size)
    update, solve = MathdxKernel("update", layout), MathdxKernel("solve", layout)
    solve_bytes = 2 * layout.size * layout.stride * layout.entry_bytes
    launches = []
    for step in range(tiles):
        below = tiles - step - 1
        others = below * (below + 3) // 2 if step else 0
        # The update at step 1 is the first to touch most tiles, so it reads the input: there is no copy pass.
        source = INPUT if step <= 1 else OUTPUT
        updating = {"source": source, "output": OUTPUT, "batch": batch, "n": n, "step": step, "others": others}
        launches.append(Launch(update, batch * (1 + others), layout.threads, _dx_update_bytes(layout), updating))
        if below:
            solving = {"source": OUTPUT if step else INPUT, "output": OUTPUT, "n": n, "step": step, "below": below}
            launches.append(Launch(solve, batch * below, layout.threads, solve_bytes, solving))
    return Plan("mathdx/tiled", tuple(launches), (problem.matrices,), (problem.matrices,))


class MathdxEngine:
    """float32 and float64 up to n = 2048, always in full precision, on the cards that MathDx knows."""

    def candidates(self, problem: Problem, card: Card) -> list[Options]:
        """The choices worth timing, the default first."""
        known = (7, 5) <= card.capability <= (12, 1)
        if not known or problem.dtype not in _DX_BLOCK_WINS_UP_TO or problem.n > DX_LARGEST_N:
            return []
        families: list[Configuration] = [DxTiledConfiguration()] if problem.n > 64 else []
        if _dx_block_layout(problem, card):
            families.insert(0 if problem.n <= _DX_BLOCK_WINS_UP_TO[problem.dtype] else 1, DxBlockConfiguration())
        return [family.options() for family in families]

    def plan(self, problem: Problem, card: Card, options: Options) -> Plan:
        """The plan for the family `block` or `tiled`."""
        layout = _dx_block_layout(problem, card)
        chosen = configure(options, DxTiledConfiguration(), *([DxBlockConfiguration()] if layout else []))
        if layout and isinstance(chosen, DxBlockConfiguration):
            return _dx_block_plan(problem, layout)
        return _dx_tiled_plan(problem, card)
