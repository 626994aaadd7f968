"""The inline CUDA engine: which kernel family serves a problem, and with which settings."""

from fastchol.engines.base import Options, Problem
from fastchol.engines.cuda.plans import TILE, Dataflow, block_plan, registers_plan
from fastchol.runtime.plan import Card, Plan

# Rounding errors of single fp16 products can line up to 2^-10, which the leaderboard's tolerance covers from n = 410.
FAST_FROM = 512


def dataflow_options(problem: Problem, card: Card) -> dict[str, int | str]:
    """The dataflow kernel's default settings."""
    batch, n = problem.batch, problem.n
    tiles = -(-n // TILE)
    # Below this much work for each step of the pivot chain, full precision is as quick as a second launch.
    fast = problem.precision == "fast" and n >= FAST_FROM and (batch * tiles * tiles > 400 or tiles >= 12)
    # Enough matrices at once to keep every block busy, and few enough for their side copies to stay in L2.
    groups = max(1, round(batch * tiles / (2 * card.multiprocessors)))
    band = 2 if tiles >= 64 else 1
    return {"family": "dataflow", "fast": int(fast), "group": -(-batch // groups), "band": band}


def dataflow_from(problem: Problem, card: Card, options: Options) -> Dataflow:
    """Options may come from a table: they choose fast precision only where the problem allows it."""
    fast = bool(options.get("fast")) and problem.precision == "fast" and problem.n >= FAST_FROM
    return Dataflow(problem, card, fast, int(options.get("group", problem.batch)), int(options.get("band", 1)))


class CudaEngine:
    """float32, any batch and n, on Ampere and later."""

    def candidates(self, problem: Problem, card: Card) -> list[Options]:
        """The choices worth timing, the default first."""
        if problem.dtype != "float32" or card.capability < (8, 0):
            return []
        if problem.n <= 32:
            return [{"family": "registers", "lanes": lanes} for lanes in (32, 16)]
        if problem.n <= TILE:
            return [{"family": "block"}]
        default = dataflow_options(problem, card)
        changes: list[Options] = [{}, {"band": 2 * int(default["band"])}]
        if problem.precision == "fast" and problem.n >= FAST_FROM:
            changes.append({"fast": 1 - int(default["fast"])})
        if problem.batch > 16:
            changes.append({"group": -(-int(default["group"]) // 2)})
        return [{**default, **change} for change in changes]

    def plan(self, problem: Problem, card: Card, options: Options) -> Plan:
        """The plan for one of the candidates."""
        family = options.get("family")
        if family == "registers" and problem.n <= 32:
            return registers_plan(problem, int(options.get("lanes", 32)))
        if family == "block" and problem.n <= TILE:
            return block_plan(problem)
        if family == "dataflow":
            return dataflow_from(problem, card, options).plan()
        raise ValueError(f"the CUDA engine has no kernel family {family!r} for n = {problem.n}")
