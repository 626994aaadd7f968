"""The triangular update, less its tensor core instructions. See `Update` for what it computes.

Persistent clusters of two blocks take the lower tiles in turn. In each block a loader warp fills a ring of stages by
TMA: its own rows, and one of the two shared boxes, which it multicasts to both blocks. So a stage is refilled only when
both blocks have emptied it. Eight worker warps each end a tile with the sums of 16 rows in registers, and write them.
Clusters never wait for one another.

TMA weaves the operands' rows: row `4 * q + 2 * h + e` of each 16 lands in place `8 * h + 2 * q + e`. The two pairs of
sums that a lane gets in 16 columns are then four adjacent entries of the matrix, which it reads and writes at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fastchol.engines.cute.tiling import CuteTiling
from fastchol.engines.cute.tracer import CuteTracer
from fastchol.engines.panels import TRUNCATION


def woven(values: Sequence[Any]) -> list[Any]:
    """From a lane's order of sums to that of its rows' pieces, and back."""
    return [values[group + index] for group in range(0, len(values), 8) for index in (0, 1, 4, 5, 2, 3, 6, 7)]


class CuteTile(NamedTuple):
    """A block's half of a tile, as run-time values."""

    turn: Any  # how many tiles the block has had before
    matrix: Any
    top: Any
    left: Any


