"""The CUDA kernels' own source, run on the CPU emulator."""

import ctypes
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from emulator import HostCall, emulate
from fastchol.engines.base import Problem
from fastchol.engines.cuda.cholesky.dataflow import Dataflow, dataflow_from, with_redo_apart
from fastchol.engines.cuda.engine import CudaEngine
from fastchol.runtime.plan import Address, Buffer
from matrices import B200, H100, dense, first_bad_pivot, from_fast_pass, mild, poison_upper, rbf, residual

FULL, FAST = 3e-7, 3e-4


def default_plan(batch, n):
    problem = Problem(batch, n)
    return CudaEngine().plan(problem, H100, CudaEngine().candidates(problem, H100)[0])


def assert_factors(plan, data, limit=FULL, **how):
    factor = emulate(plan, poison_upper(data), **how)
    assert residual(data, factor) < limit
    assert not factor.triu(1).any() and (factor.diagonal(dim1=1, dim2=2) > 0).all()
    return factor


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    n=st.integers(1, 48) | st.integers(113, 128),
    batch=st.integers(1, 5),
    exponent=st.integers(-40, 40),
    hard=st.booleans(),
)
def test_small_matrices_of_any_size_and_scale(n, batch, exponent, hard):
    assert_factors(default_plan(batch, n), (rbf if hard else dense)(batch, n) * 4.0**exponent)


@pytest.mark.parametrize("n", [36, 63, 128])
def test_the_kernel_for_few_matrices_gives_the_bits_of_that_for_many(n):
    data, plan = torch.cat([dense(1, n), rbf(1, n)]), default_plan(2, n)
    crowded = CudaEngine().plan(Problem(2, n), replace(H100, multiprocessors=1), {"family": "block"})
    assert crowded.launches[0].kernel != plan.launches[0].kernel
    assert torch.equal(assert_factors(crowded, data), emulate(plan, data))


def test_a_loop_over_sizes_meets_few_kernels():
    def count(sizes):
        return len({launch.kernel for n in sizes for launch in default_plan(1, n).launches})

    assert (count(range(9, 33)), count(range(33, 129)), count(range(129, 401))) == (4, 2, 6)


@pytest.mark.parametrize("n", [24, 48, 132])
def test_rows_of_wildly_different_scale_keep_their_own_accuracy(n):
    scales = 2.0 ** torch.randint(-60, 60, (n,), generator=torch.Generator().manual_seed(n))
    data = dense(1, n)
    factor = emulate(default_plan(1, n), data * scales[:, None] * scales)
    assert residual(data, factor / scales[:, None]) < FULL


@pytest.mark.parametrize("n", [24, 48, 132])
def test_denormal_diagonals(n):
    data = torch.diag_embed(torch.logspace(-38, -43, n))[None]
    assert torch.allclose(emulate(default_plan(1, n), data).double(), data.double().sqrt(), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("n", "card", "fast", "express", "resident"),
    [
        (384, H100, False, True, 4),
        (300, H100, True, True, 3),
        (260, H100, True, False, 2),
        (257, B200, False, False, 1),
        (259, B200, True, True, 1),
        (400, B200, True, True, 2),  # the least with sums in pairs under express
    ],
)
def test_dataflow(n, card, fast, express, resident):
    plan = Dataflow(Problem(1, n), card, fast=fast, band=2, express=express).plan()
    factor = assert_factors(
        plan, *((mild(1, n), FAST / 10) if fast else (dense(1, n), FULL)), resident=resident, seed=n
    )
    assert from_fast_pass(factor) == [fast]


@pytest.mark.parametrize(("n", "card", "express"), [(516, H100, True), (387, B200, False)])
def test_tall_tasks_give_the_factor_of_single_ones(n, card, express):
    """The last pair of rows is ragged. Only by mma.sync do single tiles add in another order."""
    data, dataflow = dense(1, n), Dataflow(Problem(1, n), card, fast=True, band=1 + express, express=express)
    factor = assert_factors(replace(dataflow, tall=True).plan(), data, FAST)
    assert from_fast_pass(factor) == [True]
    assert torch.allclose(factor, emulate(dataflow.plan(), data), rtol=0, atol=0 if card is H100 else 1e-3)


@pytest.mark.parametrize(("n", "band", "express"), [(772, 2, True), (644, 3, False)])
def test_tiles_abreast_give_the_factor_of_single_ones(n, band, express):
    """The last row is ragged, and an odd band has a single tile after each pair. Pairs add in another order."""
    scales = 2.0 ** torch.randint(-8, 8, (n,), generator=torch.Generator().manual_seed(n))
    data, dataflow = dense(1, n), Dataflow(Problem(1, n), H100, fast=True, band=band, express=express)
    abreast = replace(dataflow, tall=True, abreast=True)
    assert abreast.tickets(0, abreast.tiles) < dataflow.tickets(0, dataflow.tiles)
    factor = assert_factors(abreast.plan(), data * scales[:, None] * scales, FAST, seed=n)
    assert from_fast_pass(factor) == [True]
    assert torch.allclose(factor / scales[:, None], emulate(dataflow.plan(), data), rtol=0, atol=1e-3)


