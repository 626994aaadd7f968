"""Plans for the three families of CUDA kernels. Sizes here mirror the kernels' structs, which assert that they fit."""

from dataclasses import dataclass

from fastchol.engines.base import Problem
from fastchol.engines.cuda.sources import CUDA_SOURCES
from fastchol.runtime.compiler import CudaKernel
from fastchol.runtime.plan import Address, Buffer, Card, Launch, Plan

TILE = 128
STAMP_WORDS = 14
_SLAB_BYTES = 4096
_RING_BYTES = 120 << 10  # a longer ring would shrink L1, which holds the input loads that are in flight
_FOUR_PRODUCTS_BELOW = 384
_STASH_BYTES = 36 * 1024
_DIAGONAL_STEPS_BYTES = 44 * 1024
_MAILBOX_AND_BARRIER_BYTES = 512 + 4096
_MATRICES = (Address(Buffer.INPUT), Address(Buffer.OUTPUT))


def _cuda_kernel(name: str, problem: Problem, **defines: int) -> CudaKernel:
    defines["ALIGNED"] = problem.rows_aligned
    return CudaKernel(f"cholesky_{name}", f"{name}.cu", tuple((k, int(v)) for k, v in defines.items()), CUDA_SOURCES)


def _strip_bytes(problem: Problem) -> int:
    """Shared memory for each strip: a PivotBlock, a panel block and a Transposer."""
    return 3072 + 1024 + (16 if problem.rows_aligned else 1024)


