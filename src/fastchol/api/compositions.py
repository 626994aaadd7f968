"""The operations that extend the factorization's plan. They ask dispatch for it, so they join its table from above."""

from fastchol.dispatch import OPERATIONS, choose_plan, find_route
from fastchol.engines.cuda.estimate.engine import EstimateEngine
from fastchol.engines.cuda.info.joined import JoinedEngine
from fastchol.engines.cuda.jitter.engine import JitterEngine
from fastchol.routes.table import FACTORIZATION

ESTIMATED = "cholesky_estimated"
JITTERED = "cholesky_jittered"
WITH_INFO = "cholesky_with_info"

OPERATIONS[ESTIMATED] = {"cuda": EstimateEngine(choose_plan)}
OPERATIONS[JITTERED] = {"cuda": JitterEngine(choose_plan)}
OPERATIONS[WITH_INFO] = {"cuda": JoinedEngine(find_route, ESTIMATED)}


def factorization_in(precision: str) -> str:
    """The operation that the API runs. Unlike the leaderboard's entry, it cannot know that a matrix suits "fast"."""
    return ESTIMATED if precision == "fast" else FACTORIZATION
