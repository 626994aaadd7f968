"""One GPU, as the CUDA driver sees it: its limits, its contexts, their queues and the kernels loaded into it."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from typing import Any

import torch

from fastchol.runtime.compiler import BuildError, CudaKernel
from fastchol.runtime.internals import current_gpu
from fastchol.runtime.launch import driver_result, pointer_argument
from fastchol.runtime.plan import Card, Kernel
from fastchol.runtime.queues import Queue

_PRIMARY = -1  # in place of the id of the primary context, which is not worth a driver call
_EMPTY_KERNEL = CudaKernel("nothing", "nothing", (), {"nothing": 'extern "C" __global__ void nothing() {}\n'})


class _ThreadWord(threading.local):
    """Room for an answer of the driver. Each thread has its own, so asking needs no lock."""

    def __init__(self) -> None:
        word = (ctypes.c_uint64 * 1)()
        self.word_and_address = word, pointer_argument(ctypes.addressof(word))


class Device:
    """Use `open_device`, which keeps one of these for each GPU."""

    def __init__(self, index: int) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise BuildError(f"the CUDA engine needs the cuda-bindings package: {error}") from error
        self.driver: Any = driver
        self.index, self.place = index, torch.device("cuda", index)
        driver_result(driver.cuInit(0))
        handle = driver_result(driver.cuDeviceGet(index))
        self.context = driver_result(driver.cuDevicePrimaryCtxRetain(handle))
        # The driver calls that every factorization makes go through ctypes, which has less to do than cuda-bindings.
        library = ctypes.CDLL("libcuda.so.1")
        self.launch_kernel, self.launch_graph = library.cuLaunchKernelEx, library.cuGraphLaunch
        self._get_context, self._primary, self._answer = library.cuCtxGetCurrent, int(self.context), _ThreadWord()

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(driver_result(driver.cuDeviceGetAttribute(which, handle)))

        self.card = Card(
            (attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
            attribute("MULTIPROCESSOR_COUNT"),
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        self._building: dict[Kernel, threading.Lock] = {}
        self._functions: dict[Kernel, tuple[int, int]] = {}  # the address, and the shared memory that it may have
        self._is_green: dict[int, bool] = {}  # by the id of a context, which unlike its address is never reused
        self.queues: dict[tuple[int, int], Queue] = {}  # by the context's id and the queue's handle

    def queue(self, handle: int) -> Queue | None:
        """That queue of the thread's context, or None if the thread must first make this GPU `current`.

        Torch's work goes to whichever context is the thread's. A green context is a share of the primary one's
        multiprocessors, with its kernels and memory but a default queue of its own, so our work must stay in it too.
        """
        word, address = self._answer.word_and_address
        self._get_context(address)
        if current_gpu() != self.index:
            return None
        if word[0] == self._primary:
            return self.queues.get((_PRIMARY, handle)) or self._new_queue(_PRIMARY, handle)
        if (context := self._green_context_id(word[0])) is None:
            return None
        return self.queues.get((context, handle)) or self._new_queue(context, handle)

    def _green_context_id(self, address: int) -> int | None:
        """None for any other kind of context. The driver tells them apart: it refuses our kernels in all others."""
        if not address:
            return None
        context = int(driver_result(self.driver.cuCtxGetId(address)))
        if context not in self._is_green:
            (refused,) = self.driver.cuLaunchKernel(self.function(_EMPTY_KERNEL, 0), 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)
            self._is_green[context] = not refused
        return context if self._is_green[context] else None

    def _new_queue(self, context: int, handle: int) -> Queue:
        # A graph belongs to its context, and the owner of a green one may destroy it at any time.
        made = Queue(self.driver, handle, self._reserve, keeps_graphs=context == _PRIMARY)
        return self.queues.setdefault((context, handle), made)

    def _reserve(self, size: int) -> int:
        """Memory that outlives a call. Torch's allocator may be serving a graph's private pool, which forbids that."""
        with self.current():
            answer = self.driver.cuMemAlloc(size)
            if answer[0] == self.driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                torch.cuda.empty_cache()
                answer = self.driver.cuMemAlloc(size)
            if answer[0] == self.driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes of control words.")
            return int(driver_result(answer))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """For a while, makes this torch's GPU, and its primary context the thread's: the two can differ."""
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
        """The address of the loaded kernel, compiled on first use. Only threads that need the same kernel wait."""
        driver = self.driver
        with self._building.setdefault(kernel, threading.Lock()):
            if kernel not in self._functions:
                cubin = kernel.build(self.card.architecture)
                with self.current():
                    module = driver_result(driver.cuModuleLoadData(cubin))
                    loaded = driver_result(driver.cuModuleGetFunction(module, kernel.entry.encode()))
                self._functions[kernel] = int(loaded), 0
            function, allowed = self._functions[kernel]
            if shared_bytes > allowed:
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                with self.current():
                    driver_result(driver.cuFuncSetAttribute(function, limit, shared_bytes))
                self._functions[kernel] = function, shared_bytes
            return function

    def release(self) -> None:
        """Drops the graphs and the device memory kept between calls."""
        with self.current():  # waiting for the primary context covers its green ones
            for queue in list(self.queues.values()):
                queue.release()


_DEVICES: dict[int, Device] = {}


def open_device(index: int) -> Device:
    """The GPU that torch calls `cuda:index`."""
    return _DEVICES.get(index) or _DEVICES.setdefault(index, Device(index))


def opened_devices() -> list[Device]:
    """Those that have been used. Opening any other would create a context on it."""
    return list(_DEVICES.values())