class CuteUpdate(ABC):
    """Traces the kernel. A subclass supplies the products."""

    ARGUMENTS = 10

    def __init__(self, dsl: CuteTracer, tiling: CuteTiling, aligned: bool) -> None:
        self.dsl, self.tiling, self.aligned = dsl, tiling, aligned
        self.cute, self.arch = dsl.cute, dsl.cute.arch

    @abstractmethod
    def prepare(self) -> None:
        """Sets up `emptied` and whatever else the products need. Every thread runs it, before the first barrier."""

    @abstractmethod
    def assist(self) -> None:
        """What the warp after the loader does."""

    @abstractmethod
    def strip_row(self) -> Any:
        """The first of this worker's 16 rows, among the block's 128."""

    @abstractmethod
    def strip_sums(self, tile: CuteTile, start: Sequence[Any]) -> Sequence[Any]:
        """A lane's sums in fast precision, and in full precision `start` less them.

        In woven order, entry i is in row `lane // 4 + i // 2 % 2 * 8` of the strip, and in column
        `i // 4 * 8 + lane % 4 * 2 + i % 2`.
        """

    def trace(self, source: Any, target: Any, operands: Any, maps: Any, *sizes: Any) -> None:
        """The kernel. `maps` has room for a tensor map for each block."""
        dsl, arch, tiling, cutlass = self.dsl, self.arch, self.tiling, self.dsl.cutlass
        self.source, self.target = source, target
        self.batch, self.n, self.first, self.end, self.padded, self.per_matrix = map(cutlass.Int32, sizes)
        self.steps = self.first // tiling.BOX_DEPTH
        self.block, self.lane = arch.block_idx()[0], arch.lane_idx()
        self.warp = arch.make_warp_uniform(arch.thread_idx()[0] // 32)
        self.rank = self.block % 2
        clusters = arch.grid_dim()[0] // 2
        self.turns = (self.batch * self.per_matrix - self.block // 2 + clusters - 1) // clusters

        self.ring = arch.get_dyn_smem(cutlass.Uint8, alignment=1024)
        self.filled = self.cute.recast_ptr(self.ring + (tiling.RING_BYTES + tiling.MAP_BYTES), dtype=cutlass.Int64)
        self.emptied = self.filled + tiling.stages
        self.init_barriers(self.filled, tiling.stages, arrivals=1)
        self.prepare()
        arch.mbarrier_init_fence()
        arch.sync_threads()
        arch.cluster_arrive()
        arch.cluster_wait()

        def work() -> None:
            arch.setmaxregister_increase(232)
            for tile in self.tiles():
                diagonals = self.load_diagonals(tile)
                if tiling.parts == 1:
                    sums = self.strip_sums(tile, ())
                    entries = self.read_strip(tile, diagonals)
                    self.write_strip(tile, (entry - term for entry, term in zip(entries, woven(sums), strict=True)))
                else:
                    # Small terms would be lost in a sum from zero, but not in what is left of the input.
                    start = woven(list(self.read_strip(tile, diagonals)))
                    self.write_strip(tile, iter(woven(self.strip_sums(tile, start))))

        def serve() -> None:
            arch.setmaxregister_decrease(40)
            with dsl.when(self.warp == tiling.WORKERS):
                self.run_loader(operands, maps + self.block * tiling.MAP_BYTES)
            with dsl.when(self.warp == tiling.WORKERS + 1):
                self.assist()

        cutlass.if_generate(self.warp < tiling.WORKERS, work, serve)

    def init_barriers(self, barriers: Any, count: int, arrivals: int) -> None:
        """One thread sets up `count` adjacent barriers."""
        with self.dsl.when(self.arch.thread_idx()[0] == 0):
            for index in range(count):
                self.arch.mbarrier_init(barriers + index, arrivals)

    def tiles(self) -> Iterator[CuteTile]:
        """A run-time loop over this block's tiles."""
        tiling, cutlass = self.tiling, self.dsl.cutlass
        across = (self.end - self.first + tiling.columns - 1) // tiling.columns

        def root(value: Any) -> Any:
            return cutlass.Int32(self.dsl.ptx("sqrt.approx.f32 $0, $1;", "f", value, results="f")[0])

        for turn in self.dsl.loop(self.turns):
            index = self.block // 2 + turn * (self.arch.grid_dim()[0] // 2)
            row, column = tiling.locate(index % self.per_matrix, across, cutlass.min, root)
            top = self.first + row * tiling.ROWS + self.rank * tiling.BOX_ROWS
            yield CuteTile(turn, index // self.per_matrix, top, self.first + column * tiling.columns)

    def ring_place(self, count: Any) -> tuple[Any, Any]:
        """The round and the stage of the ring's `count`-th use. Unsigned division is the cheaper one."""
        cutlass = self.dsl.cutlass
        rounds = cutlass.Int32(cutlass.Uint32(count) // cutlass.Uint32(self.tiling.stages))
        return rounds, count - rounds * self.tiling.stages

    def await_stage(self, barriers: Any, count: Any, lag: int = 0) -> Any:
        """Waits for the barrier of the ring's `count`-th use, or that of `lag` rounds before, and returns the stage."""
        rounds, stage = self.ring_place(count)
        self.arch.mbarrier_wait(barriers + stage, (rounds + lag) & 1)
        return stage

    def products(self, stage: Any) -> list[tuple[Any, Any]]:
        """The pairs of boxes to multiply, as pointers. Small terms go first, since tensor cores truncate."""
        tiling, cute = self.tiling, self.cute
        start = (self.ring + stage * tiling.stage_bytes).align(1024)

        def box(index: int) -> Any:
            return cute.recast_ptr(
                start + index * tiling.BOX_BYTES, cute.make_swizzle(3, 4, 3), self.dsl.cutlass.Float16
            )

        pairs = [(0, 1)] if tiling.parts == 1 else [(1, 2), (0, 3), (0, 2)]
        return [(box(left), box(right)) for left, right in pairs]

    def less_runs(
        self, start: Sequence[Any], first: Any, end: Any, sums_of: Callable[[Any], Iterable[Any]]
    ) -> list[Any]:
        """In full precision, `start` less the sums of each run of stages. See `TRUNCATION`.

        What a subtraction rounds off joins the next, so that a large entry loses no faint updates.
        """
        text = "{ .reg .b32 b; .reg .pred p; mov.b32 b, $1; and.b32 b, b, 7; setp.ne.u32 p, b, 0; "
        text += "selp.f32 $0, $2, 0fBF800000, p; }"
        entries, rests = (self.cute.make_rmem_tensor(len(start), self.dsl.cutlass.Float32) for _ in range(2))
        for index, entry in enumerate(start):
            entries[index], rests[index] = entry, 0.0
        for run in self.dsl.loop(first, end):
            for index, term in enumerate(sums_of(run)):
                change = rests[index] + term * self.dsl.ptx(text, "ff", term, -TRUNCATION, results="f")[0]
                whole = entries[index] + change
                entries[index], rests[index] = whole, change + (entries[index] - whole)
        return [entries[index] for index in range(len(start))]

    def byte_offset(self, matrix: Any, row: Any, column: Any) -> Any:
        """Of an entry of the input or the output."""
        return 4 * ((self.dsl.cutlass.Int64(matrix) * self.n + row) * self.n + column)

    # ---- The loader

    def make_tensor_map(self, operands: Any, place: Any) -> None:
        """Describes the operands to the TMA unit. Made here and not on the host, the launch needs only plain words."""
        dsl, tiling = self.dsl, self.tiling
        draft = self.ring.toint() + tiling.RING_BYTES
        dsl.ptx("st.shared.b32 [$0], 0;", "r", draft + 4 * self.lane)
        self.arch.sync_warp()

        def put(field: str, value: Any, dimension: int | None = None) -> None:
            bits, kind = (64, "l") if field in ("global_address", "global_stride") else (32, "r")
            text = f"tensormap.replace.tile.{field}.shared::cta.b1024.b{bits} [$0], "
            text += "" if dimension is None else f"{dimension}, "
            if isinstance(value, int):
                dsl.ptx(f"{text}{value};", "r", draft)
            else:
                dsl.ptx(f"{text}$1;", f"r{kind}", draft, value)

        pitch = 2 * dsl.cutlass.Int64(self.padded)
        # Along a row, then the rows of a group of 16 in woven order, then the groups of all planes.
        extents = (self.first, 2, 4, 2, self.batch * tiling.parts * (self.padded // 16))
        box = (tiling.BOX_DEPTH, 2, 4, 2, tiling.BOX_ROWS // 16)
        with dsl.when(self.lane == 0):
            put("global_address", operands)
            put("rank", len(box) - 1)
            for dimension in range(len(box)):
                put("global_dim", extents[dimension], dimension)
                put("box_dim", box[dimension], dimension)
                put("element_stride", 1, dimension)
            for dimension, rows in enumerate((1, 4, 2, 16)):
                put("global_stride", pitch * rows, dimension)
            put("elemtype", 6)  # fp16
            put("swizzle_mode", 3)  # 128 bytes
        self.arch.sync_warp()
        publish = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
        dsl.ptx(f"{publish} [$0], [$1], 128;", "lr", place, draft)
        dsl.ptx("fence.proxy.tensormap::generic.acquire.gpu [$0], 128;", "l", place)
        self.arch.cp_async_bulk_commit_group()  # the copy above is a bulk one underneath
        self.arch.cp_async_bulk_wait_group(0, read=True)
        self.arch.sync_warp()

    def run_loader(self, operands: Any, tensor_map: Any) -> None:
        """Fills the ring, running ahead into the next tile while the workers write."""
        dsl, tiling = self.dsl, self.tiling
        self.make_tensor_map(operands, tensor_map)
        copy = "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        places = "[$0], [$1, {$2, 0, 0, 0, $3}], [$4]"
        for tile in self.tiles():
            plane, matrix = self.padded // 16, tile.matrix * tiling.parts * (self.padded // 16)  # in groups of rows
            own = matrix + tile.top // 16
            shared = matrix + tile.left // 16 + self.rank * (tiling.BOX_ROWS // 16 if tiling.parts == 1 else plane)
            for step in dsl.loop(self.steps):
                stage = self.await_stage(self.emptied, tile.turn * self.steps + step, lag=1)
                start, filled = self.ring.toint() + stage * tiling.stage_bytes, self.filled + stage
                source = (tensor_map, step * tiling.BOX_DEPTH)
                with self.arch.elect_one():
                    self.arch.mbarrier_arrive_and_expect_tx(filled, tiling.stage_bytes)
                    box = start + (tiling.parts + self.rank) * tiling.BOX_BYTES
                    text = f"{copy}.multicast::cluster {places}, $5;"
                    dsl.ptx(text, "rlrrrh", box, *source, shared, filled.toint(), 0b11)
                    for part in range(tiling.parts):
                        box = start + part * tiling.BOX_BYTES
                        dsl.ptx(f"{copy} {places};", "rlrrr", box, *source, own + part * plane, filled.toint())
        # The block must outlive its partner's last arrivals on these barriers.
        for extra in range(tiling.stages):
            self.await_stage(self.emptied, self.turns * self.steps + extra, lag=1)

    # ---- The workers

    def row_end(self, row: Any) -> Any:
        """The column at which the update's part of a row ends."""
        cutlass = self.dsl.cutlass
        return cutlass.Int32(cutlass.select_(row < self.n, cutlass.min(row + 1, self.end), 0))

    def lane_rows(self, tile: CuteTile) -> list[Any]:
        """The two rows in which this lane has sums."""
        return [tile.top + self.strip_row() + self.lane // 8 * 4 + 2 * half + self.lane // 4 % 2 for half in range(2)]

    def load_diagonals(self, tile: CuteTile) -> list[Any]:
        """The bits of the input's diagonal at this lane's rows, and then at every 32nd of the tile's columns."""
        indices = [*self.lane_rows(tile), *(tile.left + c + self.lane for c in range(0, self.tiling.columns, 32))]
        inside = (self.dsl.cutlass.min(index, self.n - 1) for index in indices)
        places = (self.source + self.byte_offset(tile.matrix, index, index) for index in inside)
        return [self.dsl.ptx("ld.global.nc.b32 $0, [$1];", "l", place, results="r")[0] for place in places]

    def scale_for(self, bits: Any) -> Any:
        """The power of two that scales the row and column of this diagonal entry."""
        exponent = 205 - (((bits >> 23 & 255) + 1) >> 1)
        return self.dsl.ptx("mov.b32 $0, $1;", "r", exponent << 23, results="f")[0]

    def load_four(self, row: Any, room: Any, column: int) -> list[Any]:
        """Four floats, from `column` past the address `row`. Where rows are aligned, the first decides for all.

        Those at `room` or beyond are zeros: a register that is only sometimes written stays live for good, and spills.
        """
        if self.aligned:
            zeros = " ".join(f"mov.b32 ${index}, 0;" for index in range(4))
            load = f"ld.global.cs.v4.f32 {{$0, $1, $2, $3}}, [$4 + {4 * column}]"
            text = f"{{ .reg .pred p; {zeros} setp.gt.s32 p, $5, {column}; @p {load}; }}"
            return self.dsl.ptx(text, "lr", row, room, results="ffff")
        text = "{{ .reg .pred p; mov.b32 $0, 0; setp.gt.s32 p, $2, {}; @p ld.global.f32 $0, [$1 + {}]; }}"
        return [self.dsl.ptx(text.format(c, 4 * c), "lr", row, room, results="f")[0] for c in range(column, column + 4)]

    def store_four(self, row: Any, room: Any, column: int, values: Sequence[Any]) -> None:
        """The reverse of `load_four`. What an aligned store writes past `room` is above the diagonal."""
        guard = "{ .reg .pred p; setp.gt.s32 p, $1, "
        if self.aligned:
            text = f"{guard}{column}; @p st.global.v4.f32 [$0 + {4 * column}], {{$2, $3, $4, $5}}; }}"
            self.dsl.ptx(text, "lrffff", row, room, *values)
            return
        for c, value in enumerate(values, start=column):
            self.dsl.ptx(f"{guard}{c}; @p st.global.f32 [$0 + {4 * c}], $2; }}", "lrf", row, room, value)

    def lane_places(self, tile: CuteTile, matrices: Any) -> list[tuple[Any, Any]]:
        """For each of this lane's two rows, the address of its first entry, and the columns left from there."""
        column = tile.left + self.lane % 4 * 4
        return [
            (matrices + self.byte_offset(tile.matrix, row, column), self.row_end(row) - column)
            for row in self.lane_rows(tile)
        ]

    def read_strip(self, tile: CuteTile, diagonals: Sequence[Any]) -> Iterator[Any]:
        """This lane's entries of the scaled input: in each 16 columns, four of its first row and four of its second."""
        scales, places = [self.scale_for(bits) for bits in diagonals], self.lane_places(tile, self.source)
        mine = self.lane % 4 * 4
        for start in range(0, self.tiling.columns, 128):  # as many loads in flight as the registers hold
            groups = range(start, start + 128, 16)
            loaded = [[self.load_four(*place, group) for place in places] for group in groups]
            for group, entries in zip(groups, loaded, strict=True):
                across = [self.arch.shuffle_sync(scales[2 + group // 32], group % 32 + mine + c) for c in range(4)]
                yield from (entries[half][c] * scales[half] * across[c] for half in range(2) for c in range(4))

    def write_strip(self, tile: CuteTile, entries: Iterator[Any]) -> None:
        """Takes entries in that order, each only when it is about to be stored."""
        places = self.lane_places(tile, self.target)
        for group in range(0, self.tiling.columns, 16):
            for place in places:
                self.store_four(*place, group, [next(entries) for _ in range(4)])