def test_tiles_lie_abreast_only_with_wgmma_on_aligned_rows_in_a_wider_band():
    def is_abreast(n=8192, card=H100, precision="fast", portable=False, **options):
        problem = Problem(1, n, precision=precision, portable=portable)
        return dataflow_from(problem, card, {"abreast": 1, **options}).abreast

    assert is_abreast() and dataflow_from(Problem(1, 8192, precision="fast"), H100, {}).abreast
    others = [{"n": 8191}, {"card": B200}, {"precision": "full"}, {"portable": True}, {"band": 1}, {"tall": 0}]
    assert not any(is_abreast(**each) for each in others)


@pytest.mark.parametrize(("late", "writers", "resident"), [(0, 1, 3), (1, 4, 1), (2, 1, 9), (2, 12, 2)])
def test_every_zero_is_written_whichever_columns_are_late(late, writers, resident):
    """The output starts as NaN. The second matrix is abandoned, and gets its zeros from the redo."""
    plan = Dataflow(Problem(2, 260), H100, fast=True, express=True).plan()
    (launch,) = plan.launches
    assert launch.arguments["late"] > 0
    changed = replace(launch, arguments={**launch.arguments, "late": late, "writers": writers})
    assert_factors(replace(plan, launches=(changed,)), torch.cat([mild(1, 260), rbf(1, 260)]), FAST, resident=resident)


@pytest.mark.parametrize("card", [H100, B200], ids=["wgmma", "mma.sync"])
def test_resident_operands_give_the_bits_of_sums_in_pairs(card):
    """One block takes all three matrices, and gives up the second. Both builds sum a tile's updates apart."""
    data, dataflow = (
        torch.cat([dense(1, 512), rbf(1, 512), dense(1, 512, 3)]),
        Dataflow(Problem(3, 512), card, fast=True),
    )
    factor = assert_factors(replace(dataflow, resident=True).plan(), data, FAST, resident=1)
    assert from_fast_pass(factor) == [True, False, True]
    assert torch.equal(factor[2:], emulate(Dataflow(Problem(1, 512), B200, fast=True).plan(), data[2:]))


def test_operands_are_resident_only_in_full_waves_of_fast_matrices_of_512():
    def is_resident(batch, n=512, precision="fast", **options):
        return dataflow_from(Problem(batch, n, precision=precision), H100, options).resident

    assert [is_resident(batch) for batch in (16, 105, 106, 200, 640)] == [False, False, True, False, True]
    assert not (is_resident(640, 516) or is_resident(640, precision="full") or is_resident(640, tall=1))


@pytest.mark.parametrize("resident", [1, 2, 9])
def test_a_joined_launch_redoes_its_flagged_matrices_however_few_blocks_run_at_once(resident):
    data = torch.cat([rbf(1, 260), mild(1, 260)])
    plan = Dataflow(Problem(2, 260), H100, fast=True, express=True).plan()
    factor = assert_factors(plan, data, FAST, resident=resident, seed=resident)
    assert len(plan.launches) == 1 and from_fast_pass(factor) == [False, True] and residual(data[:1], factor[:1]) < FULL
    assert torch.equal(factor, emulate(with_redo_apart(plan), data, resident=resident))


def test_the_bits_depend_on_neither_schedule_nor_grouping():
    data = rbf(3, 136) + 1e-3 * dense(3, 136)
    one = assert_factors(Dataflow(Problem(3, 136), H100, express=True).plan(), data, resident=2, seed=1)
    other = assert_factors(Dataflow(Problem(3, 136), H100, group=2, express=True).plan(), data, resident=5, seed=2)
    assert torch.equal(one, other)


@pytest.mark.parametrize("n", [20, 47, 140])
@pytest.mark.parametrize("poison", [float("nan"), float("inf"), -1.0, 0.0])
def test_a_bad_pivot_shows_where_it_is_and_spares_the_neighbours(n, poison):
    data = dense(2, n)
    data[0, n - 3, n - 3] = poison
    factor = emulate(default_plan(2, n), data)
    assert first_bad_pivot(factor) == [n - 2, 0]
    assert residual(data[1:], factor[1:]) < FULL


@pytest.mark.parametrize("express", [False, True])
def test_a_wait_that_runs_out_ends_in_nan(express):
    """The first ticket is gone before the launch, so the first diagonal tile is never factored."""
    plan = Dataflow(Problem(1, 384), H100, express=express, debug=(("POLL_LIMIT", 300),)).plan()
    factor = emulate(replace(plan, launches=(steal_ticket(), *plan.launches)), dense(1, 384), blank=0)
    assert first_bad_pivot(factor[:, 128:, 128:]) == [1]
    assert factor[0, -1, -1].isnan()


def steal_ticket():
    def run(control):
        ctypes.c_uint32.from_address(control).value = 1

    return HostCall(run, {"control": Address(Buffer.CONTROL)})


@pytest.mark.parametrize("resident", [1, 4])
def test_operands_are_discarded_only_after_their_last_reader(resident):
    """The emulator fills a discarded line with NaN. The last group keeps its operands."""
    data, dataflow = dense(3, 260), Dataflow(Problem(3, 260), H100, group=1)
    workspace = torch.empty(dataflow.workspace_bytes, dtype=torch.uint8)
    assert residual(data, emulate(dataflow.plan(), data, resident=resident, blank=0, workspace=workspace)) < 3e-7
    assert workspace[dataflow.operands_at :].view(3, -1).eq(255).all(1).tolist() == [True, True, False]
