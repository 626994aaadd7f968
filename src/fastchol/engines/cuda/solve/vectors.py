"""The plan of vectors.cu, for a few right-hand sides. Sizes here mirror the kernel's structs."""

from dataclasses import dataclass

from fastchol.engines.base import Problem
from fastchol.engines.configuration import Configuration
from fastchol.engines.cuda.kernels import cuda_kernel
from fastchol.engines.cuda.solve.sweeps import is_unit, plan_of, real_bytes, sweeps_of
from fastchol.runtime.plan import Address, Buffer, Card, Launch, Plan

_WARPS = 4


@dataclass(frozen=True)
class VectorsConfiguration(Configuration):
    """The size of the problem decides everything."""

    family = "vectors"


def vectors_plan(problem: Problem, card: Card) -> Plan:
    """One launch up to n = 128. Beyond that, a short one first makes the mailbox blank."""
    sweeps, n, size = sweeps_of(problem), problem.n, real_bytes(problem)
    lines, squares = 1 if problem.right_hand_sides == 1 else 4, -(-n // 32)
    chains, links = problem.batch * -(-problem.right_hand_sides // lines), -(-squares // _WARPS)
    chained, warps = links > 1, min(squares, _WARPS)
    arguments = {
        **sweeps[0].triangle.arguments("triangle"),
        **sweeps[0].sides.arguments("sides"),
        **sweeps[-1].result.arguments("result"),
        "mailbox": Address(Buffer.WORKSPACE, 16),
        "tickets": Address(Buffer.WORKSPACE),
        "batch": problem.batch,
        "n": n,
        "lines": problem.right_hand_sides,
        "unit": int(is_unit(problem)),
        "sweeps": len(sweeps),
    }
    square_bytes, fixed_bytes = 32 * (32 * size + 16), 16 + size * lines * _WARPS * 32
    stages = 3 if size == 4 or not chained else min(2, (card.shared_bytes - fixed_bytes) // (_WARPS * square_bytes) - 1)
    shared = fixed_bytes + square_bytes * (_WARPS * (1 + stages) if chained else warps * (warps + 1) // 2)
    kernel = cuda_kernel(
        "solve_vectors", "solve/vectors.cu", LINES=lines, CHAINED=chained, STAGES=stages, DOUBLE=size == 8
    )
    if not chained:
        return plan_of(problem, "vectors", [Launch(kernel, chains, 32 * warps, shared, arguments)])
    if chains * links <= card.multiprocessors:
        shared = max(shared, card.shared_bytes // 2)  # so that no two links of a sweep share a multiprocessor
    count = 1 + -(-chains * len(sweeps) * lines * n * size // 16)
    blank = cuda_kernel("blank_mailbox", "solve/blank.cu")
    launches = [
        Launch(blank, -(-count // 256), 256, 0, {"words": Address(Buffer.WORKSPACE), "count": count}),
        Launch(kernel, chains * links * len(sweeps), 32 * (_WARPS + 1), shared, arguments),
    ]
    return plan_of(problem, "vectors", launches, 16 * count)
