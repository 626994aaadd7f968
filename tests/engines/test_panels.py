"""The panel route on the emulator, with the update's contract written out in numpy."""

import ctypes

import numpy as np
import pytest

from emulator import HostCall, emulate
from fastchol.engines.base import Problem
from fastchol.engines.cuda.cholesky.dataflow import Dataflow
from fastchol.engines.panels import panels_plan
from fastchol.runtime.plan import INPUT, OUTPUT
from matrices import H100, dense, from_fast_pass, rbf, residual


def array_at(address, dtype, *shape):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def numpy_update(update):
    def run(source, target, operands):
        a, out = (array_at(address, np.float32, update.batch, update.n, update.n) for address in (source, target))
        planes = array_at(operands, np.float16, update.batch, update.parts, update.padded, update.padded)
        rows, columns = slice(update.first, update.n), slice(update.first, update.end)
        parts = planes[:, :, rows, : update.first].astype(np.float64)
        p, low = parts.sum(1), parts[:, 1:].sum(1)
        exponent = np.diagonal(a, axis1=1, axis2=2).view(np.int32) >> 23 & 255
        s = 2.0 ** (78 - (exponent + 1) // 2)
        width = update.end - update.first
        product = p @ p[:, :width].transpose(0, 2, 1) - low @ low[:, :width].transpose(0, 2, 1)
        out[:, rows, columns] = a[:, rows, columns] * s[:, rows, None] * s[:, None, columns] - product

    return HostCall(run, {"source": INPUT, "target": OUTPUT, "operands": update.operands})


@pytest.mark.parametrize(
    ("make", "fast", "width"), [(dense, True, 256), (dense, True, 384), (rbf, True, 128), (dense, False, 256)]
)
def test_panels_and_updates_make_the_factor(make, fast, width):
    """The last two rows of tiles are one tall task. At a width of 384, the first panel ends between them."""
    data = make(1, 388) * 1e-12
    plan = panels_plan(
        "numpy", Dataflow(Problem(1, 388), H100, fast=fast, band=2 - fast, tall=fast), width, numpy_update
    )
    factor = emulate(plan, data)
    stays_fast = fast and make is dense
    assert from_fast_pass(factor) == [stays_fast]
    assert residual(data, factor) < (3e-4 if stays_fast else 4e-7)
    assert not factor.triu(1).any()
