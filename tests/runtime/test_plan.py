"""Plans with several inputs and outputs, and the check of a launch's arguments, on the emulator."""

import subprocess
from dataclasses import replace

import pytest
import torch

from emulator import emulate
from fastchol.engines.cuda.includes import with_includes
from fastchol.runtime.compiler import CudaKernel
from fastchol.runtime.plan import INPUT, OUTPUT, Address, Buffer, Launch, Layout, Plan

SOURCES = {
    "sum/sum.cu": """#include "sum/arguments.cuh"
extern "C" __global__ void sum(const Arguments args) {
  if (threadIdx.x < 6) args.sums[threadIdx.x] = args.one[threadIdx.x] + args.factor * args.other[threadIdx.x];
  *args.count = args.n;
}""",
    "sum/arguments.cuh": """#pragma once
#include "sum/fields.cuh"
#ifndef __CUDACC__
#include "builtins.h"
#endif""",
    "sum/fields.cuh": "struct Arguments { const float *one, *other; float* sums; int* count; double factor; long n; };",
    "builtins.h": "",
    "unrelated.cuh": "",
}
KERNEL = CudaKernel("sum", "sum/sum.cu", (), with_includes("sum/sum.cu", SOURCES))
ARGUMENTS = {"one": INPUT, "other": Address(Buffer.INPUT, index=1), "sums": OUTPUT}
ARGUMENTS |= {"count": Address(Buffer.OUTPUT, index=1), "factor": 0.5, "n": -7}
COLUMNS = Layout(1, (2, 3), "float32", column_major=True)
ONE, OTHER = torch.arange(12.0).view(2, 1, 2, 3)


def plan_with(arguments):
    return Plan("sum", (Launch(KERNEL, 1, 32, 0, arguments),), (COLUMNS, COLUMNS), (COLUMNS, Layout(1, (), "int32")))


def test_a_plan_has_any_inputs_outputs_and_kinds_of_argument():
    sums, count = emulate(plan_with(ARGUMENTS), ONE, OTHER)
    assert torch.equal(sums, ONE + 0.5 * OTHER) and sums.mT.is_contiguous() and count.tolist() == [-7]


def test_a_kernel_has_only_what_it_includes_and_finds_it_in_subfolders():
    assert KERNEL.sources.keys() == SOURCES.keys() - {"unrelated.cuh"}
    assert KERNEL.compile_with_log("sm_90a")[0].startswith(b"\x7fELF")


@pytest.mark.parametrize("arguments", [{"n": 0} | ARGUMENTS, ARGUMENTS | {"factor": 1}], ids=["order", "kind"])
def test_the_emulator_refuses_arguments_unlike_the_kernels(arguments, capfd):
    with pytest.raises(subprocess.CalledProcessError):
        emulate(plan_with(arguments), ONE, OTHER)
    assert "the launch has" in capfd.readouterr().err


def test_an_address_in_no_buffer_is_refused():
    with pytest.raises(IndexError, match="has no input 2"):
        plan_with(ARGUMENTS).slot(Address(Buffer.INPUT, index=2))


@pytest.mark.parametrize("batch_shape", [(), (6,), (2, 1, 3)])
def test_a_layouts_strides_are_torchs(batch_shape):
    rows, columns = torch.empty(*batch_shape, 2, 3), torch.empty(*batch_shape, 3, 2).mT
    assert COLUMNS.sizes_and_strides(batch_shape) == (columns.shape, columns.stride())
    assert replace(COLUMNS, column_major=False).sizes_and_strides(batch_shape) == (rows.shape, rows.stride())
