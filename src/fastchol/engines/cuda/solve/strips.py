"""The plan of strips.cu, for n <= 128 and many lines. Sizes here mirror the kernel's structs."""

from dataclasses import dataclass

from fastchol.engines.base import Problem
from fastchol.engines.configuration import Configuration
from fastchol.engines.cuda.kernels import cuda_kernel
from fastchol.engines.cuda.solve.sweeps import is_unit, line_count, plan_of, real_bytes, sweeps_of
from fastchol.runtime.plan import Argument, Card, Launch, Plan


@dataclass(frozen=True)
class StripsConfiguration(Configuration):
    """The size of the matrices decides everything."""

    family = "strips"


def operand_bytes(problem: Problem) -> int:
    """A fragment of T as a right operand."""
    return 2048 if problem.dtype == "float64" else 1536


def strips_plan(problem: Problem, card: Card) -> Plan:
    """One launch."""
    steps, double = 2 if problem.n <= 32 else 4 if problem.n <= 64 else 8, problem.dtype == "float64"
    shared = steps * (steps + 1) // 2 * operand_bytes(problem) + steps * 256 * real_bytes(problem)
    resident = ({2: 6, 4: 2, 8: 1} if double else {2: 12, 4: 4, 8: 2})[steps]  # the most that leave no spills
    kernel = cuda_kernel(
        "solve_strips", "solve/strips.cu", STEPS=steps, RESIDENT=resident, SHARED_BYTES=shared, DOUBLE=double
    )
    sweeps, parts = sweeps_of(problem), -(-line_count(problem) // (16 * steps))
    arguments: dict[str, Argument] = {}
    for index, sweep in enumerate((sweeps * 3)[:3]):
        fields = {**sweep.triangle.arguments("triangle"), **sweep.arguments()}
        fields["prepare"] = int(index == 0 or sweep.triangle != sweeps[0].triangle)
        arguments |= {f"passes[{index}].{name}": value for name, value in fields.items()}
    arguments |= {"count": len(sweeps), "unit": int(is_unit(problem)), "parts": parts}
    return plan_of(problem, "strips", [Launch(kernel, problem.batch * parts, 32 * steps, shared, arguments)])
