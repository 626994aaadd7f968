"""The inline CUDA engine: which kernel family serves a problem, and with which settings."""

from fastchol.engines.base import Options, Problem
from fastchol.engines.cuda.plans import TILE, Dataflow, block_plan, registers_plan
from fastchol.runtime.plan import Card, Plan

# Fast precision's residual can reach 2^-11 and somewhat more, and the leaderboard's tolerance grows with n.
FAST_FROM = 512
EXPRESS_SHARED_BYTES = 160 << 10  # with less, its buffers would leave too short a ring
TALL_ARCHITECTURES = ("sm_90a", "sm_100a")  # elsewhere a worker cannot take the helpers' registers


def _default_band(tiles: int, group: int, tall: bool) -> int:
    """Wider as the side copies of a group outgrow L2. A single column at a time keeps the pivot chain shortest."""
    if not tall:
        return 1 if tiles < 64 else 2 if tiles < 96 else 3
    return 1 if group * tiles**2 < 72**2 else 2 if tiles < 48 else 3 if tiles < 136 else 4


def dataflow_options(problem: Problem, card: Card) -> dict[str, int | str]:
    """The dataflow kernel's default settings."""
    batch, tiles = problem.batch, -(-problem.n // TILE)
    column = batch * tiles  # tiles that can be at work in one step of the pivot chain
    # Enough matrices at once to keep every block busy, and few enough for their side copies to stay in L2.
    group = -(-batch // max(1, round(column / (2 * card.multiprocessors))))
    fast = problem.precision == "fast" and problem.n >= FAST_FROM
    # Tall tasks make products cheaper, but slow down a launch that waits for its pivot chain.
    busy = tiles >= 8 and column * tiles >= (14 if batch >= 4 else 20) * card.multiprocessors
    tall = fast and busy and card.architecture in TALL_ARCHITECTURES
    return {
        "family": "dataflow",
        "fast": int(fast),
        "group": group,
        "band": _default_band(tiles, group, tall),
        "tall": int(tall),
        # The chain's tasks take three blocks a matrix; with more matrices than that suits, throughput decides.
        "express": int(4 * batch <= card.multiprocessors and column <= 1.5 * card.multiprocessors),
    }


def dataflow_from(problem: Problem, card: Card, options: Options) -> Dataflow:
    """Options may come from a table: they choose fast precision only where the problem allows it."""
    chosen = {**dataflow_options(problem, card), **options}
    fast = bool(chosen["fast"]) and problem.precision == "fast" and problem.n >= FAST_FROM
    group, band = int(chosen["group"]), int(chosen["band"])
    if group < 1 or band < 1:
        raise ValueError(f"expected a group and a band of at least 1, got {group} and {band}")
    express = bool(chosen["express"]) and card.shared_bytes >= EXPRESS_SHARED_BYTES
    tall = bool(chosen["tall"]) and fast and card.architecture in TALL_ARCHITECTURES
    return Dataflow(problem, card, fast, group, band, express, tall)


class CudaEngine:
    """float32, any batch and n, on Ampere and later."""

    def candidates(self, problem: Problem, card: Card) -> list[Options]:
        """The choices worth timing, the default first."""
        if problem.dtype != "float32" or card.capability < (8, 0):
            return []
        if problem.n <= 32:
            return [{"family": "registers"}]
        if problem.n <= TILE:
            return [{"family": "block"}]
        default = dataflow_options(problem, card)
        changes: list[Options] = [{}, {"express": 1 - int(default["express"])}, {"band": int(default["band"]) + 1}]
        if problem.precision == "fast" and problem.n >= FAST_FROM:
            changes.append({"fast": 1 - int(default["fast"])})
            if card.architecture in TALL_ARCHITECTURES and problem.n > 4 * TILE:
                changes.append({"tall": 1 - int(default["tall"])})
        if problem.batch > 16:
            changes.append({"group": -(-int(default["group"]) // 2)})
        return [{**default, **change} for change in changes]

    def plan(self, problem: Problem, card: Card, options: Options) -> Plan:
        """The plan for one of the candidates."""
        family = options.get("family")
        if family == "registers" and problem.n <= 32:
            return registers_plan(problem, card)
        if family == "block" and problem.n <= TILE:
            return block_plan(problem, card)
        if family == "dataflow":
            return dataflow_from(problem, card, options).plan()
        raise ValueError(f"the CUDA engine has no kernel family {family!r} for n = {problem.n}")
