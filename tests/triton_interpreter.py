"""Runs plans on the CPU: Triton kernels in Triton's interpreter, and CUDA kernels on the emulator."""

import dataclasses
import functools
from types import FunctionType
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from emulator import HostCall, emulate
from fastchol.engines.triton.toolchain import DEVICE_FUNCTIONS, TritonKernel

# Triton's own are compiled functions, which the interpreter can call only if it was switched on before the import.
REDUCTIONS = {
    "sum": lambda values, axis=None: tl.reduce(values, axis, tl.standard._sum_combine),
    "max": lambda values, axis=None: tl.reduce(values, axis, tl.standard._elementwise_max),
}


@functools.cache
def rewritten_functions():
    """The interpreter's versions of the device functions, in a namespace of their own with the real `tl`."""
    scope = {"tl": tl, "__name__": __name__}
    for name, function in DEVICE_FUNCTIONS.items():
        scope[name] = interpreter.InterpretedFunction(FunctionType(function.__code__, scope)).rewrite()
    return scope


def typed(kind, word):
    dtype = tl.str_to_ty(kind.partition(":")[0], None)
    if kind == "fp64":
        return tl.tensor(interpreter.TensorHandle(np.array([word], np.uint64).view(np.float64), dtype), dtype)
    assert word % int(kind.partition(":")[2] or 1) == 0, f"{word} breaks the promise {kind}"
    return tl.tensor(
        interpreter.TensorHandle(np.array([word], np.uint64 if dtype.is_ptr() else np.int64), dtype), dtype
    )


def interpreted(launch):
    kernel = launch.kernel
    if not isinstance(kernel, TritonKernel):
        return launch

    def run(*words):
        function = rewritten_functions()[kernel.entry]
        arguments = map(typed, kernel.types, words)
        with np.errstate(all="ignore"), mock.patch.multiple(tl, **REDUCTIONS):
            interpreter.GridExecutor(function, [name for name, _ in kernel.constants], (launch.blocks,))(
                *arguments, **dict(kernel.constants)
            )

    return HostCall(run, launch.arguments)


def interpret(plan, data):
    """The plan's output, under the emulator's checks."""
    return emulate(dataclasses.replace(plan, launches=tuple(map(interpreted, plan.launches))), data)
