"""The plan of info.cu. Its input is the factors, and its output one int32 for each."""

from dataclasses import dataclass
from typing import NamedTuple

from fastchol.engines.base import Options, Problem
from fastchol.engines.configuration import Configuration, configure
from fastchol.engines.cuda.kernels import cuda_kernel
from fastchol.runtime.plan import INPUT, OUTPUT, Card, Launch, Layout, Plan

_WARPS = 4


class InfoFlags(NamedTuple):
    """What a caller may ask of this operation."""

    amend: bool = False  # the output already holds a library's verdict, which stands unless an earlier entry failed


@dataclass(frozen=True)
class InfoConfiguration(Configuration):
    """One warp reads a matrix's diagonal, or one lane a tiny one's."""

    family = "diagonal"


class InfoEngine:
    """Real and complex factors in single and double precision, on any card."""

    def candidates(self, problem: Problem, card: Card) -> list[Options]:
        """The choices worth timing, the default first."""
        served = problem.dtype in ("float32", "float64", "complex64", "complex128")
        return [InfoConfiguration().options()] if served else []

    def plan(self, problem: Problem, card: Card, options: Options) -> Plan:
        """One launch."""
        configure(options, InfoConfiguration())
        lanes = 1 if problem.n <= 16 else 32
        kernel = cuda_kernel(
            "first_failed_pivot",
            "info/info.cu",
            DOUBLE=problem.dtype in ("float64", "complex128"),
            PARTS=2 if problem.dtype.startswith("complex") else 1,
            AMEND=InfoFlags(*problem.flags).amend,
            WARPS=_WARPS,
            LANES=lanes,
            BURST=4 if problem.n <= 128 else 32,
        )
        arguments = {"factors": INPUT, "info": OUTPUT, "batch": problem.batch, "n": problem.n}
        launch = Launch(kernel, -(-problem.batch * lanes // (32 * _WARPS)), 32 * _WARPS, 0, arguments)
        return Plan("info", (launch,), (problem.matrices,), (Layout(problem.batch, (), "int32"),))
