"""The tcgen05 products on the CPU emulator, and whether it would notice their faults."""

from dataclasses import replace

import pytest
import torch

from emulator import emulate
from fastchol.engines.base import Problem
from fastchol.engines.cuda.cholesky.dataflow import Dataflow
from fastchol.engines.cuda.sources import CUDA_SOURCES
from fastchol.runtime.compiler import CudaKernel
from matrices import B200, dense, from_fast_pass, poison_upper, rbf, residual
from solve_cases import Case

FULL, FAST = 3e-7, 3e-4
WRONG = "the factor is wrong"
OUT_OF_TURN = "tensor memory is (used|read|overwritten)|a barrier|deadlock"  # whichever the schedule meets first

# For each fault: a file, a piece of its text, what stands there instead, and how the fault must show.
SUMS, PRODUCT = "product/sums.cuh", "product/tensor_memory.cuh"
AFTER_SUMMED = "buffers.summed[index()].wait(lap());\n    fence_tensor_memory_after_barrier();"
FAULTS = {
    "descriptor version": (SUMS, "1ull << 46", "u64(!PLANTED) << 46", "a fixed field of a shared memory descriptor"),
    "descriptor stride": (SUMS, "u64(pitch / 16)", "u64(pitch / (PLANTED ? 32 : 16))", WRONG),
    "descriptor depth": (SUMS, "(128 / 16 << 16)", "((PLANTED ? 1 : 128 / 16) << 16)", WRONG),
    "operand type": (PRODUCT, "descriptor(FP16)", "descriptor(PLANTED ? BFLOAT16 : FP16)", WRONG),
    "shape": (PRODUCT, ", add);", " - (PLANTED << 20), add);", "read before it is written"),
    "unreachable lanes": (SUMS, "return warp % 4 * 2", "return PLANTED ? warp : warp % 4 * 2", "cannot reach"),
    "no fence after": (SUMS, AFTER_SUMMED, AFTER_SUMMED.replace("fence", "if (!PLANTED) fence"), "without a fence"),
    "no fence before": (SUMS, "        fence_tensor_memory_b", "if (!PLANTED) fence_tensor_memory_b", "had no fence"),
    "no wait for sums": (
        SUMS,
        "buffers.summed[index()].wait(",
        "if (!PLANTED) buffers.summed[index()].wait(",
        OUT_OF_TURN,
    ),
    "no wait for loads": (SUMS, "wait_for_tensor", "if (!PLANTED) wait_for_tensor", "before a load was waited for"),
    "no wait for the drain": (
        SUMS,
        "buffers.drained[index()].wait(",
        "if (!PLANTED) buffers.drained[index()].wait(",
        OUT_OF_TURN,
    ),
    "never freed": (SUMS, "free_tensor_memory(", "if (!PLANTED) free_tensor_memory(", "without freeing"),
}


def dataflow(n, **options):
    return Dataflow(Problem(1, n), B200, tensor_memory=True, **options)


def with_faults(plan):
    """One build holds every fault, and the variable PLANTED_FAULT chooses among them."""
    (launch,) = plan.launches
    sources = dict(launch.kernel.sources)
    for number, (file, text, planted, _) in enumerate(FAULTS.values()):
        assert sources[file].count(text) == 1, f"{file} no longer has this text once: {text}"
        switch = f'(!std::is_constant_evaluated() && atoi(getenv("PLANTED_FAULT")) == {number})'
        sources[file] = sources[file].replace(text, planted.replace("PLANTED", switch))
    kernel = replace(launch.kernel, sources=sources, defines=(*launch.kernel.defines, ("WITH_FAULTS", 1)))
    return replace(plan, launches=(replace(launch, kernel=kernel),))


@pytest.mark.parametrize(("resident", "seed"), [(1, 0), (2, 1), (3, 2)])
def test_full_precision_gives_the_bits_of_the_warps_products(resident, seed):
    """A lone block takes every task, so that its rings and buffers wrap."""
    data, issued = rbf(1, 259) + 1e-3 * dense(1, 259, seed), dataflow(259)
    factor = emulate(issued.plan(), poison_upper(data), resident=resident, seed=seed)
    assert residual(data, factor) < FULL
    assert torch.equal(factor, emulate(replace(issued, tensor_memory=False).plan(), data))


def test_fast_precision_gives_the_same_bits_under_any_schedule():
    """Tall tasks, the last of them ragged, beside the express chain. There is no redo to cover for them."""
    data, plan = dense(1, 516), dataflow(516, fast=True, tall=True, express=True, band=2).plan()
    plan = replace(plan, launches=plan.launches[:-1])
    one, other = (emulate(plan, poison_upper(data), resident=resident, seed=resident) for resident in (1, 4))
    assert from_fast_pass(one) == [True] and residual(data, one) < FAST and not one.triu(1).any()
    assert torch.equal(one, other)


@pytest.mark.parametrize(
    ("case", "resident"),
    [
        (Case("solve_triangular", 1, 260, 130, "upper", "qr"), 1),
        (Case("triangular_inverse", 1, 259, kind="rows"), 2),
        (Case("cholesky_backward", 1, 148), 3),
    ],
    ids=str,
)
def test_the_solves_give_the_bits_of_the_warps_products(case, resident):
    inputs = case.inputs()
    result = emulate(case.plan(B200, tensor_memory=1), *inputs, resident=resident, seed=resident)
    case.check(inputs, result)
    assert torch.equal(result, emulate(case.plan(B200, narrow=0), *inputs))


def test_the_descriptors_are_those_of_the_cute_dsl():
    """The numbers are from the SASS that nvidia-cutlass-dsl 4.5.2 makes of one `MmaF16BF16Op` on our layouts."""
    text = """
        #include "product/sums.cuh"
        static_assert(instruction_descriptor(FP16) == 0x8200010 && instruction_descriptor(BFLOAT16) == 0x8200490);
        static_assert(shared_descriptor(0x1000 / 16, 256) == 0x4010'00080100);
        static_assert(shared_descriptor(0x23400 / 16, 768) == 0x4030'00082340);
        extern "C" __global__ void probe() {}
    """
    assert CudaKernel("probe", "probe.cu", (), {**CUDA_SOURCES, "probe.cu": text}).compile_with_log("sm_100a")[0]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_shows(fault, monkeypatch):
    data, plan = dense(1, 147), with_faults(dataflow(147).plan())
    monkeypatch.setenv("PLANTED_FAULT", str(list(FAULTS).index(fault)))
    with pytest.raises(AssertionError, match=FAULTS[fault][3]):
        assert residual(data, emulate(plan, data, resident=1)) < FULL, WRONG


def test_with_no_fault_chosen_that_build_is_right(monkeypatch):
    monkeypatch.setenv("PLANTED_FAULT", "-1")
    assert residual(dense(1, 147), emulate(with_faults(dataflow(147).plan()), dense(1, 147), resident=1)) < FULL
