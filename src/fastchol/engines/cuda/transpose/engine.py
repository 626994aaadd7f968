"""The plan of transpose.cu."""

from dataclasses import dataclass
from typing import NamedTuple

from fastchol.engines.base import Options, Problem
from fastchol.engines.configuration import Configuration, configure
from fastchol.engines.cuda.kernels import cuda_kernel
from fastchol.runtime.plan import INPUT, OUTPUT, Address, Buffer, Card, Launch, Layout, Plan

_WARPS = 4
_GATHER_UP_TO = 20  # beyond, a square of 32 rows is full enough


class TransposeFlags(NamedTuple):
    """By default the output's lower triangle is the input's upper one, and the rest of it may be left unwritten."""

    factor: bool = False  # instead the output is all of a lower factor, column-major, and a second one is its `info`


@dataclass(frozen=True)
class TransposeConfiguration(Configuration):
    """The size of the matrices decides everything."""

    family = "squares"


class TransposeEngine:
    """float32 and float64, on any card."""

    def candidates(self, problem: Problem, card: Card) -> list[Options]:
        """The choices worth timing, the default first."""
        served = problem.dtype in ("float32", "float64")
        return [TransposeConfiguration().options()] if served else []

    def plan(self, problem: Problem, card: Card, options: Options) -> Plan:
        """One launch."""
        configure(options, TransposeConfiguration())
        batch, n, factor = problem.batch, problem.n, TransposeFlags(*problem.flags).factor
        double, gather = problem.dtype == "float64", n <= _GATHER_UP_TO
        kernel = cuda_kernel(
            "transpose_triangle", "transpose/transpose.cu", DOUBLE=double, FACTOR=factor, GATHER=gather, WARPS=_WARPS
        )
        readers, movers = (
            (-(-batch // 32), -(-batch * n * n // 1024)) if gather else (batch, batch * (-(-n // 32)) ** 2)
        )
        shared = 0 if gather else _WARPS * 32 * 33 * (8 if double else 4)
        info = Address(Buffer.OUTPUT, index=int(factor))
        arguments = {"input": INPUT, "output": OUTPUT, "info": info, "batch": batch, "n": n}
        launch = Launch(kernel, -(-(factor * readers + movers) // _WARPS), 32 * _WARPS, shared, arguments)
        outputs = (Layout(batch, (n, n), problem.dtype, column_major=True), Layout(batch, (), "int32"))
        return Plan("transpose", (launch,), (problem.matrices,), outputs if factor else (problem.matrices,))
