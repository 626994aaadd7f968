"""The plan of dataflow.cu, and its defaults. Sizes here mirror the kernel's structs, which assert that they fit."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Annotated

from fastchol.engines.base import Options, Problem
from fastchol.engines.configuration import Configuration
from fastchol.engines.cuda.cholesky.block import strip_bytes
from fastchol.engines.cuda.cholesky.flags import FactorFlags
from fastchol.engines.cuda.kernels import cuda_kernel
from fastchol.runtime.plan import Address, Buffer, Card, Launch, Layout, Plan

# Fast precision's residual can reach 2^-11 and somewhat more, and the leaderboard's tolerance grows with n.
FAST_FROM = 512
TALL_ARCHITECTURES = ("sm_90a", "sm_100a", "sm_103a")  # elsewhere a worker cannot take the helpers' registers
TILE = 128
STAMP_WORDS = 14
_PART_BYTES = 4096  # of a slab
_RING_BYTES = 120 << 10  # a longer ring would shrink L1, which holds the input loads that are in flight
_SLAB_RING_BYTES = 96 << 10  # with tensor memory, the ring is one of slabs and another of six steps of a diagonal tile
_SOLVE_RING_BYTES = 6 * 9 * 1024 + 512
_FOUR_PRODUCTS_BELOW = 384
_EXPRESS_BYTES = 36 * 1024
_SECOND_PASS_AT = 1024  # in shared memory
_RESIDENT_N, _RESIDENT_BYTES = 512, 182 * 1024
DIAGONAL_SLOTS = 44
_MOST_TILES_DISCARDED = 6  # in a row. Larger matrices gain nothing, and the last group would only end later.
# In the time of one tile product: a tile's load and solve, and what a block does while the chain passes one tile.
# Tall tasks hold the chain up more than single ones do, so they give way to hurried ones sooner.
_PRODUCTS_IN_A_SOLVE, _PRODUCTS_IN_A_STEP = 9, 5.5
_PRODUCTS_IN_A_TALL_STEP = (6, 7.5)  # by mma.sync or abreast, and by the quicker products
_ZERO_BYTES_IN_A_STEP = 190e3  # what an idle block writes while the chain passes one tile
_WRITERS_SHARE = 0.25  # of the blocks. More would fill the queues of memory, where the chain waits too.
_FIRST_PASS, _SECOND_PASS, _BOTH_PASSES = 1, 2, 3
_LEAST_STAGES, _LEAST_STAGES_FOR_EXPRESS = 2, 3


@dataclass(frozen=True, kw_only=True)
class DataflowConfiguration(Configuration):
    """What a rule may choose of the dataflow kernel."""

    family = "dataflow"
    fast: bool = False  # one guarded fp16 product, then a redo of the flagged matrices
    group: Annotated[int, range(1, 1 << 31)] = 1 << 30  # matrices whose tiles take turns
    band: Annotated[int, range(1, 2049)] = 1  # columns of tiles that go down the matrix together
    tall: bool = False  # in fast precision, tasks of two tiles, which share the column's operands
    abreast: bool = False  # with `tall` and `wgmma`, in one launch with wider bands: the two lie side by side instead
    express: bool = False  # shorten the pivot chain, at some cost in throughput
    resident: bool = False  # in fast precision at n = 512, with none of the above: a block takes a whole matrix
    tensor_memory: bool = False  # Blackwell's tcgen05 products. They have never run, so no default takes them.


@dataclass(frozen=True)
class Dataflow(DataflowConfiguration):
    """A configuration applied to one problem and card: any n, but meant for n > 128."""

    problem: Problem
    card: Card
    planes: bool = True  # panels also write their operands in plain rows, for an update that cannot read the slabs
    # For the precision `loose`: fast panels write their plane in e4m3, and find their updated entries here in fp16.
    updated: Address | None = None
    stamps: bool = False  # append a timeline to the workspace
    debug: tuple[tuple[str, int], ...] = ()  # further defines: see debug.cuh

    @property
    def tiles(self) -> int:
        """Tiles in a row."""
        return -(-self.problem.n // TILE)

    @property
    def label(self) -> str:
        """How the name of its plan ends."""
        return "tcgen05/" * self.tensor_memory + ("fast" if self.fast else "full")

    @property
    def joins(self) -> bool:
        """Whether one launch has the fast pass and the redo. That is slow to compile, and pays only on short calls."""
        return self.fast and self.express and not (self.tall or self.tensor_memory)

    def operand_bytes(self, fast: bool) -> int:
        """The factor as operands. See operands.cuh."""
        size = self.problem.entry_bytes
        below = self.tiles * (self.tiles - 1) // 2 * TILE * TILE * (2 if fast else size)
        return self.problem.batch * (below + (self.tiles - 1) * DIAGONAL_SLOTS * 256 * size)

    def shared_memory(self, tall: bool = False, offset: int = 0) -> tuple[int, int]:
        """The length of the ring, and the bytes that a block needs with it."""
        problem = self.problem
        mailboxes = 3072 + 768 * problem.entry_bytes
        fixed_bytes = offset + 8 * strip_bytes(problem) + mailboxes + _EXPRESS_BYTES * self.express
        stage_bytes = _PART_BYTES * problem.entry_bytes // 2 * (2 + tall)
        fixed_bytes += _SOLVE_RING_BYTES * self.tensor_memory
        ring_bytes = _SLAB_RING_BYTES if self.tensor_memory else _RING_BYTES
        stages = min(ring_bytes, self.card.shared_bytes - fixed_bytes) // stage_bytes
        return stages, stages * stage_bytes + fixed_bytes

    @property
    def notes_at(self) -> int:
        """Where the notes on each row of tiles start in the workspace, after the redo list."""
        return -(-self.problem.batch // 256) * 1024

    @property
    def operands_at(self) -> int:
        """Where the operands start in the workspace, after the notes."""
        of_floats = 4 if self.problem.n < _FOUR_PRODUCTS_BELOW else 4 * TILE
        note_bytes = 16 * TILE if self.problem.dtype == "float64" else of_floats
        return self.notes_at + -(-self.problem.batch * self.tiles * note_bytes // 1024) * 1024

    @property
    def workspace_bytes(self) -> int:
        """Sized for full precision, which a fast plan may need for every matrix. A timeline comes after it."""
        return self.operands_at + self.operand_bytes(fast=False)

    @property
    def control_words(self) -> int:
        """A header, a redo mark for each matrix, and counters for each row of tiles in each pass."""
        return 36 + self.problem.batch * (4 * self.tiles * (1 + self.joins) + 1)

    def calm_from(self, first: int) -> int:
        """The column of tiles from which the blocks keep up with the chain, in a launch that starts at `first`."""
        quick = self.tensor_memory or (has_warpgroups(self.problem, self.card) and not self.abreast)
        products = _PRODUCTS_IN_A_TALL_STEP[quick] if self.tall else _PRODUCTS_IN_A_STEP
        column, room = self.tiles, products * self.card.multiprocessors / self.problem.batch
        while column > first and (self.tiles - column + 1) * (column - 1 - first + _PRODUCTS_IN_A_SOLVE) <= room:
            column -= 1
        return column

    def paired_until(self, first: int) -> int:
        """Tall tasks would hold up a calm chain. A matrix that is calm throughout has them only by a rule's choice."""
        return self.calm_from(first) if self.calm_from(0) else self.tiles

    def tickets(self, first: int, end: int, redo: bool = False) -> int:
        """One matrix's tickets, blank ones too, for columns `first` to `end`. See schedule.cuh."""
        pairs = self.tall and self.fast and not redo
        abreast, until = pairs and self.abreast, self.paired_until(first) if pairs else 0
        count, left = 0, first
        while left < end:
            width, rows = 1 if abreast and left >= until else min(self.band, end - left), self.tiles - left
            count += rows * width
            if abreast:
                count -= max(rows - width - 2, 0) * (width // 2)
            elif left < until:
                count -= max(rows - width - 1, 0) // 2 * width
            left += width
        return count

    def late_columns(self, writers: int) -> int:
        """How many columns of tiles can leave their zeros to so many blocks, as the last tasks wait for the chain."""
        batch, tiles = self.problem.batch, self.tiles
        steps = min(math.sqrt(2 * self.card.multiprocessors / batch), tiles - 1)  # from the last ticket to the end
        room = _ZERO_BYTES_IN_A_STEP * steps * writers / (batch * TILE * TILE * self.problem.entry_bytes)
        return sum(count <= room for count in accumulate(range(tiles - 1, 0, -1)))

    def launch(
        self,
        panel: tuple[int, int] | None = None,
        planes_at: int = 0,
        redo: bool = False,
        shifts: Address | None = None,
    ) -> Launch:
        """Factors everything, or the columns of tiles in `panel`, whose `planes` then go to `planes_at`.

        If it `joins`, a whole fast pass is followed by its redo.
        With `redo`, only the matrices on the redo list. `shifts` has a number for each matrix, to add to its diagonal.
        """
        problem, card, flags = self.problem, self.card, FactorFlags.of(self.problem)
        first, end = panel or (0, self.tiles)
        fast = self.fast and not redo
        tall, double = self.tall and fast, problem.dtype == "float64"
        joined = self.joins and fast and panel is None
        stages, shared = self.shared_memory(tall)
        second_stages, second_shared = self.shared_memory(offset=_SECOND_PASS_AT) if joined else (0, 0)
        resident = self.resident and fast and panel is None
        shared = max(shared, second_shared, resident * _RESIDENT_BYTES)
        kernel = cuda_kernel(
            "cholesky_dataflow",
            "cholesky/dataflow.cu",
            DOUBLE=double,
            FAST=fast,
            REDO=redo,
            JOINED=joined,
            SHIFTED=shifts is not None,
            EXPRESS=self.express,
            TALL=tall and not self.abreast,
            ABREAST=tall and self.abreast,
            RESIDENT=resident,
            PANELS=panel is not None,
            PLANES=panel is not None and self.planes,
            EIGHT_BITS=self.updated is not None and panel is not None,
            WARPGROUPS=has_warpgroups(problem, card),
            TENSOR_MEMORY=self.tensor_memory,
            STAGES=stages,
            SECOND_STAGES=second_stages,
            FOUR_PRODUCTS=problem.n < _FOUR_PRODUCTS_BELOW and not fast and not double,
            STAMPS=self.stamps and not redo,
            SHARED_BYTES=shared,
            ALIGNED=problem.rows_aligned,
            IN_PLACE=flags.in_place,
            **flags.defines(),
            **dict(self.debug),
        )
        tickets = self.tickets(first, end, redo)
        blocks = min(problem.batch * tickets, card.multiprocessors)
        writers = math.ceil(_WRITERS_SHARE * blocks)
        group = math.ceil(self.group * _full_group(self.tiles)) if redo and self.group < problem.batch else self.group
        arguments = {
            **flags.arguments(),
            "diagonals": Address(Buffer.INPUT, index=int(flags.in_place)),
            "operands": Address(Buffer.WORKSPACE, self.operands_at),
            "redo_list": Address(Buffer.WORKSPACE),
            "notes": Address(Buffer.WORKSPACE, self.notes_at),
            "control": Address(Buffer.CONTROL),
            "planes": Address(Buffer.WORKSPACE, planes_at),
            "updated": self.updated or Address(Buffer.WORKSPACE),
            "shifts": shifts or Address(Buffer.WORKSPACE),
            "stamps": Address(Buffer.WORKSPACE, self.workspace_bytes),
            "batch": problem.batch,
            "n": problem.n,
            "group": 1 if resident else min(problem.batch, group),
            "band": self.band,
            "calm": self.calm_from(first),
            "paired": self.paired_until(first),
            "late": self.late_columns(writers),
            "writers": writers,
            "discarded": max(problem.batch - group, 0) if self.tiles <= _MOST_TILES_DISCARDED else 0,
            "first": first,
            "end": end,
            "tickets": tickets,
            "second_tickets": self.tickets(first, end, redo=True),
            "passes": _BOTH_PASSES if joined else _FIRST_PASS,
        }
        return Launch(kernel, blocks, 384, shared, arguments)

    def redo_launches(self) -> tuple[Launch, ...]:
        """What must end a plan whose launches are not joined: in fast precision, the redo of flagged matrices."""
        return (self.launch(redo=True),) if self.fast else ()

    def plan(self) -> Plan:
        """The whole factorization in one launch."""
        problem, flags = self.problem, FactorFlags.of(self.problem)
        inputs, outputs = flags.layouts(problem)
        return Plan(
            f"dataflow/{self.label}",
            (self.launch(),) if self.joins else (self.launch(), *self.redo_launches()),
            (*inputs, Layout(problem.batch, (problem.n,), problem.dtype)) if flags.in_place else inputs,
            outputs,
            self.workspace_bytes
            + (8 * STAMP_WORDS * self.problem.batch * self.tickets(0, self.tiles) if self.stamps else 0),
            self.control_words,
        )


def with_redo_apart(plan: Plan) -> Plan:
    """The same work for a plan in fast precision, with the redo as a last launch of its own."""
    *others, last = plan.launches
    if last.arguments["passes"] != _BOTH_PASSES:
        return plan
    apart = (replace(last, arguments={**last.arguments, "passes": each}) for each in (_FIRST_PASS, _SECOND_PASS))
    return replace(plan, launches=(*others, *apart))


def has_warpgroups(problem: Problem, card: Card) -> bool:
    """Whether tiles are multiplied by `wgmma`."""
    return card.capability == (9, 0) and not problem.portable and problem.dtype == "float32"


def _allows_fast(problem: Problem) -> bool:
    plain = problem.dtype == "float32" and not any(FactorFlags.of(problem))
    return problem.precision == "fast" and plain and problem.n >= FAST_FROM


def _allows_resident(problem: Problem, card: Card) -> bool:
    fits = problem.n == _RESIDENT_N and card.shared_bytes >= _RESIDENT_BYTES
    return _allows_fast(problem) and fits and problem.rows_aligned


def _allows_abreast(problem: Problem, card: Card) -> bool:
    """On unaligned rows the code would outgrow the registers and the instruction cache."""
    return has_warpgroups(problem, card) and problem.rows_aligned


def dataflow_fits(problem: Problem, card: Card) -> bool:
    """Not so for float64 on the cards with least shared memory, which are also those with no quick float64 units."""
    return Dataflow(problem, card).shared_memory()[0] >= _LEAST_STAGES


def _full_group(tiles: int) -> float:
    """A group in full precision, whose operands are twice the size, over one in fast. Small matrices would wait."""
    return 0.7 if tiles >= 6 else 1


def _default_band(tiles: int, group: int, tall: bool) -> int:
    """Wider as the operands of a group outgrow L2. A single column at a time keeps the pivot chain shortest."""
    if not tall:
        return 1 if tiles < 64 else 2 if tiles < 96 else 3
    return 1 if group * tiles**2 < 72**2 else 2 if tiles < 48 else 3 if tiles < 88 else 4


def default_dataflow(problem: Problem, card: Card) -> DataflowConfiguration:
    """What suits both a single launch and panels."""
    batch, tiles = problem.batch, -(-problem.n // TILE)
    column = batch * tiles  # tiles that can be at work in one step of the pivot chain
    # Enough matrices at once to keep every block busy, and few enough for their operands to stay in L2.
    fast = _allows_fast(problem)
    split = problem.dtype == "float32" and not fast
    share = _full_group(tiles) if split else 1
    group = -(-batch // max(1, round(column / (2 * share * card.multiprocessors))))
    # Tall tasks make products cheaper, but slow down a launch that waits for its pivot chain.
    load = column * tiles / card.multiprocessors
    least_loads = (22, 20, 20, 17) if has_warpgroups(problem, card) else (20, 20, 20, 14)  # by batch
    busy = tiles >= 8 and load >= least_loads[min(batch, 4) - 1]
    tall = fast and busy and card.architecture in TALL_ARCHITECTURES
    # The chain's tasks take three blocks a matrix; with more matrices than that suits, throughput decides.
    express = 4 * batch <= card.multiprocessors and column <= 1.5 * card.multiprocessors
    express &= not split or batch < 4 or load < 14  # full precision's products decide sooner
    band = _default_band(tiles, group, tall)
    # Whole matrices come in waves, and the last must not be too empty.
    resident = _allows_resident(problem, card) and batch >= 4 * (-batch % card.multiprocessors)
    return DataflowConfiguration(fast=fast, group=group, band=band, tall=tall, express=express, resident=resident)


def default_launch(problem: Problem, card: Card) -> DataflowConfiguration:
    """The configuration that a rule without options gets."""
    default, tiles = default_dataflow(problem, card), -(-problem.n // TILE)
    if default.tall and tiles >= 16 and _allows_abreast(problem, card):
        return replace(default, abreast=True, band=2 if tiles < 44 and default.band == 1 else 4)
    # Where nearly every task has a block at once, the chain's first few should not wait for the first column.
    few = problem.batch * tiles * (tiles + 1) / 2 <= 1.25 * card.multiprocessors
    return replace(default, band=3) if few and default.fast else default


def dataflow_for(problem: Problem, card: Card, chosen: DataflowConfiguration) -> Dataflow:
    """A rule covers many problems, so what it chooses holds only where the problem and the card allow it."""
    fast = chosen.fast and _allows_fast(problem)
    tall = chosen.tall and fast and card.architecture in TALL_ARCHITECTURES
    tensor_memory = chosen.tensor_memory and card.is_like_b200 and problem.dtype == "float32"
    plain = chosen.family == "dataflow" and not (tall or tensor_memory or chosen.express) and chosen.band == 1
    if fast and chosen.resident and plain and _allows_resident(problem, card):
        return Dataflow(problem, card, fast=True, group=chosen.group, resident=True)
    # With tensor memory, tall panels and tall unaligned tiles spill badly, except in the builds with express.
    crowded = tensor_memory and tall and (chosen.family == "panels" or not problem.rows_aligned)
    fits = Dataflow(problem, card, express=True).shared_memory()[0] >= _LEAST_STAGES_FOR_EXPRESS
    express = (chosen.express or crowded) and fits
    dataflow = Dataflow(problem, card, fast=fast, group=chosen.group, band=chosen.band, tall=tall, express=express)
    abreast = chosen.abreast and tall and chosen.family == "dataflow" and chosen.band > 1
    return replace(dataflow, tensor_memory=tensor_memory, abreast=abreast and _allows_abreast(problem, card))


def dataflow_from(problem: Problem, card: Card, options: Options) -> Dataflow:
    """The same for the default configuration with these changes."""
    return dataflow_for(problem, card, default_launch(problem, card).changed_by(options))
