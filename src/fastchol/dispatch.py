"""From a problem and a card to a plan. Pure: it needs no GPU and compiles nothing."""

from fastchol.engines.base import Engine, Problem
from fastchol.engines.cuda.engine import CudaEngine
from fastchol.runtime.plan import Card, Plan

LARGEST_N = 1 << 18
LARGEST_BATCH = (1 << 31) - 1

ENGINES: dict[str, Engine] = {"cuda": CudaEngine()}


def choose_plan(problem: Problem, card: Card) -> Plan:
    """The default plan for a problem with at least one entry."""
    if problem.n > LARGEST_N or problem.batch > LARGEST_BATCH:
        raise ValueError(
            f"expected n <= {LARGEST_N} and batch <= {LARGEST_BATCH}, got n = {problem.n} and batch = {problem.batch}"
        )
    for engine in ENGINES.values():
        if candidates := engine.candidates(problem, card):
            return engine.plan(problem, card, candidates[0])
    raise RuntimeError(f"no engine factors {problem.dtype} matrices of n = {problem.n} on {card.architecture}")
