"""One GPU, as the CUDA driver sees it: its limits, its context and the kernels loaded into it."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from fastchol.runtime.compiler import BuildError
from fastchol.runtime.graphs import GraphCache
from fastchol.runtime.launch import driver_result
from fastchol.runtime.plan import Card, Kernel


class Device:
    """Use `open_device`, which keeps one of these for each GPU."""

    def __init__(self, index: int) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise BuildError(f"the CUDA engine needs the cuda-bindings package: {error}") from error
        self.driver: Any = driver
        self.place = torch.device("cuda", index)
        # Held while argument words are filled and launched, since the driver call releases the interpreter's lock.
        self.lock = threading.RLock()
        driver_result(driver.cuInit(0))
        handle = driver_result(driver.cuDeviceGet(index))
        self.context = driver_result(driver.cuDevicePrimaryCtxRetain(handle))

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(driver_result(driver.cuDeviceGetAttribute(which, handle)))

        self.card = Card(
            (attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
            attribute("MULTIPROCESSOR_COUNT"),
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        self._functions: dict[Kernel, Any] = {}
        self._controls: dict[int, torch.Tensor] = {}
        self.graphs = GraphCache(driver)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes this GPU's context the thread's for a while."""
        driver_result(self.driver.cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            driver_result(self.driver.cuCtxPopCurrent())

    def function(self, kernel: Kernel, shared_bytes: int) -> Any:
        """The loaded kernel, compiled on first use."""
        with self.lock, self.current():
            if kernel not in self._functions:
                driver = self.driver
                module = driver_result(driver.cuModuleLoadData(kernel.build(self.card.architecture)))
                function = driver_result(driver.cuModuleGetFunction(module, kernel.entry.encode()))
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver_result(driver.cuFuncSetAttribute(function, limit, shared_bytes))
                self._functions[kernel] = function
            return self._functions[kernel]

    def control(self, handle: int, words: int) -> torch.Tensor:
        """Zeroed words for the calls that run in order on `handle`. Calls that may overlap never share them."""
        held = self._controls.get(handle)
        if held is None or held.numel() < words:
            held = self._controls[handle] = torch.zeros(max(words, 1 << 14), dtype=torch.int32, device=self.place)
        return held

    def release(self) -> None:
        """Drops the graphs and the device memory kept between calls."""
        with self.lock, self.current():
            self.graphs.clear()
            self._controls.clear()


@functools.cache
def open_device(index: int) -> Device:
    """The GPU that torch calls `cuda:index`."""
    return Device(index)
