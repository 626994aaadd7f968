"""The plan of wide.cu, for 128 < n <= 256. Sizes here mirror the kernel's structs, which assert that they fit."""

from dataclasses import dataclass

from fastchol.engines.base import Problem
from fastchol.engines.configuration import Configuration
from fastchol.engines.cuda.cholesky.flags import FactorFlags
from fastchol.engines.cuda.kernels import cuda_kernel
from fastchol.runtime.plan import Card, Launch, Plan


@dataclass(frozen=True)
class WideConfiguration(Configuration):
    """The size of the matrices decides everything."""

    family = "wide"


def _wide_bytes(problem: Problem) -> int:
    """For each step: two Eliminations, two slots of a panel, the lower strips' operands, scales and a barrier."""
    upper = -(-problem.n // 32)
    return upper * (1024 * (8 + upper) + 144 + 2 * (16 if problem.rows_aligned else 1024))


def wide_fits(problem: Problem, card: Card) -> bool:
    """Whether it can serve the problem."""
    return problem.dtype == "float32" and 128 < problem.n <= 256 and _wide_bytes(problem) <= card.shared_bytes


def wide_wins(problem: Problem, card: Card) -> bool:
    """With blocks to spare, kernels that share out a matrix are about as quick, and one build serves every n."""
    return problem.batch * (4 if problem.n <= 224 else 2) > card.multiprocessors


def wide_plan(problem: Problem) -> Plan:
    """One block a matrix, one warp for every 16 rows."""
    flags, strips, shared = FactorFlags.of(problem), -(-problem.n // 16), _wide_bytes(problem)
    kernel = cuda_kernel(
        "cholesky_wide",
        "cholesky/wide.cu",
        UPPER=-(-strips // 2),
        RESIDENT=2 if strips <= 10 else 1,
        SHARED_BYTES=shared,
        ALIGNED=problem.rows_aligned,
        **flags.defines(),
    )
    launch = Launch(kernel, problem.batch, 32 * strips, shared, {**flags.arguments(), "n": problem.n})
    return Plan("wide", (launch,), *flags.layouts(problem))
