"""The interface between dispatch and the engines."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from fastchol.routes.table import FACTORIZATION
from fastchol.runtime.plan import Card, Layout, Plan

Options = Mapping[str, int | str]  # an engine's own choices, as a route table stores them


@dataclass(frozen=True)
class Problem:
    """All that a plan may know about a call. The factorization reads the lower triangles of contiguous matrices."""

    batch: int
    n: int
    dtype: str = "float32"
    precision: str = "full"  # "fast" allows guarded single fp16 products; it never requires them
    aligned: bool = True  # every input starts on 16 bytes
    portable: bool = False  # use no instruction that Hopper alone has
    operation: str = FACTORIZATION
    right_hand_sides: int = 0  # for each matrix, in a solve
    flags: tuple[Any, ...] = ()  # the operation's own named tuple of hashable values, or empty for its defaults

    @property
    def matrices(self) -> Layout:
        """The batch of n×n matrices, row-major."""
        return Layout(self.batch, (self.n, self.n), self.dtype)

    @property
    def entry_bytes(self) -> int:
        """Of float32 or float64."""
        return 8 if self.dtype == "float64" else 4

    @property
    def rows_aligned(self) -> bool:
        """Whether every row starts on 16 bytes."""
        return self.aligned and self.n * self.entry_bytes % 16 == 0


class Engine(Protocol):
    """A source of plans for one operation. It imports its compiler only when a kernel is built."""

    def candidates(self, problem: Problem, card: Card) -> list[Options]:
        """The choices worth timing, the default first; none if the engine cannot solve the problem on this card."""

    def plan(self, problem: Problem, card: Card, options: Options) -> Plan:
        """Launches that write every entry of the outputs. In a factor, a failed pivot's entry is not finite."""
