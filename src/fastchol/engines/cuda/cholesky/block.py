"""The plan of block.cu, for n <= 128. Sizes here mirror the kernel's structs, which assert that they fit."""

from dataclasses import dataclass

from fastchol.engines.base import Problem
from fastchol.engines.configuration import Configuration
from fastchol.engines.cuda.cholesky.flags import FactorFlags
from fastchol.engines.cuda.kernels import cuda_kernel
from fastchol.runtime.plan import Card, Launch, Plan

# By the number of strips, the most blocks on a multiprocessor that leave no spills. With four, a few words buy a sixth.
_RESIDENT = {"float32": (16, 10, 6, 6, 3, 2, 2, 2), "float64": (12, 6, 4, 2, 1, 1, 1, 1)}


@dataclass(frozen=True)
class BlockConfiguration(Configuration):
    """The size of the matrices decides everything."""

    family = "block"


def strip_bytes(problem: Problem) -> int:
    """Shared memory for each strip: an Elimination, a slot of the panel and a Sorter."""
    fragment = 256 * problem.entry_bytes
    return 2 * fragment + 1024 + fragment + (16 if problem.rows_aligned else fragment)


def block_plan(problem: Problem, card: Card) -> Plan:
    """One block a matrix, one warp for every 16 rows."""
    flags, warps = FactorFlags.of(problem), -(-problem.n // 16)
    # With a multiprocessor for each matrix, a smaller kernel would gain nothing for the time that it takes to compile.
    few = problem.batch <= card.multiprocessors
    strips = 8 if few else warps
    shared = strips * (strip_bytes(problem) + 16 * problem.entry_bytes)
    gathered = strips * (256 * problem.entry_bytes * strips + 16)
    gather = (
        not (problem.rows_aligned or flags.writes_columns) and strips > 3 and shared + gathered <= card.shared_bytes
    )
    shared += gather * gathered
    resident = _RESIDENT[problem.dtype][strips - 1]
    kernel = cuda_kernel(
        "cholesky_block",
        "cholesky/block.cu",
        DOUBLE=problem.dtype == "float64",
        STRIPS=strips,
        OR_FEWER=few,
        RESIDENT=min(resident, 4) if card.is_like_b200 and strips == 4 else resident,  # a fifth would spill there
        GATHER=gather,
        SHARED_BYTES=shared,
        ALIGNED=problem.rows_aligned,
        **flags.defines(),
    )
    arguments = {**flags.arguments(), "n": problem.n, "multiprocessors": card.multiprocessors}
    launch = Launch(kernel, problem.batch, 32 * warps, shared, arguments)
    return Plan("block", (launch,), *flags.layouts(problem))
