"""One GPU, as the CUDA driver sees it: its limits, its context and the kernels loaded into it."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from typing import Any

import torch

from fastchol.runtime.compiler import BuildError
from fastchol.runtime.graphs import GraphCache
from fastchol.runtime.launch import driver_result, pointer_argument
from fastchol.runtime.plan import Card, Kernel


class Device:
    """Use `open_device`, which keeps one of these for each GPU."""

    def __init__(self, index: int) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise BuildError(f"the CUDA engine needs the cuda-bindings package: {error}") from error
        self.driver: Any = driver
        self.index, self.place = index, torch.device("cuda", index)
        # Held while argument words are filled and launched, since the driver call releases the interpreter's lock.
        self.lock = threading.RLock()
        driver_result(driver.cuInit(0))
        handle = driver_result(driver.cuDeviceGet(index))
        self.context = driver_result(driver.cuDevicePrimaryCtxRetain(handle))
        # The driver calls that every factorization makes go through ctypes, which has less to do than cuda-bindings.
        library = ctypes.CDLL("libcuda.so.1")
        self.launch_kernel, self.launch_graph = library.cuLaunchKernelEx, library.cuGraphLaunch
        self._get_context, self._own_context = library.cuCtxGetCurrent, int(self.context)
        self._found_context = (ctypes.c_uint64 * 1)()
        self._found_context_at = pointer_argument(ctypes.addressof(self._found_context))

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(driver_result(driver.cuDeviceGetAttribute(which, handle)))

        self.card = Card(
            (attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
            attribute("MULTIPROCESSOR_COUNT"),
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        self._functions: dict[Kernel, int] = {}
        self._controls: dict[int, tuple[int, int, torch.Tensor]] = {}  # the size and the address of each
        self.graphs = GraphCache(driver)

    def is_current(self) -> bool:
        """Whether this is the thread's GPU, for the driver and for torch: they can differ. Needs the lock."""
        self._get_context(self._found_context_at)
        return bool(self._found_context[0] == self._own_context and torch._C._cuda_getDevice() == self.index)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes it so for a while."""
        with torch.cuda.device(self.index):
            driver_result(self.driver.cuCtxPushCurrent(self.context))
            try:
                yield
            finally:
                driver_result(self.driver.cuCtxPopCurrent())

    def fail(self, status: int) -> None:
        """Raises the error that a launch returned."""
        driver_result((self.driver.CUresult(status),))

    def function(self, kernel: Kernel, shared_bytes: int) -> int:
        """The address of the loaded kernel, compiled on first use."""
        with self.lock, self.current():
            if kernel not in self._functions:
                driver = self.driver
                module = driver_result(driver.cuModuleLoadData(kernel.build(self.card.architecture)))
                function = driver_result(driver.cuModuleGetFunction(module, kernel.entry.encode()))
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver_result(driver.cuFuncSetAttribute(function, limit, shared_bytes))
                self._functions[kernel] = int(function)
            return self._functions[kernel]

    def control(self, handle: int, words: int) -> int:
        """The address of zeroed words for the calls that run in order on `handle`, and for no others."""
        held = self._controls.get(handle)
        if held is None or held[0] < words:
            zeros = torch.zeros(max(words, 1 << 14), dtype=torch.int32, device=self.place)
            held = self._controls[handle] = (len(zeros), zeros.data_ptr(), zeros)
        return held[1]

    def release(self) -> None:
        """Drops the graphs and the device memory kept between calls."""
        with self.lock, self.current():
            self.graphs.clear()
            self._controls.clear()


_DEVICES: dict[int, Device] = {}


def open_device(index: int) -> Device:
    """The GPU that torch calls `cuda:index`."""
    return _DEVICES.get(index) or _DEVICES.setdefault(index, Device(index))


def opened_devices() -> list[Device]:
    """Those that have been used. Opening any other would create a context on it."""
    return list(_DEVICES.values())
