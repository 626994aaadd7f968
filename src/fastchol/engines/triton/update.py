"""The product over a lower trapezoid (see `Update`): wgmma on Hopper and tcgen05 on Blackwell, from one source.

Persistent blocks take the tiles that reach the lower triangle, row by row, so that the blocks of a wave share their
operands in L2. No block waits for another, and each entry is summed by one block in one order.
"""

from dataclasses import dataclass

from fastchol.engines.panels import TRUNCATION, Update
from fastchol.engines.triton.toolchain import DESCRIPTOR_BYTES, TritonKernel, device_function, matrix_types, tl
from fastchol.runtime.plan import INPUT, OUTPUT, Address, Buffer, Card, Launch

_MOST_RESIDENT = 3


@device_function
def load_diagonal(matrix: tl.tensor, n: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """These diagonal entries, and ones past the matrix's end."""
    return tl.load(matrix + indices * (n + 1), indices < n, 1.0)


@device_function
def scales_for(diagonal: tl.tensor) -> tl.tensor:
    """The powers of two that bring diagonal entries into [2^28, 2^30), applied to row and column alike."""
    exponent = (diagonal.to(tl.int32, bitcast=True) >> 23) & 255
    return ((205 - ((exponent + 1) >> 1)) << 23).to(tl.float32, bitcast=True)


@device_function
def diagonal_scales(matrix: tl.tensor, n: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """The same for these places on a matrix's diagonal."""
    return scales_for(load_diagonal(matrix, n, indices))


@device_function
def load_lower(matrix: tl.tensor, n: tl.tensor, rows: tl.tensor, columns: tl.tensor, POLICY: tl.constexpr) -> tl.tensor:
    """A tile with anything above the diagonal. Columns are masked in fours, which keeps the loads 16 bytes wide."""
    wanted = (rows < n)[:, None] & (columns < n)[None, :] & (columns[None, :] < (rows // 4 * 4 + 4)[:, None])
    return tl.load(matrix + rows[:, None] * n + columns[None, :], wanted, 0.0, eviction_policy=POLICY)


@device_function
def load_scaled(matrix: tl.tensor, n: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """A tile of the input, scaled. It is read once, so it should not push the operands out of L2."""
    tile = load_lower(matrix, n, rows, columns, "evict_first")
    return tile * diagonal_scales(matrix, n, rows)[:, None] * diagonal_scales(matrix, n, columns)[None, :]


@device_function
def column_halves(tile: tl.tensor) -> tl.tuple:
    """The left and the right half of a tile."""
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))


@device_function
def column_quarters(tile: tl.tensor) -> tl.tuple:
    """The same twice."""
    halves = column_halves(tile)
    return column_halves(halves[0]) + column_halves(halves[1])


@device_function
def trapezoid_corner(
    place: tl.tensor, first: tl.tensor, end: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """The first row and column of the tile at that place in one matrix's order."""
    across = (end.to(tl.int32) - first + COLUMNS - 1) // COLUMNS
    # Rows of tiles come in groups of COLUMNS // ROWS, each a tile longer than the last until they span the panel.
    length = tl.minimum((tl.sqrt(place // (COLUMNS // ROWS) * 2.0 + 1.0) + 0.5).to(tl.int32), across)
    place -= COLUMNS // ROWS * (length * (length - 1) // 2)
    return first + (length - 1) * COLUMNS + place // length * ROWS, first + place % length * COLUMNS


@device_function
def trapezoid_update(
    source: tl.tensor,
    target: tl.tensor,
    operands: tl.tensor,
    batch: tl.tensor,
    n: tl.tensor,
    padded: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    tiles: tl.tensor,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ENLARGED: tl.constexpr,
) -> None:
    """`tiles` is their number in one matrix. COLUMNS is a multiple of ROWS."""
    batch, plane, first, tiles = batch.to(tl.int32), padded.to(tl.int32), first.to(tl.int32), tiles.to(tl.int32)
    lefts = tl.make_tensor_descriptor(operands, [batch * PARTS * plane, plane], [padded, 1], [ROWS, DEPTH])
    rights = tl.make_tensor_descriptor(operands, [batch * PARTS * plane, plane], [padded, 1], [COLUMNS, DEPTH])
    for ticket in range(tl.program_id(0), batch * tiles, tl.num_programs(0)):
        member = ticket // tiles
        top, left = trapezoid_corner(ticket % tiles, first, end, ROWS, COLUMNS)
        rows, matrix, base = top + tl.arange(0, ROWS), source + member * n * n, member * PARTS * plane
        product = tl.full([ROWS, COLUMNS], 0, tl.float32)
        if PARTS == 1:
            for k in range(0, first, DEPTH):
                product = tl.dot(lefts.load([base + top, k]), rights.load([base + left, k]).T, product)
            # The registers cannot hold the input's tile beside the product.
            halves = column_halves(product)
            pieces = column_halves(halves[0]) + column_halves(halves[1])
        else:
            # Tensor cores truncate as they add, so every three steps (low·high, high·low, high·high) are added in
            # fp32. One `dot` a step keeps Blackwell's accumulator in tensor memory, which a chain of three does not.
            total = load_scaled(matrix, n, rows, left + tl.arange(0, COLUMNS))
            rest = product  # as in laps.cuh, so that a large entry loses no faint updates
            for step in range(0, 3 * (first // DEPTH)):
                depth, term = step // 3 * DEPTH, step % 3
                one = lefts.load([base + tl.where(term == 0, plane, 0) + top, depth])
                other = rights.load([base + tl.where(term == 1, plane, 0) + left, depth])
                product = tl.dot(one, other.T, product)
                if term == 2:
                    inexact = (product.to(tl.int32, bitcast=True) & 7) != 0
                    rest = tl.fma(product, tl.where(inexact, -ENLARGED, -1.0), rest)
                    product = tl.full([ROWS, COLUMNS], 0, tl.float32)
                    if depth % 1024 == 0:
                        whole = total + rest
                        total, rest = whole, rest + (total - whole)
            pieces = (total + rest,)
        for index in tl.static_range(len(pieces)):
            piece = pieces[index]
            columns = left + index * piece.shape[1] + tl.arange(0, piece.shape[1])
            if PARTS == 1:
                piece = load_scaled(matrix, n, rows, columns) - piece
            inside = (rows < n)[:, None] & (columns < end)[None, :]
            tl.store(target + member * n * n + rows[:, None] * n + columns[None, :], piece, inside)


@dataclass(frozen=True)
class UpdateTiling:
    """A block's tile, and how many steps of 64 in depth it has in flight."""

    rows: int
    columns: int
    warps: int
    stages: int
    staged_tile: bool = False  # on Blackwell, the input's tile changes layout through shared memory beside the stages
    depth: int = 64

    @property
    def shared_bytes(self) -> int:
        """What a block may use."""
        stage, tile = 2 * (self.rows + self.columns) * self.depth, 4 * self.rows * self.columns
        return self.stages * stage + self.staged_tile * tile + 1024

    def count(self, rows: int, columns: int) -> int:
        """How many tiles of such a trapezoid reach its lower triangle."""
        down, across = -(-rows // self.rows), -(-columns // self.columns)
        return down * across - self.columns // self.rows * across * (across - 1) // 2


def has_wide_products(card: Card) -> bool:
    """Whether `tl.dot` becomes wgmma or tcgen05. These cards also have the shared memory for large tiles."""
    return card.capability[0] in (9, 10, 11)


def wide_tiling(card: Card, parts: int) -> UpdateTiling:
    """The largest tiles, for a card that `has_wide_products`."""
    blackwell = card.capability[0] in (10, 11)
    if parts == 2:
        return UpdateTiling(128, 128, 8, 5 if blackwell else 6, staged_tile=blackwell)
    # Blackwell's tensor cores empty a stage in half the time.
    return UpdateTiling(128, 256, 8, 4 if blackwell else 3)


def _tiling_for(update: Update, card: Card) -> UpdateTiling:
    """In full precision, small tiles where wide ones would leave a quarter of the card idle."""
    wide = wide_tiling(card, update.parts)
    tiles = update.batch * wide.count(update.n - update.first, update.end - update.first)
    if update.parts == 1 or (has_wide_products(card) and 4 * tiles >= 3 * card.multiprocessors):
        return wide
    return UpdateTiling(64, 64, 4, 3 if wide.staged_tile or card.capability < (8, 0) else 4, wide.staged_tile)


def update_scratch_bytes(card: Card) -> int:
    """What an update needs in the workspace, just after the operands."""
    return _MOST_RESIDENT * card.multiprocessors * 2 * DESCRIPTOR_BYTES


def update_launch(update: Update, card: Card) -> Launch:
    """The launch for one update. Its `first` need only be a multiple of 64, and its `padded` of 32."""
    batch, n, parts, padded = update.batch, update.n, update.parts, update.padded
    tiling = _tiling_for(update, card)
    floats, length = matrix_types(update.aligned)
    kernel = TritonKernel(
        trapezoid_update,
        (floats, floats, "*fp16:16", "i64", length, "i64:32", "i64:64", length, "i64"),
        (
            ("PARTS", parts),
            ("ROWS", tiling.rows),
            ("COLUMNS", tiling.columns),
            ("DEPTH", tiling.depth),
            ("ENLARGED", TRUNCATION),
        ),
        tiling.warps,
        tiling.stages,
        tiling.shared_bytes,
        descriptors=2,
    )
    tiles = tiling.count(n - update.first, update.end - update.first)
    blocks = min(batch * tiles, min(card.shared_bytes // tiling.shared_bytes, _MOST_RESIDENT) * card.multiprocessors)
    scratch = Address(Buffer.WORKSPACE, update.operands.offset + 2 * batch * parts * padded * padded)
    sizes = {"batch": batch, "n": n, "padded": padded, "first": update.first, "end": update.end, "tiles": tiles}
    return kernel.launch(blocks, scratch, source=INPUT, target=OUTPUT, operands=update.operands, **sizes)
