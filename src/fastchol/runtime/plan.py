"""What an engine hands to the runtime: plain data that needs no GPU to build or inspect."""

import math
from collections.abc import Mapping, Sequence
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
        return f"sm_{major}{minor}" + ("a" if self.capability in ((9, 0), (10, 0), (10, 3)) else "")

    @property
    def is_like_b200(self) -> bool:
        """Whether it is a B200 or a B300, which has the same multiprocessors as far as our kernels can tell."""
        return self.capability in ((10, 0), (10, 3))


class Kernel(Protocol):
    """Anything hashable that compiles to a cubin."""

    @property
    def entry(self) -> str:
        """The function's name in the cubin."""

    def build(self, architecture: str) -> bytes:
        """The cubin, from the on-disk cache if it is there. Needs no GPU; raises `BuildError`."""


@dataclass(frozen=True)
class Layout:
    """A densely packed batch of matrices, vectors or numbers: one input or output of a plan."""

    batch: int
    shape: tuple[int, ...]  # of one member of the batch
    dtype: str
    column_major: bool = False  # of each matrix

    def sizes_and_strides(self, batch_shape: Sequence[int] | None = None) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of such a tensor, whose batch has one dimension unless `batch_shape` says otherwise."""
        sizes = (*((self.batch,) if batch_shape is None else batch_shape), *self.shape)
        strides = [math.prod(sizes[dimension + 1 :]) for dimension in range(len(sizes))]
        if self.column_major:
            strides[-2:] = 1, sizes[-2]
        return sizes, tuple(strides)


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
    offset: int = 0  # in bytes
    index: int = 0  # which of the plan's inputs, or of its outputs


Argument = int | float | Address

# A plan's first input and its first output.
INPUT: Argument = Address(Buffer.INPUT)
OUTPUT: Argument = Address(Buffer.OUTPUT)


@dataclass(frozen=True)
class Launch:
    """One kernel launch. The arguments have the kernel's names and order, and 64 bits each: a float is a `double`."""

    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int
    arguments: Mapping[str, Argument]


@dataclass(frozen=True)
class Plan:
    """Launches that run one after the other, and the memory that they need."""

    name: str
    launches: tuple[Launch, ...]
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    workspace_bytes: int = 0
    control_words: int = 0

    def slot(self, address: Address) -> int:
        """Where its buffer comes in a call's list: the inputs, the outputs, the workspace, the control words."""
        counts = (len(self.inputs), len(self.outputs), 1, 1)
        if not 0 <= address.index < counts[address.buffer.value]:
            raise IndexError(f"the plan {self.name} has no {address.buffer.name.lower()} {address.index}")
        return sum(counts[: address.buffer.value]) + address.index
