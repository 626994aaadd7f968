"""What the API may ask of the CUDA engine's factorization beyond a row-major factor. Any of it means full precision."""

from dataclasses import replace
from typing import NamedTuple

from fastchol.engines.base import Problem
from fastchol.runtime.plan import INPUT, OUTPUT, Address, Argument, Buffer, Layout


class FactorFlags(NamedTuple):
    """Either way round, it is the lower triangle that is read, and the lower factor that is written."""

    info: bool = False  # a second output has LAPACK's `info`, as int32
    reads_columns: bool = False  # the input is column-major
    writes_columns: bool = False
    in_place: bool = False  # the output may be the input; a plan may then take a copy of the diagonals as second input

    @staticmethod
    def of(problem: Problem) -> "FactorFlags":
        """Another operation that builds on the factorization has flags of its own, which mean nothing here."""
        return problem.flags if isinstance(problem.flags, FactorFlags) else FactorFlags()

    def defines(self) -> dict[str, int]:
        """The macros that every kernel family reads."""
        return {"INFO": self.info, "READS_COLUMNS": self.reads_columns, "WRITES_COLUMNS": self.writes_columns}

    def arguments(self) -> dict[str, Argument]:
        """The first three of every kernel family."""
        return {"input": INPUT, "output": OUTPUT, "info": Address(Buffer.OUTPUT, index=1) if self.info else OUTPUT}

    def layouts(self, problem: Problem) -> tuple[tuple[Layout, ...], tuple[Layout, ...]]:
        """A plan's inputs and outputs."""
        given, factors = (
            replace(problem.matrices, column_major=way) for way in (self.reads_columns, self.writes_columns)
        )
        return (given,), (factors, Layout(problem.batch, (), "int32"))[: 1 + self.info]
