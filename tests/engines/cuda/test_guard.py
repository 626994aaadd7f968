"""Fast precision keeps a factor only if its residual is within the leaderboard's tolerance."""

import ctypes
from dataclasses import replace

import pytest
import torch

import worst_input
from checks.adversarial import DESIGNS, PATTERNS, Design
from checks.inputs import AuditInputs
from checks.validate import make_problem
from emulator import HostCall, emulate
from families import ABREAST, built_plan, factor_on_gpu
from fastchol.engines.base import Problem
from fastchol.engines.cuda.cholesky.dataflow import Dataflow, with_redo_apart
from fastchol.leaderboard import custom_kernel
from fastchol.runtime.plan import Address, Buffer
from matrices import H100, dense, from_fast_pass, mild, poison_upper, rbf, residual
from reference import generate_input, judge
from task import BENCHMARKS

ALIGNED = DESIGNS["bordered chain, aligned"]


def stays_fast(factor):
    """Whether every entry left of the pivot fragments has 11 bits. A sparse factor can have few of them."""
    step = torch.arange(factor.shape[1], device=factor.device) // 16
    return (factor.view(torch.int32) & 0x1FFF == 0).logical_or(step >= step[:, None]).flatten(1).all(1).tolist()


def emulated_ledger(dataflow, matrix):
    """The factor, and the ledger in shares of the tolerance. A redo from n = 384 on would write over the ledger."""
    plan = dataflow.plan()
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8)
    factor = emulate(plan, poison_upper(matrix[None]), workspace=workspace)
    return factor[0], workspace[dataflow.notes_at :][: 4 * dataflow.tiles].view(torch.int32) / 2**18


@pytest.mark.parametrize(
    "matrix",
    [mild(1, 256)[0] * 1e30, Design("arrow", 2, 2, push=0.3, grading=-8).matrix(256).cpu() * 4.0**-40],
    ids=["dense", "arrow"],
)
def test_the_searchs_model_keeps_the_kernels_ledger(matrix):
    factor, ledger = emulated_ledger(Dataflow(Problem(1, 256), H100, fast=True), matrix)
    assert stays_fast(factor[None]) == [True] and ledger.max() > 0.01
    assert torch.allclose(ledger, worst_input.ledger(matrix, worst_input.fast_pass(matrix)[1]), rtol=0.1, atol=0.001)


def test_only_the_matrices_that_need_it_are_redone():
    data = torch.cat([mild(1, 256), rbf(1, 256), ALIGNED.matrix(256).cpu()[None], mild(1, 256) * 2.0**-130])
    assert worst_input.judge(data[2]).strong_pivots and worst_input.judge(data[2]).share > 1
    factor = emulate(Dataflow(Problem(4, 256), H100, fast=True).plan(), data)
    assert stays_fast(factor) == [True, False, False, False]
    assert judge(data[:3], factor[:3]).share < 0.5 and residual(data[1:3], factor[1:3]) < 3e-7


def test_a_tall_task_charges_both_its_rows():
    """The dense row is in the lower tile of a pair, and its diagonal tile has no residual. No ledger word is over."""
    matrix = replace(ALIGNED, push=0.1).matrix(388).cpu()
    factor, ledger = emulated_ledger(Dataflow(Problem(1, 388), H100, fast=True, tall=True, express=True), matrix)
    assert stays_fast(factor[None]) == [True]
    assert 0.2 < judge(matrix[None], factor[None]).share < 1.1 * ledger[3] and ledger[2] > 0.05


def test_tiles_abreast_charge_their_row_and_both_columns():
    """The dense last row has all the residual, and its first two tiles are a pair. Each column pays for both."""
    matrix = replace(ALIGNED, push=0.1).matrix(516).cpu()
    dataflow = Dataflow(Problem(1, 516), H100, fast=True, band=2, express=True)
    factor, ledger = emulated_ledger(replace(dataflow, tall=True, abreast=True), matrix)
    apart = emulated_ledger(dataflow, matrix)[1]
    assert stays_fast(factor[None]) == [True] and apart[:2].min() > 0
    assert (ledger >= 0.95 * apart).all() and ledger[4] < 1.05 * apart[4]


