"""What the API runs for `precision="fast"`: the factorization's own plan, with the estimate put before its redo."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from fastchol.engines.base import Options, Problem
from fastchol.engines.configuration import Configuration, configure
from fastchol.engines.cuda.cholesky.dataflow import with_redo_apart
from fastchol.engines.cuda.kernels import cuda_kernel
from fastchol.routes.table import FACTORIZATION
from fastchol.runtime.plan import INPUT, OUTPUT, Address, Buffer, Card, Launch, Plan

# Both limits are described in arguments.cuh. They leave room for chance above what the leaderboard's inputs reach.
ROW_LIMIT = 32.0  # those reach 22
SPECTRUM_LIMIT = 56.0  # and 42
_TILE = 128
_INVERSE_BYTES = 4 * _TILE * _TILE
_UNKNOWNS_BYTES = 3 * 2048  # of a tile: both sweeps, and the solutions
_INVERSES_SHARED_BYTES = 4 * _TILE * (_TILE + 5)
_SWEEP_SHARED_BYTES = 40 * 1024 + 8


@dataclass(frozen=True)
class EstimateConfiguration(Configuration):
    """The factorization follows its own rules."""

    family = "estimate"
    fast: bool = False  # or else full precision, which needs no estimate


def fast_pays(problem: Problem) -> bool:
    """Whether it saves more than the estimate costs.

    The saving grows as batch·n³. The estimate reads the factors twice, as batch·n², along a chain as long as n.
    """
    return problem.n >= 2048 and problem.batch * problem.n**2 >= 6144**2


def with_estimate(
    plan: Plan, problem: Problem, row_limit: float = ROW_LIMIT, spectrum_limit: float = SPECTRUM_LIMIT
) -> Plan:
    """For a plan in fast precision, which ends with the dataflow kernel's redo."""
    *factoring, redo = with_redo_apart(plan).launches
    tiles = problem.batch * -(-problem.n // _TILE)
    inverses_at = -(-plan.workspace_bytes // 256) * 256
    unknowns_at = inverses_at + tiles * _INVERSE_BYTES
    tickets_at = unknowns_at + tiles * _UNKNOWNS_BYTES
    arguments = {
        "input": INPUT,
        "factors": OUTPUT,
        "inverses": Address(Buffer.WORKSPACE, inverses_at),
        "unknowns": Address(Buffer.WORKSPACE, unknowns_at),
        "tickets": Address(Buffer.WORKSPACE, tickets_at),
        **{name: redo.arguments[name] for name in ("control", "redo_list", "batch", "n")},
        "row_limit": row_limit,
        "spectrum_limit": spectrum_limit,
    }
    inverses = Launch(
        cuda_kernel("invert_tiles", "estimate/inverses.cu"), tiles, _TILE, _INVERSES_SHARED_BYTES, arguments
    )
    kernels = (
        cuda_kernel("estimate_sweep", "estimate/sweep.cu", BACKWARD=backward, ALIGNED=problem.n % 4 == 0)
        for backward in (False, True)
    )
    sweeps = (Launch(kernel, tiles, 256, _SWEEP_SHARED_BYTES, arguments) for kernel in kernels)
    verdict = Launch(cuda_kernel("judge_solutions", "estimate/verdict.cu"), problem.batch, 1024, 8192, arguments)
    return replace(plan, launches=(*factoring, inverses, *sweeps, verdict, redo), workspace_bytes=tickets_at + 8)


@dataclass(frozen=True)
class EstimateEngine:
    """Serves whatever can be factored. `choose_plan` is dispatch's, which engines cannot import."""

    choose_plan: Callable[[Problem, Card], Plan]

    def candidates(self, problem: Problem, card: Card) -> list[Options]:
        """The choices worth timing, the default first."""
        return [EstimateConfiguration(fast=fast).options() for fast in (fast_pays(problem), not fast_pays(problem))]

    def plan(self, problem: Problem, card: Card, options: Options) -> Plan:
        """A route that has no fast precision for the problem answers in full precision, and is left as it is."""
        chosen = configure(options, EstimateConfiguration(fast=fast_pays(problem)))
        precision = "fast" if chosen.fast else "full"
        plan = self.choose_plan(replace(problem, operation=FACTORIZATION, precision=precision), card)
        return with_estimate(plan, problem) if plan.name.endswith("/fast") else plan
