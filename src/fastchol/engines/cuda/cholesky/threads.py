"""The plan of threads.cu, for n <= 8: one thread a matrix."""

from dataclasses import dataclass

from fastchol.engines.base import Problem
from fastchol.engines.configuration import Configuration
from fastchol.engines.cuda.cholesky.flags import FactorFlags
from fastchol.engines.cuda.kernels import cuda_kernel
from fastchol.runtime.plan import Launch, Plan


@dataclass(frozen=True)
class ThreadsConfiguration(Configuration):
    """The size of the matrices decides everything."""

    family = "threads"


def threads_plan(problem: Problem) -> Plan:
    """One launch, in which each lane has at least 64 bytes in flight."""
    flags, matrix_bytes = FactorFlags.of(problem), problem.n**2 * problem.entry_bytes
    turns, warps = -(-64 // matrix_bytes), 4 if matrix_bytes <= 128 else 2
    matrices = 32 * warps * turns
    shared = matrices * (matrix_bytes + 16 * (matrix_bytes % 32 == 0))
    kernel = cuda_kernel(
        "cholesky_threads",
        "cholesky/threads.cu",
        DOUBLE=problem.dtype == "float64",
        SIZE=problem.n,
        TURNS=turns,
        WARPS=warps,
        SHARED_BYTES=shared,
        ALIGNED=problem.aligned,
        **flags.defines(),
    )
    arguments = {**flags.arguments(), "batch": problem.batch}
    launch = Launch(kernel, -(-problem.batch // matrices), 32 * warps, shared, arguments)
    return Plan("threads", (launch,), *flags.layouts(problem))
