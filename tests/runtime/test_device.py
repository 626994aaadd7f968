"""Contexts, queues and locks, against a stand-in for the driver. tests/api/test_device.py has the same on a GPU."""

import contextlib
import ctypes
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import pytest
import torch

from fastchol.runtime import device, executor
from fastchol.runtime.launch import LaunchConfiguration
from fastchol.runtime.plan import INPUT, Address, Buffer, Launch, Layout, Plan

driver = pytest.importorskip("cuda.bindings.driver")
PRIMARY, GREEN, FOREIGN = 10, 20, 30
PATIENCE = 10


class Driver(threading.local):
    """Each thread has its stack of contexts. All share the list of launches, as (context, handle, control words)."""

    def __init__(self, launched, hooks):
        self.contexts, self.launched, self.hooks = [PRIMARY], launched, hooks

    def get_context(self, word):
        ctypes.cast(word, ctypes.POINTER(ctypes.c_uint64))[0] = self.contexts[-1]

    def launch(self, configuration, function, parameters, extra):
        handle = ctypes.cast(configuration, ctypes.POINTER(LaunchConfiguration))[0].queue or 0
        status = self.hooks.pop(handle, lambda: 0)()
        words = ctypes.cast(parameters, ctypes.POINTER(ctypes.POINTER(ctypes.c_uint64)))
        self.launched.append((self.contexts[-1], handle, words[1][0]))
        return status


@pytest.fixture
def gpu(monkeypatch):
    fake, addresses, zeroed, freed = Driver([], {}), itertools.count(1 << 20, 1 << 20), [], []
    answers = {
        "cuDevicePrimaryCtxRetain": lambda _: (0, PRIMARY),
        "cuCtxPushCurrent": lambda context: (fake.contexts.append(context),),
        "cuCtxPopCurrent": lambda: (0, fake.contexts.pop()),
        "cuCtxGetId": lambda context: (0, context + 1),
        "cuLaunchKernel": lambda *_: (fake.contexts[-1] == FOREIGN,),
        "cuMemAlloc": lambda _: (0, next(addresses)),
        "cuMemsetD32Async": lambda address, *_: (zeroed.append(address),),
        "cuMemFree": lambda address: (freed.append(address),),
    }
    plain = "cuInit cuDeviceGet cuDeviceGetAttribute cuModuleLoadData cuModuleGetFunction cuCtxSynchronize"
    for name, answer in (dict.fromkeys(plain.split(), lambda *_: (0, 9)) | answers).items():
        monkeypatch.setattr(driver, name, answer)
    library = SimpleNamespace(cuLaunchKernelEx=fake.launch, cuGraphLaunch=None, cuCtxGetCurrent=fake.get_context)
    monkeypatch.setattr(device, "_EMPTY_KERNEL", Kernel())
    monkeypatch.setattr(device, "current_gpu", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(executor, "allocate_strided", lambda sizes, strides, dtype: torch.empty(sizes, dtype=dtype))
    with monkeypatch.context() as briefly:
        briefly.setattr(ctypes, "CDLL", lambda _: library)
        return SimpleNamespace(device=device.Device(0), driver=fake, zeroed=zeroed, freed=freed)


@dataclass(frozen=True)
class Kernel:
    compiling: Any = int
    entry = "f"

    def build(self, architecture):
        self.compiling()


def executor_on(gpu, kernel=None, words=8):
    launch = Launch(kernel or Kernel(), 1, 32, 0, {"input": INPUT, "control": Address(Buffer.CONTROL)})
    one = (Layout(1, (), "float32"),)
    return executor.Executor(gpu.device, Plan("one", (launch,), one, one, control_words=words))


@pytest.mark.parametrize(("current", "used"), [(GREEN, GREEN), (FOREIGN, PRIMARY), (0, PRIMARY)])
def test_work_stays_in_a_green_context_and_leaves_any_other(gpu, current, used):
    run = executor_on(gpu)
    run.produce([0])
    gpu.driver.contexts.append(current)
    run.produce([0])
    (_, _, first_control), (context, _, control) = gpu.driver.launched
    assert context == used and (control == first_control) == (used == PRIMARY)
    assert gpu.driver.contexts == [PRIMARY, current]


@pytest.mark.parametrize("stuck_in", ["a compile", "a full queue"])
def test_a_warm_call_does_not_wait_for_another_thread(gpu, stuck_in):
    warm, stuck, go_on = executor_on(gpu), threading.Event(), threading.Event()

    def stick():
        stuck.set()
        return 0 if go_on.wait(PATIENCE) else pytest.fail("the warm call waited")

    gpu.driver.hooks[7] = stick
    with ThreadPoolExecutor(1) as pool:
        if stuck_in == "a compile":
            other = pool.submit(executor_on, gpu, Kernel(stick))
        else:
            other = pool.submit(warm.produce, [0], handle=7)
        assert stuck.wait(PATIENCE)
        warm.produce([0])
        executor_on(gpu).produce([0])  # a new shape, whose kernel is loaded
        go_on.set()
        other.result()
    controls = {handle: control for _, handle, control in gpu.driver.launched}
    assert len(set(controls.values())) == len(controls)


def test_control_words_grow_are_zeroed_after_a_failure_and_are_all_released(gpu):
    small, large = executor_on(gpu), executor_on(gpu, words=1 << 16)
    for run in (small, small, large, small):
        run.produce([0])
    first, _, second, _ = used = [control for _, _, control in gpu.driver.launched]
    assert used == [first, first, second, second] and gpu.zeroed == [first, second] and not gpu.freed
    gpu.driver.hooks[0] = lambda: 1
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE"):
        small.produce([0])
    assert gpu.zeroed == [first, second, second]
    gpu.device.release()
    assert sorted(gpu.freed) == [first, second]
