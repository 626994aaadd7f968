"""What an engine hands to the runtime: plain data that needs no GPU to build or inspect."""

from dataclasses import dataclass
from enum import Enum
from typing import Protocol


@dataclass(frozen=True)
class Card:
    """The facts about a GPU that a plan may depend on."""

    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for

    @property
    def architecture(self) -> str:
        """The compiler's name for it, with the card-specific instructions where it has any that we use."""
        major, minor = self.capability
        return f"sm_{major}{minor}" + ("a" if self.capability in ((9, 0), (10, 0)) else "")


class Kernel(Protocol):
    """Anything hashable that compiles to a cubin."""

    @property
    def entry(self) -> str:
        """The function's name in the cubin."""

    def build(self, architecture: str) -> bytes:
        """The cubin, from the on-disk cache if it is there. Needs no GPU; raises `BuildError`."""


class Buffer(Enum):
    """The memory that a launch can point to."""

    INPUT = 0
    OUTPUT = 1
    WORKSPACE = 2  # allocated for each call, with any contents
    CONTROL = 3  # zero before a call, and the plan leaves it so


@dataclass(frozen=True)
class Address:
    """A kernel argument that is known only at call time."""

    buffer: Buffer
    offset: int = 0


@dataclass(frozen=True)
class Launch:
    """One kernel launch. Every argument is 64 bits wide."""

    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int
    arguments: tuple[int | Address, ...]


@dataclass(frozen=True)
class Plan:
    """Launches that run one after the other."""

    name: str
    launches: tuple[Launch, ...]
    workspace_bytes: int = 0
    control_words: int = 0
