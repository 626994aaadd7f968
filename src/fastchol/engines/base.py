"""The interface between dispatch and the engines."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from fastchol.runtime.plan import Card, Plan

Options = Mapping[str, int | str]  # an engine's own choices, as a route table stores them


@dataclass(frozen=True)
class Problem:
    """All that a plan may know about its input: contiguous matrices, of which only the lower triangles are read."""

    batch: int
    n: int
    dtype: str = "float32"
    precision: str = "full"  # "fast" allows guarded single fp16 products; it never requires them
    aligned: bool = True  # the first matrix starts on 16 bytes
    portable: bool = False  # use no instruction that Hopper alone has

    @property
    def rows_aligned(self) -> bool:
        """Whether every row of float32 starts on 16 bytes."""
        return self.aligned and self.n % 4 == 0


class Engine(Protocol):
    """A source of plans. It imports its compiler only when a kernel is built."""

    def candidates(self, problem: Problem, card: Card) -> list[Options]:
        """The choices worth timing, the default first; none if the engine cannot solve the problem on this card."""

    def plan(self, problem: Problem, card: Card, options: Options) -> Plan:
        """Launches that write every entry of the output. A failed pivot makes that diagonal entry not finite."""
