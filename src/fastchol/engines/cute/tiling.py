"""How an update is cut into tiles, and a tile into stages. The host and the kernels share this arithmetic."""

from collections.abc import Callable
from typing import Any


class CuteTiling:
    """A cluster of two blocks computes a tile of 256 rows. Each takes 128 of them, and both need the same columns.

    Operands travel in boxes of 128 rows by 64 halves. A stage holds a block's own rows, one box for each part, and then
    the two shared boxes: the two halves of the tile's columns or, in full precision, their two parts.
    """

    BOX_ROWS = 128
    BOX_DEPTH = 64  # 128 bytes, the widest swizzle
    BOX_BYTES = 2 * BOX_ROWS * BOX_DEPTH
    ROWS = 2 * BOX_ROWS
    RING_BYTES = 12 * BOX_BYTES
    SHARED_BYTES = RING_BYTES + 1024  # then a draft of the tensor map, and the barriers
    MAP_BYTES = 128
    WORKERS = 8  # warps; a third warpgroup holds the loader
    THREADS = 384

    def __init__(self, parts: int) -> None:
        self.parts = parts
        self.columns = 256 // parts  # full precision keeps a partial sum beside each total
        self.stage_bytes = (parts + 2) * self.BOX_BYTES
        self.stages = self.RING_BYTES // self.stage_bytes

    def count(self, rows: int, columns: int) -> int:
        """The tiles that reach the lower trapezoid of so many rows and columns."""
        down, across = -(-rows // self.ROWS), -(-columns // self.columns)
        sloped = across // self.parts
        return self.parts * sloped * (sloped + 1) // 2 + (down - sloped) * across

    def locate(self, index: Any, across: Any, least: Callable[[Any, Any], Any], root: Callable[[Any], Any]) -> Any:
        """The row and column of a tile, counted row by row, so that tiles which run together share operands in L2.

        Row r has `parts * (r + 1)` tiles, up to `across`. `least` and `root` are the minimum and the integer square
        root, on the host or in the kernel. The 5 keeps the radicand clear of odd squares, where rounding could tell.
        """
        sloped = least((root(8 * (index // self.parts) + 5) - 1) // 2, across // self.parts)
        rest = index - self.parts * sloped * (sloped + 1) // 2
        return sloped + rest // across, rest % across
