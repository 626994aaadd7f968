"""The precision `loose`: the panel route with 8-bit operands in its updates, for the leaderboard's largest matrices.

The residual is a few percent, which only that contest's tolerance admits. No bound on it is proved. Instead a matrix
is redone in full precision unless it suits in three ways:

- The earlier panels add only weak correlations, so that no one entry can have a large error. The update checks that.
- Its norm is far above its diagonal, so that a row needs a great many such errors to miss the tolerance.
- The residual, computed for every row in a sample of the columns, is within the tolerance.
"""

from dataclasses import dataclass, replace

from fastchol.engines.base import Problem
from fastchol.engines.cuda.cholesky.dataflow import DIAGONAL_SLOTS, TILE, Dataflow, dataflow_for, default_dataflow
from fastchol.engines.panels import Update, panels_plan
from fastchol.engines.triton.toolchain import TritonKernel, device_function, matrix_types, tl
from fastchol.engines.triton.update import (
    column_quarters,
    diagonal_scales,
    has_wide_products,
    load_diagonal,
    load_lower,
    scales_for,
    trapezoid_corner,
    update_scratch_bytes,
    wide_tiling,
)
from fastchol.engines.widths import UpdateRates, fitted_widths
from fastchol.runtime.plan import INPUT, OUTPUT, Address, Buffer, Card, Launch, Plan

LOOSE_FROM = 20480  # the tolerance admits it from 16384, but there fast precision is quicker on an H100
_SAMPLES = 128
_REDO_COUNT_AT, _REDO_MARKS_AT = 32, 128  # in the control words: see protocol.cuh


@dataclass(frozen=True)
class LooseLimits:
    """What suits. The ranked inputs have correlations under 1/20, and a norm 0.8·√n times their diagonal."""

    tolerance: float  # of the residual's sum along a row, as a share of the norm
    spread: int  # the norm must be so many times any diagonal entry
    weak: int = 16  # the earlier panels may add a correlation of up to 1 / weak


@device_function
def in_product_units(diagonal: tl.tensor) -> tl.tensor:
    """Diagonal entries once they are scaled, in the units of a product of 8-bit operands."""
    scales = scales_for(diagonal) * (1 / 128)
    return diagonal * scales * scales


@device_function
def loose_update(
    source: tl.tensor,
    target: tl.tensor,
    operands: tl.tensor,
    batch: tl.tensor,
    n: tl.tensor,
    padded: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    tiles: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WEAK: tl.constexpr,
) -> None:
    """`trapezoid_update` on operands in e4m3, divided by 128. Memory sets much of its pace, so `target` is in fp16: for
    each matrix the panel's whole tiles from row `first` on, divided by 2^15.

    A product that makes a correlation of more than 1 / WEAK becomes NaN. That reaches a pivot, which asks for the redo.
    """
    batch, plane, first, tiles = batch.to(tl.int32), padded.to(tl.int32), first.to(tl.int32), tiles.to(tl.int32)
    width = (end.to(tl.int32) - first + 127) // 128 * 128
    lefts = tl.make_tensor_descriptor(operands, [batch * plane, plane], [padded, 1], [ROWS, 128])
    rights = tl.make_tensor_descriptor(operands, [batch * plane, plane], [padded, 1], [COLUMNS, 128])
    for ticket in range(tl.program_id(0), batch * tiles, tl.num_programs(0)):
        member = ticket // tiles
        top, left = trapezoid_corner(ticket % tiles, first, end, ROWS, COLUMNS)
        rows, matrix, base = top + tl.arange(0, ROWS), source + member * n * n, member * plane
        # The diagonal's entries lie far apart, so they are fetched while the product runs.
        down = load_diagonal(matrix, n, rows)[:, None]
        across = load_diagonal(matrix, n, left + tl.arange(0, COLUMNS))[None, :]
        product = tl.full([ROWS, COLUMNS], 0, tl.float32)
        for k in range(0, first, 128):
            product = tl.dot(lefts.load([base + top, k]), rights.load([base + left, k]).T, product)
        pieces, diagonals = column_quarters(product), column_quarters(across)
        lines = target + (member * (padded - first) + rows - first)[:, None] * width
        limits, row_scales = in_product_units(down) * (1 / (WEAK * WEAK)), scales_for(down) * (1 / 32768)
        for index in tl.static_range(len(pieces)):
            piece = pieces[index]
            columns = left + index * piece.shape[1] + tl.arange(0, piece.shape[1])
            strong = piece * piece > limits * in_product_units(diagonals[index])
            piece = tl.where(strong & (columns[None, :] < rows[:, None]), float("nan"), piece)
            given = load_lower(matrix, n, rows, columns, "evict_first") * scales_for(diagonals[index]) * row_scales
            piece = given - piece * (128 * 128 / 32768)
            tl.store(lines + (columns - first)[None, :], piece.to(tl.float16), (columns - first < width)[None, :])


