"""The plan of definite.cu: `spd_solve` for 16 < n <= 128. Sizes here mirror the kernel's structs."""

from dataclasses import dataclass

from fastchol.engines.base import Problem
from fastchol.engines.configuration import Configuration
from fastchol.engines.cuda.kernels import cuda_kernel
from fastchol.engines.cuda.solve.sweeps import plan_of, sweeps_of
from fastchol.runtime.plan import Address, Buffer, Card, Launch, Plan


@dataclass(frozen=True)
class DefiniteConfiguration(Configuration):
    """The size of the matrices decides everything."""

    family = "definite"


def definite_plan(problem: Problem, card: Card) -> Plan:
    """One block a matrix, one warp for every 16 rows."""
    forward, squares = sweeps_of(problem)[0], -(-problem.n // 32)
    strips = 2 * squares
    shared = strips * (4096 + 64 + 64 * strips) + squares * (squares + 1) // 2 * 32 * 33 * 4
    resident = {2: 10, 4: 5, 6: 2, 8: 2}[strips]  # the most that leave no spills
    kernel = cuda_kernel(
        "solve_definite", "solve/definite.cu", STRIPS=strips, RESIDENT=resident, SHARED_BYTES=shared, DOUBLE=False
    )
    arguments = {
        **forward.triangle.arguments("matrices"),
        **forward.sides.arguments("sides"),
        **forward.result.arguments("result"),
        "info": Address(Buffer.OUTPUT, index=1),
        "n": problem.n,
        "lines": problem.right_hand_sides,
    }
    return plan_of(problem, "definite", [Launch(kernel, problem.batch, 32 * strips, shared, arguments)])
