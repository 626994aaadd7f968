"""Every operation as passes through one lower triangular matrix. `view.cuh` and `sweep.cuh` have the same words."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

from fastchol.engines.base import Problem
from fastchol.engines.cuda.solve.flags import SolveFlags
from fastchol.runtime.plan import Address, Argument, Buffer, Launch, Layout, Plan

SOLVES = ("solve_triangular", "cholesky_solve", "spd_solve")
SYMMETRIC = ("cholesky_inverse", "cholesky_backward")


def real_bytes(problem: Problem) -> int:
    """The size of one entry."""
    return 8 if problem.dtype == "float64" else 4


def line_count(problem: Problem) -> int:
    """The right-hand sides of each matrix. An inverse or a gradient has n."""
    return problem.right_hand_sides if problem.operation in SOLVES else problem.n


@dataclass(frozen=True)
class View:
    """A batch of matrices by its strides, which count entries and may be negative."""

    origin: Address
    entry_bytes: int
    rows: int
    columns: int
    down: int
    across: int

    def transposed(self) -> Self:
        """Rows become columns."""
        return replace(self, rows=self.columns, columns=self.rows, down=self.across, across=self.down)

    def mirrored(self) -> Self:
        """The last column comes first."""
        return replace(self._moved((self.columns - 1) * self.across), across=-self.across)

    def turned(self) -> Self:
        """The last row and the last column come first, which makes an upper triangle a lower one."""
        return self.mirrored().transposed().mirrored().transposed()

    def from_matrix(self, first: int) -> Self:
        """Without the matrices before `first`."""
        return self._moved(first * self.rows * self.columns)

    def arguments(self, name: str) -> dict[str, Argument]:
        """The fields of the kernel's `View` of that name."""
        strides = {"member": self.rows * self.columns, "down": self.down, "across": self.across}
        return {f"{name}.origin": self.origin, **{f"{name}.{key}": value for key, value in strides.items()}}

    def _moved(self, entries: int) -> Self:
        return replace(self, origin=replace(self.origin, offset=self.origin.offset + entries * self.entry_bytes))


class Extent(IntEnum):
    """Which unknowns of a line a sweep is about."""

    WHOLE = 0
    FROM_DIAGONAL = 1  # the lines are those of the identity
    TO_DIAGONAL = 2  # the result is symmetric


@dataclass(frozen=True)
class Sweep:
    """Solves every row of `sides` with the lower triangle of `triangle`."""

    triangle: View
    sides: View
    result: View
    extent: Extent = Extent.WHOLE
    multiply: int = 0  # form so many halves of the product instead
    zeros: bool = False  # store those of FROM_DIAGONAL

    def from_matrix(self, first: int) -> Self:
        """Without the matrices before `first`."""
        views = {name: getattr(self, name).from_matrix(first) for name in ("triangle", "sides", "result")}
        return replace(self, **views)

    def arguments(self) -> dict[str, Argument]:
        """The fields of the kernel's `sweep`."""
        return {
            **self.sides.arguments("sweep.sides"),
            **self.result.arguments("sweep.result"),
            "sweep.n": self.result.columns,
            "sweep.lines": self.result.rows,
            "sweep.extent": int(self.extent),
            "sweep.multiply": self.multiply,
            "sweep.zeros": int(self.zeros),
        }


def _columns_of(problem: Problem, origin: Address, count: int, column_major: bool) -> View:
    """A matrix of n rows, with its columns as lines."""
    strides = (problem.n, 1) if column_major or count == 1 else (1, count)
    return View(origin, real_bytes(problem), count, problem.n, *strides)


def sides_and_result(problem: Problem) -> tuple[View, View]:
    """The second input and the output, with their columns as lines. Without a second input, the output twice."""
    flags, count = SolveFlags(*problem.flags), line_count(problem)
    result = _columns_of(
        problem, Address(Buffer.OUTPUT), count, flags.result_column_major or problem.operation in SYMMETRIC
    )
    if problem.operation.endswith("inverse"):
        result = result.turned() if flags.flipped and problem.operation == "triangular_inverse" else result
        return result, result
    return _columns_of(problem, Address(Buffer.INPUT, index=1), count, flags.sides_column_major), result


def is_unit(problem: Problem) -> bool:
    """Whether the diagonal counts as ones."""
    return SolveFlags(*problem.flags).unit and "triangular" in problem.operation


def sweeps_of(problem: Problem, product: bool = False) -> list[Sweep]:
    """With L the lower one of T and its transpose: sweeps go forward through L, or back through L'.

    With `product`, an inverse ends by multiplying the triangular inverse by its transpose, and not by a second solve.
    """
    flags = SolveFlags(*problem.flags)
    lower = _columns_of(problem, Address(Buffer.INPUT), problem.n, not flags.upper)
    back = lower.transposed().turned()
    sides, result = sides_and_result(problem)
    forward = flags.upper == flags.transposed
    if problem.operation == "solve_triangular":
        return [Sweep(lower, sides, result) if forward else Sweep(back, sides.mirrored(), result.mirrored())]
    if problem.operation == "triangular_inverse":
        triangle, result = (lower, result) if forward else (back, result.turned())
        return [Sweep(triangle, result, result, Extent.FROM_DIAGONAL, zeros=True)]
    if problem.operation in SOLVES:
        return [Sweep(lower, sides, result), Sweep(back, result.mirrored(), result.mirrored())]
    # The rest are inverse(L') M inverse(L) for a symmetric M, in place: the identity, or half the lower triangle of
    # L' G with its mirror image. The last sweep reads the one before it transposed, and needs only half of it.
    result = result.turned()
    across, last = result.transposed(), Sweep(back, result, result, Extent.TO_DIAGONAL)
    if problem.operation == "cholesky_inverse":
        last = replace(last, triangle=result, multiply=2) if product else last
        return [Sweep(back, across, across, Extent.FROM_DIAGONAL), last]
    return [Sweep(back, sides.turned(), result, Extent.TO_DIAGONAL, multiply=1), Sweep(back, across, across), last]


def plan_of(problem: Problem, family: str, launches: list[Launch], workspace_bytes: int = 0) -> Plan:
    """The launches, with the operation's inputs and outputs."""
    flags, shape = SolveFlags(*problem.flags), (problem.n, line_count(problem))
    inputs, outputs = [problem.matrices], [Layout(problem.batch, shape, problem.dtype, flags.result_column_major)]
    if not problem.operation.endswith("inverse"):
        inputs.append(Layout(problem.batch, shape, problem.dtype, flags.sides_column_major))
    if problem.operation == "spd_solve":
        outputs.append(Layout(problem.batch, (), "int32"))
    return Plan(f"{problem.operation}/{family}", tuple(launches), tuple(inputs), tuple(outputs), workspace_bytes)
