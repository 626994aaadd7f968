"""What calls share when they run in order on the GPU. Calls on different queues share nothing, so none waits."""

import threading
from collections.abc import Callable
from typing import Any

from fastchol.runtime.graphs import GraphCache
from fastchol.runtime.launch import driver_result, pointer_argument

_LEAST_CONTROL_WORDS = 1 << 14


class Queue:
    """One of the driver's queues, in one context. `handle` is the driver's name for it, 0 for the context's default.

    `lock` guards all the rest. It is held from filling in a plan's arguments to its last launch, since every driver
    call releases the interpreter's lock, and two plans that took turns would mix up their control words.
    """

    def __init__(self, driver: Any, handle: int, reserve: Callable[[int], int], keeps_graphs: bool) -> None:
        self.handle, self.lock, self.graphs = handle, threading.RLock(), GraphCache(driver)
        self.argument = pointer_argument(handle) if handle else None  # the handle, as ctypes takes it
        self.keeps_graphs = keeps_graphs
        self._driver, self._reserve = driver, reserve
        self.control_words = 0
        self._reserved: list[int] = []  # the last is in use; work in flight may still need the others

    def control(self, words: int) -> int:
        """The address of at least so many words, which are zero when the next launch starts."""
        if words > self.control_words:
            words = max(words, 2 * self.control_words, _LEAST_CONTROL_WORDS)
            self._reserved.append(self._reserve(4 * words))
            self.control_words = words
            driver_result(self.zero_control())
        return self._reserved[-1]

    def zero_control(self) -> tuple[Any, ...]:
        """After the launches so far. Returns the driver's answer."""
        return tuple(self._driver.cuMemsetD32Async(self._reserved[-1], 0, self.control_words, self.handle))

    def release(self) -> None:
        """Drops the graphs and the control words. If there are any words, it first waits for the current context."""
        with self.lock:
            self.graphs.clear()
            if self._reserved:
                driver_result(self._driver.cuCtxSynchronize())
            self.control_words = 0
            while self._reserved:
                driver_result(self._driver.cuMemFree(self._reserved.pop()))