@pytest.mark.parametrize("resident", [1, 4])
@pytest.mark.parametrize("abreast", [False, True])
def test_a_flagged_matrix_is_abandoned_and_nobody_waits_for_it(resident, abreast):
    """The fast launch alone, whose verdict is then cleared by hand."""
    plan = Dataflow(Problem(1, 644), H100, fast=True, band=1 + abreast, tall=True, abreast=abreast, express=True).plan()
    clear = HostCall(lambda control: ctypes.memset(control, 0, 4 * 33), {"control": Address(Buffer.CONTROL)})
    factor = emulate(
        replace(plan, launches=(with_redo_apart(plan).launches[0], clear)), rbf(1, 644), resident=resident, blank=0
    )
    assert factor[0, 0, 0] > 0 and not factor[0, 512:, 512:].any()


def test_late_columns_never_start_on_a_matrix_that_is_hard_from_its_first_tile():
    """Every task has a block of its own from the start."""
    plan = Dataflow(Problem(1, 516), H100, fast=True, express=True).plan()
    clear = HostCall(lambda control: ctypes.memset(control, 0, 4 * 33), {"control": Address(Buffer.CONTROL)})
    factor = emulate(
        replace(plan, launches=(with_redo_apart(plan).launches[0], clear)), rbf(1, 516), resident=15, blank=0
    )
    assert factor[0, 0, 0] > 0 and not factor[0, 256:, 256:].any()


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_short_search_finds_nothing_kept_and_over_the_tolerance(pattern):
    _, worst, _ = worst_input.search(512, pattern, 30, seed=1)
    assert 0 < worst < 7 / 8


@pytest.mark.parametrize(("kind", "leading"), [("two-valued", 1), ("orthogonal", 0.1), ("projector", 1e-4)])
def test_terms_that_cancel_are_charged_for(kind, leading):
    outcome = worst_input.judge(AuditInputs(1, 512).coupled(kind, leading)[0].cpu())
    assert outcome.strong_pivots and outcome.share < outcome.charged + worst_input.DIAGONAL_ALLOWANCE


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("engine", "n", "options"),
    [
        *(("cuda", n, {"family": "dataflow", "express": n % 2, "tall": 0}) for n in (512, 517, 2048)),
        *((engine, 1024, {"family": "dataflow", "express": 1, "tall": 1}) for engine in ("cuda", "portable")),
        *(("cuda", n, {**ABREAST, "express": int(n == 1024)}) for n in (1024, 1540)),
        *((engine, 1024, {"family": "panels", "width": 256, "tall": 1}) for engine in ("triton", "cute")),
        ("cuda", 1024, {"family": "panels", "width": 256, "fitted": 0, "tall": 1}),
    ],
)
def test_designed_matrices_pass_on_every_fast_route(engine, n, options):
    designs = [*DESIGNS.values(), *(replace(ALIGNED, push=push / 10) for push in range(1, 10))]
    data = torch.stack([dense(1, n, device="cuda")[0], *(design.matrix(n) for design in designs)])
    factor = factor_on_gpu(built_plan(engine, len(data), n, options), data)
    assert judge(data, factor).share < 0.9
    assert stays_fast(factor)[0] and not stays_fast(factor)[2]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "spec", [spec for spec in BENCHMARKS if 512 <= spec["n"] <= 8192], ids=lambda spec: f"{spec['batch']}x{spec['n']}"
)
def test_the_ranked_inputs_stay_fast(spec):
    """test_large.py has the two larger sizes."""
    assert all(from_fast_pass(custom_kernel(generate_input(**spec))))


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "n"), [(16, 512), (4, 1024), (2, 2048), (1, 4096)])
def test_the_application_check_stays_fast_while_its_pivots_are_strong(batch, n):
    problem = make_problem(batch, n)
    for damping in (3e-2, 3e-3, 1e-3):
        assert all(from_fast_pass(custom_kernel(problem.gradient_and_fisher(problem.zero_weights(), damping)[1])))
