"""The plan of threads.cu, for n <= 16: one thread a line."""

from dataclasses import dataclass

from fastchol.engines.base import Problem
from fastchol.engines.configuration import Configuration
from fastchol.engines.cuda.kernels import cuda_kernel
from fastchol.engines.cuda.solve.flags import SolveFlags
from fastchol.engines.cuda.solve.sweeps import SYMMETRIC, is_unit, line_count, plan_of, real_bytes, sides_and_result
from fastchol.runtime.plan import INPUT, Address, Buffer, Card, Launch, Plan

_TRIANGLES_BYTES = 40 << 10  # leaves room for several blocks, so that some load while others solve


@dataclass(frozen=True)
class ThreadsConfiguration(Configuration):
    """The size of the matrices decides everything."""

    family = "threads"


def threads_plan(problem: Problem, card: Card) -> Plan:
    """One launch."""
    flags, n, lines, size = SolveFlags(*problem.flags), problem.n, line_count(problem), real_bytes(problem)
    threads = 256 if n <= 4 else 128
    triangle_bytes = size * (n * (n + 1) // 2 | 1)
    matrices, parts = max(1, min(threads // lines, _TRIANGLES_BYTES // triangle_bytes)), -(-lines // threads)
    one_way, forward = "triangular" in problem.operation, flags.upper == flags.transposed
    factor, gradient = problem.operation == "spd_solve", problem.operation == "cholesky_backward"
    sides, result = sides_and_result(problem)
    arguments = {
        "triangles": INPUT,
        **sides.arguments("sides"),
        **result.arguments("result"),
        "info": Address(Buffer.OUTPUT, index=int(factor)),
        "batch": problem.batch,
        "lines": lines,
        "matrices": matrices,
        "parts": parts,
        "upper": int(flags.upper),
        "unit": int(is_unit(problem)),
        "forward": int(forward if one_way else not gradient),
        "backward": int(not (one_way and forward)),
        "identity": int(problem.operation.endswith("inverse")),
        "gradient": int(gradient),
        "symmetric": int(problem.operation in SYMMETRIC),
    }
    kernel = cuda_kernel("solve_threads", "solve/threads.cu", N=n, THREADS=threads, FACTOR=factor, DOUBLE=size == 8)
    shared = threads * size * (n | 1) + matrices * triangle_bytes
    launch = Launch(kernel, -(-problem.batch // matrices) * parts, threads, shared, arguments)
    return plan_of(problem, "threads", [launch])
