"""A launch, made ready for the driver."""

import ctypes
from typing import Any

from fastchol.runtime.plan import Address, Launch

Buffers = tuple[int, int, int, int]  # device addresses, in the order of `Buffer`


def driver_result(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned after its status, if any. Raises on a bad status."""
    if result[0]:
        raise RuntimeError(f"CUDA driver error: {result[0].name}")
    return result[1] if len(result) > 1 else None


class BoundStep:
    """A launch with its argument words laid out. `function` is its loaded kernel."""

    def __init__(self, step: Launch, function: Any) -> None:
        count = len(step.arguments)
        self.words = (ctypes.c_uint64 * count)(*(0 if isinstance(a, Address) else a for a in step.arguments))
        self._places = [(i, a.buffer.value, a.offset) for i, a in enumerate(step.arguments) if isinstance(a, Address)]
        # A kernel that takes the words as one struct reads only the first of these pointers.
        self._pointers = (ctypes.c_void_p * count)(*(ctypes.addressof(self.words) + 8 * i for i in range(count)))
        self.parameters = ctypes.addressof(self._pointers)
        self.shape = (function, step.blocks, 1, 1, step.threads, 1, 1, step.shared_bytes)

    def point_at(self, buffers: Buffers) -> None:
        """Fills in the arguments that are addresses."""
        words = self.words
        for index, buffer, offset in self._places:
            words[index] = buffers[buffer] + offset
