"""Which kernel family serves a solve, an inverse or a backward pass."""

from dataclasses import replace

from fastchol.engines.base import Options, Problem
from fastchol.engines.configuration import Configuration, configure
from fastchol.engines.cuda.solve.definite import DefiniteConfiguration, definite_plan
from fastchol.engines.cuda.solve.strips import StripsConfiguration, strips_plan
from fastchol.engines.cuda.solve.sweeps import SOLVES, SYMMETRIC, line_count
from fastchol.engines.cuda.solve.threads import ThreadsConfiguration, threads_plan
from fastchol.engines.cuda.solve.tiles import TilesConfiguration, default_tiles, tiles_plan
from fastchol.engines.cuda.solve.vectors import VectorsConfiguration, vectors_plan
from fastchol.runtime.plan import Card, Plan

SOLVE_OPERATIONS = (*SOLVES, *SYMMETRIC, "triangular_inverse")


def _solve_families(problem: Problem, card: Card) -> list[Configuration]:
    """The default configuration of each family that can serve the problem, the quickest first."""
    n, lines = problem.n, line_count(problem)
    if n <= 16:
        return [ThreadsConfiguration()]
    if problem.operation == "spd_solve":
        return [DefiniteConfiguration()] if n <= 128 and lines <= 32 and problem.dtype == "float32" else []
    many = StripsConfiguration() if n <= 128 else default_tiles(problem, card)
    if problem.operation not in SOLVES or lines > 64:
        return [many]
    few = lines <= (8 if n <= 128 else 16)
    return [VectorsConfiguration(), many] if few else [many, VectorsConfiguration()]


class SolveEngine:
    """float32 and float64, any batch, n and number of right-hand sides, on Ampere and later."""

    def candidates(self, problem: Problem, card: Card) -> list[Options]:
        """The choices worth timing, the default first."""
        if problem.dtype not in ("float32", "float64") or card.capability < (8, 0) or line_count(problem) < 1:
            return []
        choices = _solve_families(problem, card)
        choices += [replace(each, band=each.band + 1) for each in choices if isinstance(each, TilesConfiguration)]
        return [choice.options() for choice in choices]

    def plan(self, problem: Problem, card: Card, options: Options) -> Plan:
        """The plan for a candidate, or for any other options of a family.

        A rule cannot tell the number of lines. So options with no family are for `tiles`, if that is the default.
        """
        families = _solve_families(problem, card)
        if "family" in options or not families:
            chosen = configure(options, *families)
        else:
            tiles = default_tiles(problem, card).changed_by(options)
            chosen = tiles if isinstance(families[0], TilesConfiguration) else families[0]
        if isinstance(chosen, TilesConfiguration):
            return tiles_plan(problem, card, chosen)
        plans = {"threads": threads_plan, "vectors": vectors_plan, "strips": strips_plan, "definite": definite_plan}
        return plans[chosen.family](problem, card)