@device_function
def sampled_rows(numbers: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """One of every `stride` rows, at places that follow no period. The last few may lie past the matrix's end."""
    return numbers * stride + (numbers * numbers * 7919 + numbers * 104729) // 64 % stride


@device_function
def slab_order(places: tl.tensor) -> tl.tensor:
    """The rows, or the columns, at these places in the dataflow kernel's slabs. See fragment.cuh and operand.cuh."""
    return places // 16 * 16 + places % 8 // 2 * 4 + places // 8 % 2 * 2 + places % 2


@device_function
def loose_gather(
    source: tl.tensor, factor: tl.tensor, samples: tl.tensor, n: tl.tensor, padded: tl.tensor, SAMPLES: tl.constexpr
) -> None:
    """A block copies one sampled row of the factor, scaled, to fp16, with its columns in the order of the slabs.

    Every 64 columns of all the samples lie together.
    """
    block = tl.program_id(0)
    row, at = sampled_rows(block % SAMPLES, (n + SAMPLES - 1) // SAMPLES), block // SAMPLES * n * n
    scale = diagonal_scales(source + at, n, row)
    for k in range(0, padded, 4096):
        places = k + tl.arange(0, 4096)
        columns = slab_order(places)
        entries = tl.load(factor + at + row * n + columns, (columns < n) & (row < n), 0.0)
        piece = block // SAMPLES * (padded // 64) + places // 64
        tl.store(
            samples + (piece * SAMPLES + block % SAMPLES) * 64 + places % 64,
            (entries * scale).to(tl.float16),
            places < padded,
        )


@device_function
def loose_check(
    source: tl.tensor,
    factor: tl.tensor,
    samples: tl.tensor,
    slabs: tl.tensor,
    redo_list: tl.tensor,
    redo_count: tl.tensor,
    redo_marks: tl.tensor,
    n: tl.tensor,
    padded: tl.tensor,
    tolerance: tl.tensor,
    SAMPLES: tl.constexpr,
    DIAGONAL: tl.constexpr,
    SPREAD: tl.constexpr,
) -> None:
    """A block takes a row of tiles, the longest first, and estimates the residual's sum along each row.

    That must be at most `tolerance` times the matrix's norm, and the norm at least SPREAD times the diagonal entry.
    Sums are in the units of the last row once it is scaled, whose own sum is the lower bound on the norm.

    Left of the diagonal tile it reads the factor from the slabs, which hold the same values in half the bytes. They lie
    as in operands.cuh, where a diagonal tile takes the room of DIAGONAL entries.
    """
    tiles = (padded // 128).to(tl.int32)
    member, top = tl.program_id(0) // tiles, 128 * (tiles - 1 - tl.program_id(0) % tiles)
    matrix, lower, stride = source + member * n * n, factor + member * n * n, (n + SAMPLES - 1) // SAMPLES
    unit, sums = diagonal_scales(matrix, n, n - 1), tl.full([4096], 0, tl.float32)
    for start in range(0, n, 4096):
        along = start + tl.arange(0, 4096)
        sums += tl.abs(tl.load(matrix + (n - 1) * n + along, along < n, 0.0)) * unit * unit
    norm = tl.sum(sums)
    norm = tl.where(norm < float("inf"), norm, 0.0)
    places = tl.arange(0, 128)
    rows = top + slab_order(places)
    scales = diagonal_scales(matrix, n, rows)
    product, gram = tl.full([128, SAMPLES], 0, tl.float32), tl.full([128, 128], 0, tl.float32)
    above, depths = (top // 128).to(tl.int64), tl.arange(0, 64)[None, :]
    slabs += member * ((padded // 128 - 1) * (64 * padded + DIAGONAL)) + above * (64 * (top - 128) + DIAGONAL)
    samples += member * SAMPLES * padded
    # Offsets of 32 bits from these two corners leave the registers to the product.
    own_offsets = (
        (places // 8 * 128 + places % 8 * 8)[:, None] + depths // 16 * 2048 + depths // 8 % 2 * 64 + depths % 8
    )
    own_offsets = tl.max_contiguous(tl.multiple_of(own_offsets, [1, 8]), [1, 8])
    sample_offsets = tl.arange(0, SAMPLES)[:, None] * 64 + depths
    # The rows' squares come from a second product. Summed by hand, they would make Triton refill `own` too early.
    for k in range(0, top, 64):
        own = tl.load(slabs + 128 * k + own_offsets, eviction_policy="evict_first")
        product = tl.dot(own, tl.load(samples + SAMPLES * k + sample_offsets).T, product)
        gram = tl.dot(own, own.T, gram)
    squares = tl.sum(tl.where(places[:, None] == places[None, :], gram, 0.0), 1)
    for k in tl.range(top, top + 128, 64, num_stages=1):
        across = k + slab_order(depths)
        last = tl.load(lower + rows[:, None] * n + across, (rows < n)[:, None] & (across < n), 0.0) * scales[:, None]
        squares += tl.sum(last * last, 1)
        product = tl.dot(last.to(tl.float16), tl.load(samples + SAMPLES * k + sample_offsets).T, product)
    weights = unit / scales
    diagonal = tl.load(matrix + rows * (n + 1), rows < n, 0.0) * unit * unit
    total = tl.abs(squares * weights * weights - diagonal)
    pieces = column_quarters(product)
    for index in tl.static_range(len(pieces)):
        columns = sampled_rows(index * (SAMPLES // 4) + tl.arange(0, SAMPLES // 4), stride.to(tl.int32))
        far, near = tl.maximum(rows[:, None], columns[None, :]), tl.minimum(rows[:, None], columns[None, :])
        wanted = (far < n) & (far != near)
        entries = tl.load(matrix + far * n + near, wanted, 0.0) * unit * unit
        made = pieces[index] * weights[:, None] * (unit / diagonal_scales(matrix, n, columns))[None, :]
        total += tl.sum(tl.where(wanted, tl.abs(made - entries), 0.0), 1) * stride.to(tl.float32)
    suits = (total <= tolerance.to(tl.float32) * norm) & (SPREAD * diagonal <= norm)
    if tl.max(((rows < n) & ~suits).to(tl.int32)):  # noqa: SIM102 (Triton's `and` would not skip the exchange)
        if tl.atomic_xchg(redo_marks + member, 1) == 0:
            tl.store(redo_list + tl.atomic_add(redo_count, 1), member)


def serves_loose(problem: Problem, card: Card) -> bool:
    """Elsewhere `loose` is fast precision."""
    return problem.n >= LOOSE_FROM and problem.dtype == "float32" and has_wide_products(card)


def _loose_rates(dataflow: Dataflow) -> UpdateRates:
    return UpdateRates(wide_tiling(dataflow.card, 1).count, dataflow.card.multiprocessors, 0.8, 16, narrowest=8)


def _loose_update_launch(update: Update, card: Card, scratch: Address, target: Address, limits: LooseLimits) -> Launch:
    tiling = wide_tiling(card, 1)  # a stage is twice as deep, and as many bytes
    floats, length = matrix_types(update.aligned)
    types = (floats, "*fp16:16", "*fp8e4nv:16", "i64", length, "i64:128", "i64:128", length, "i64")
    constants = (("ROWS", tiling.rows), ("COLUMNS", tiling.columns), ("WEAK", limits.weak))
    kernel = TritonKernel(loose_update, types, constants, tiling.warps, tiling.stages, tiling.shared_bytes, 2)
    tiles = tiling.count(update.n - update.first, update.end - update.first)
    sizes = {name: getattr(update, name) for name in ("batch", "n", "padded", "first", "end")}
    blocks = min(update.batch * tiles, card.multiprocessors)
    return kernel.launch(blocks, scratch, source=INPUT, target=target, operands=update.operands, **sizes, tiles=tiles)


def _loose_check_launches(dataflow: Dataflow, samples: Address, limits: LooseLimits) -> list[Launch]:
    problem = dataflow.problem
    floats, length = matrix_types(problem.rows_aligned)
    given, sizes = (
        {"source": INPUT, "factor": OUTPUT, "samples": samples},
        {"n": problem.n, "padded": TILE * dataflow.tiles},
    )
    gather = TritonKernel(
        loose_gather, (floats, floats, "*fp16:16", length, "i64:128"), (("SAMPLES", _SAMPLES),), 8, 1, 16384
    )
    types = (floats, floats, "*fp16:16", "*fp16:16", "*i32", "*i32", "*i32", length, "i64:128", "fp64")
    constants = (("SAMPLES", _SAMPLES), ("DIAGONAL", 512 * DIAGONAL_SLOTS), ("SPREAD", limits.spread))
    check = TritonKernel(loose_check, types, constants, 8, 4, 225 << 10)
    slabs = Address(Buffer.WORKSPACE, dataflow.operands_at)
    redo = {
        "redo_list": Address(Buffer.WORKSPACE),
        "redo_count": Address(Buffer.CONTROL, _REDO_COUNT_AT),
        "redo_marks": Address(Buffer.CONTROL, _REDO_MARKS_AT),
    }
    return [
        gather.launch(problem.batch * _SAMPLES, **given, **sizes),
        check.launch(problem.batch * dataflow.tiles, **given, slabs=slabs, **redo, **sizes, tolerance=limits.tolerance),
    ]


def loose_plan(problem: Problem, card: Card, limits: LooseLimits | None = None, width: int | None = None) -> Plan:
    """Only tests give `limits` or a `width`: no small matrix meets the real limits."""
    limits = limits or LooseLimits(7 / 8 * 20 * problem.n * 2.0**-23, spread=min(96, round(0.62 * problem.n**0.5)))
    problem = replace(problem, precision="fast")
    chosen = default_dataflow(problem, card)
    dataflow = dataflow_for(problem, card, replace(chosen, band=min(chosen.band, 3)))
    widths = [width] * -(-problem.n // width) if width else fitted_widths(dataflow, 3072, _loose_rates)
    # The plane takes half the room that `panels_plan` leaves it. The updates, and then the samples, use the rest.
    plane_at, padded = dataflow.operands_at + dataflow.operand_bytes(fast=True), TILE * dataflow.tiles
    spare = Address(Buffer.WORKSPACE, plane_at + problem.batch * padded * padded)
    updated = replace(spare, offset=spare.offset + update_scratch_bytes(card))
    dataflow = replace(dataflow, updated=updated)
    plan = panels_plan("", dataflow, widths, lambda update: _loose_update_launch(update, card, spare, updated, limits))
    needed = updated.offset + 2 * problem.batch * padded * max(widths)
    *factoring, redo = plan.launches
    launches = (*factoring, *_loose_check_launches(dataflow, spare, limits), redo)
    return replace(
        plan, name="triton/panels/loose", launches=launches, workspace_bytes=max(plan.workspace_bytes, needed)
    )