def registers_plan(problem: Problem, card: Card) -> Plan:
    """For n <= 32: one lane a row."""
    batch, n, warps = problem.batch, problem.n, 4
    size = 8 if n <= 8 else 16 if n <= 16 else 32
    matrices = warps * 32 // size
    shared = 4 * matrices * size * (size + 5)
    resident = 4 if size == 16 else 0  # 0 leaves the registers to the assembler, whose choice spills at 16
    kernel = _cuda_kernel("registers", problem, SIZE=size, WARPS=warps, RESIDENT=resident, SHARED_BYTES=shared)
    if size == 32 and card.capability == (9, 0):
        shared = card.shared_bytes // 6 - 1024  # six blocks at a time stagger loads and stores best: 5% over seven
    return Plan("registers", (Launch(kernel, -(-batch // matrices), 32 * warps, shared, (*_MATRICES, batch, n)),))


def block_plan(problem: Problem, card: Card) -> Plan:
    """For n <= 128: one block a matrix, one warp for every 16 rows."""
    strips = -(-problem.n // 16)
    shared = strips * (_strip_bytes(problem) + 64)
    gathered = strips * (1024 * strips + 16)
    gather = not problem.rows_aligned and strips > 3 and shared + gathered <= card.shared_bytes
    shared += gather * gathered
    resident = {1: 16, 2: 10, 3: 6, 4: 5, 5: 3, 6: 2, 7: 2, 8: 2}[strips]  # the most that leave no spills
    kernel = _cuda_kernel(
        "block", problem, STRIPS=strips, RESIDENT=resident, GATHER=gather, FOUR_PRODUCTS=1, SHARED_BYTES=shared
    )
    return Plan("block", (Launch(kernel, problem.batch, 32 * strips, shared, (*_MATRICES, problem.n)),))


@dataclass(frozen=True)
class Dataflow:
    """The dataflow family for one problem: any n, but meant for n > 128."""

    problem: Problem
    card: Card
    fast: bool = False  # one guarded fp16 product, then a launch that redoes the flagged matrices
    group: int = 1 << 30  # matrices whose tiles take turns
    band: int = 1  # columns of tiles that go down the matrix together
    express: bool = False  # shorten the pivot chain, at some cost in throughput
    tall: bool = False  # in fast precision, tasks of two tiles, which share the column's operands
    stamps: bool = False  # append a timeline to the workspace
    debug: tuple[tuple[str, int], ...] = ()  # further defines: DELAYS, POLL_LIMIT

    @property
    def tiles(self) -> int:
        """Tiles along a side."""
        return -(-self.problem.n // TILE)

    def side_bytes(self, fast: bool) -> int:
        """The side copy, at the start of the workspace after the redo list."""
        below = self.tiles * (self.tiles - 1) // 2 * 8 * _SLAB_BYTES * (1 if fast else 2)
        return self.problem.batch * (below + (self.tiles - 1) * _DIAGONAL_STEPS_BYTES)

    @property
    def side_at(self) -> int:
        """Where the side copy starts in the workspace."""
        return -(-self.problem.batch // 256) * 1024

    @property
    def workspace_bytes(self) -> int:
        """Sized for full precision, which a fast plan may need for every matrix. A timeline comes after it."""
        return self.side_at + self.side_bytes(fast=False)

    @property
    def control_words(self) -> int:
        """A header, a redo mark for each matrix and counters for each row of tiles."""
        return 32 + self.problem.batch * (4 * self.tiles + 1)

    def tickets(self, first: int, end: int, redo: bool = False) -> int:
        """One matrix's tickets, blank ones too, for columns `first` to `end`. See schedule.cuh."""
        count = 0
        for left in range(first, end, self.band):
            width, rows = min(self.band, end - left), self.tiles - left
            pairs = max(rows - width - 1, 0) // 2 if self.tall and self.fast and not redo else 0
            count += (rows - pairs) * width
        return count

    def launch(self, panel: tuple[int, int] | None = None, operands_at: int = 0, redo: bool = False) -> Launch:
        """Factors everything, or the columns of tiles in `panel`, whose operands then also go to `operands_at`."""
        problem, card = self.problem, self.card
        first, end = panel or (0, self.tiles)
        fast = self.fast and not redo
        fixed_bytes = 8 * _strip_bytes(problem) + _MAILBOX_AND_BARRIER_BYTES + _STASH_BYTES * self.express
        tall = self.tall and fast
        stage_bytes = 2 * _SLAB_BYTES * (2 + tall)
        stages = min(_RING_BYTES, card.shared_bytes - fixed_bytes) // stage_bytes
        shared = stages * stage_bytes + fixed_bytes
        kernel = _cuda_kernel(
            "dataflow",
            problem,
            FAST=fast,
            REDO=redo,
            EXPRESS=self.express,
            TALL=tall,
            PANELS=panel is not None,
            WARPGROUPS=card.capability == (9, 0) and not problem.portable,
            STAGES=stages,
            FOUR_PRODUCTS=problem.n < _FOUR_PRODUCTS_BELOW and not fast,
            STAMPS=self.stamps and not redo,
            SHARED_BYTES=shared,
            **dict(self.debug),
        )
        side, redo_list, operands, stamps = (
            Address(Buffer.WORKSPACE, offset) for offset in (self.side_at, 0, operands_at, self.workspace_bytes)
        )
        places = (*_MATRICES, side, redo_list, Address(Buffer.CONTROL), operands, stamps)
        tickets = self.tickets(first, end, redo)
        numbers = (problem.batch, problem.n, min(problem.batch, self.group), self.band, first, end, tickets)
        blocks = min(problem.batch * tickets, card.multiprocessors)
        return Launch(kernel, blocks, 384, shared, (*places, *numbers))

    def redo_launches(self) -> tuple[Launch, ...]:
        """What must end a plan that used `launch`: in fast precision, the redo of flagged matrices."""
        return (self.launch(redo=True),) if self.fast else ()

    def plan(self) -> Plan:
        """The whole factorization in one launch."""
        return Plan(
            "dataflow/fast" if self.fast else "dataflow/full",
            (self.launch(), *self.redo_launches()),
            self.workspace_bytes
            + (8 * STAMP_WORDS * self.problem.batch * self.tickets(0, self.tiles) if self.stamps else 0),
            self.control_words,
        )
