"""The plan of block.cu, for n <= 128. Sizes here mirror the kernel's structs, which assert that they fit."""

from dataclasses import dataclass

from fastchol.engines.base import Problem
from fastchol.engines.configuration import Configuration
from fastchol.engines.cuda.kernels import cuda_kernel
from fastchol.runtime.plan import INPUT, OUTPUT, Card, Launch, Plan


@dataclass(frozen=True)
class BlockConfiguration(Configuration):
    """The size of the matrices decides everything."""

    family = "block"


def strip_bytes(problem: Problem) -> int:
    """Shared memory for each strip: an Elimination, a slot of the panel and a Sorter."""
    return 3072 + 1024 + (16 if problem.rows_aligned else 1024)


def block_plan(problem: Problem, card: Card) -> Plan:
    """One block a matrix, one warp for every 16 rows."""
    strips = -(-problem.n // 16)
    shared = strips * (strip_bytes(problem) + 64)
    gathered = strips * (1024 * strips + 16)
    gather = not problem.rows_aligned and strips > 3 and shared + gathered <= card.shared_bytes
    shared += gather * gathered
    kernel = cuda_kernel(
        "cholesky_block",
        "cholesky/block.cu",
        STRIPS=strips,
        RESIDENT={1: 16, 2: 10, 3: 6, 4: 5, 5: 3, 6: 2, 7: 2, 8: 2}[strips],  # the most that leave no spills
        GATHER=gather,
        SHARED_BYTES=shared,
        ALIGNED=problem.rows_aligned,
    )
    launch = Launch(kernel, problem.batch, 32 * strips, shared, {"input": INPUT, "output": OUTPUT, "n": problem.n})
    return Plan("block", (launch,), (problem.matrices,), (problem.matrices,))
