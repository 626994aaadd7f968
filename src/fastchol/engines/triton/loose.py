"""The precision `loose`: the panel route with 8-bit operands in its updates, for the leaderboard's largest matrices.

The residual is a few percent, which only that contest's tolerance admits. No bound on it is proved. Instead a matrix
is redone in full precision unless it suits in three ways:

- The earlier panels add only weak correlations, so that no one entry can have a large error. The update checks that.
- Its norm is far above its diagonal, so that a row needs a great many such errors to miss the tolerance.
- The residual, computed for every row in a sample of the columns, is within the tolerance.
"""

from dataclasses import dataclass, replace

from fastchol.engines.base import Problem
from fastchol.engines.cuda.cholesky.dataflow import TILE, Dataflow, dataflow_for, default_dataflow
from fastchol.engines.panels import Update, panels_plan
from fastchol.engines.triton.toolchain import TritonKernel, device_function, matrix_types, tl
from fastchol.engines.triton.update import (
    column_halves,
    diagonal_scales,
    has_wide_products,
    load_scaled,
    trapezoid_corner,
    wide_tiling,
)
from fastchol.engines.widths import UpdateRates, fitted_widths
from fastchol.runtime.plan import INPUT, OUTPUT, Address, Buffer, Card, Launch, Plan

LOOSE_FROM = 24576  # the tolerance admits it from 16384, but there fast precision is quicker on an H100
_SAMPLES = 256
_REDO_COUNT_AT, _REDO_MARKS_AT = 8, 128  # in the control words: see protocol.cuh


@dataclass(frozen=True)
class LooseLimits:
    """What suits. The ranked inputs have correlations under 1/20, and a norm 100 times their diagonal."""

    tolerance: float  # of the residual's sum along a row, as a share of the norm
    weak: int = 16  # the earlier panels may add a correlation of up to 1 / weak
    spread: int = 48  # the norm must be so many times any diagonal entry


@device_function
def scaled_roots(matrix: tl.tensor, n: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """The square roots of these diagonal entries, once they are scaled."""
    return tl.sqrt(tl.load(matrix + indices * (n + 1), indices < n, 1.0)) * diagonal_scales(matrix, n, indices)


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
    """`trapezoid_update` on operands in e4m3, divided by 128.

    A product that makes a correlation of more than 1 / WEAK becomes NaN. That reaches a pivot, which asks for the redo.
    """
    batch, plane, first, tiles = batch.to(tl.int32), padded.to(tl.int32), first.to(tl.int32), tiles.to(tl.int32)
    lefts = tl.make_tensor_descriptor(operands, [batch * plane, plane], [padded, 1], [ROWS, 128])
    rights = tl.make_tensor_descriptor(operands, [batch * plane, plane], [padded, 1], [COLUMNS, 128])
    for ticket in range(tl.program_id(0), batch * tiles, tl.num_programs(0)):
        member = ticket // tiles
        top, left = trapezoid_corner(ticket % tiles, first, end, ROWS, COLUMNS)
        rows, matrix, base = top + tl.arange(0, ROWS), source + member * n * n, member * plane
        product = tl.full([ROWS, COLUMNS], 0, tl.float32)
        for k in range(0, first, 128):
            product = tl.dot(lefts.load([base + top, k]), rights.load([base + left, k]).T, product)
        halves = column_halves(product)
        pieces = column_halves(halves[0]) + column_halves(halves[1])
        limits = scaled_roots(matrix, n, rows) / WEAK
        for index in tl.static_range(len(pieces)):
            piece = pieces[index] * (128.0 * 128.0)
            columns = left + index * piece.shape[1] + tl.arange(0, piece.shape[1])
            piece = tl.where(
                (tl.abs(piece) > limits[:, None] * scaled_roots(matrix, n, columns)[None, :])
                & (columns[None, :] < rows[:, None]),
                float("nan"),
                piece,
            )
            inside = (rows < n)[:, None] & (columns < end)[None, :]
            piece = load_scaled(matrix, n, rows, columns) - piece
            tl.store(target + member * n * n + rows[:, None] * n + columns[None, :], piece, inside)


@device_function
def sampled_rows(numbers: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """One of every `stride` rows, at places that follow no period. The last few may lie past the matrix's end."""
    return numbers * stride + (numbers * numbers * 7919 + numbers * 104729) // 64 % stride


@device_function
def loose_gather(
    source: tl.tensor, factor: tl.tensor, samples: tl.tensor, n: tl.tensor, padded: tl.tensor, SAMPLES: tl.constexpr
) -> None:
    """A block copies one sampled row of the factor, scaled, to fp16. That holds fast precision's entries exactly."""
    block = tl.program_id(0)
    row, at = sampled_rows(block % SAMPLES, (n + SAMPLES - 1) // SAMPLES), block // SAMPLES * n * n
    scale = diagonal_scales(source + at, n, row)
    for k in range(0, padded, 4096):
        columns = k + tl.arange(0, 4096)
        entries = tl.load(factor + at + row * n + columns, (columns < n) & (row < n), 0.0)
        tl.store(samples + block * padded + columns, (entries * scale).to(tl.float16), columns < padded)


@device_function
def loose_check(
    source: tl.tensor,
    factor: tl.tensor,
    samples: tl.tensor,
    redo_list: tl.tensor,
    redo_count: tl.tensor,
    redo_marks: tl.tensor,
    n: tl.tensor,
    padded: tl.tensor,
    tolerance: tl.tensor,
    SAMPLES: tl.constexpr,
    SPREAD: tl.constexpr,
) -> None:
    """A block takes a row of tiles, the longest first, and estimates the residual's sum along each row.

    That must be at most `tolerance` times the matrix's norm, and the norm at least SPREAD times the diagonal entry.
    Sums are in the units of the last row once it is scaled, whose own sum is the lower bound on the norm.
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
    rows = top + tl.arange(0, 128)
    scales = diagonal_scales(matrix, n, rows)
    product, squares = tl.full([128, SAMPLES], 0, tl.float32), tl.full([128], 0, tl.float32)
    # Offsets of 32 bits from these two corners leave the registers to the product.
    lower, samples = lower + top * n, samples + member * SAMPLES * padded
    depths, length, pitch = tl.arange(0, 64)[None, :], n.to(tl.int32), padded.to(tl.int32)
    own_offsets = (tl.minimum(rows, length - 1) - top)[:, None] * length + depths
    sample_offsets = tl.arange(0, SAMPLES)[:, None] * pitch + depths
    for k in range(0, top + 128, 64):
        own = (
            tl.load(lower + k + own_offsets, depths < length - k, 0.0, eviction_policy="evict_first") * scales[:, None]
        )
        squares += tl.sum(own * own, 1)
        product = tl.dot(own.to(tl.float16), tl.load(samples + k + sample_offsets).T, product)
    weights = unit / scales
    diagonal = tl.load(matrix + rows * (n + 1), rows < n, 0.0) * unit * unit
    total = tl.abs(squares * weights * weights - diagonal)
    halves = column_halves(product)
    pieces = column_halves(halves[0]) + column_halves(halves[1])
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
    return UpdateRates(wide_tiling(dataflow.card, 1).count, dataflow.card.multiprocessors, 0.8, 12, narrowest=6)


def _loose_update_launch(update: Update, card: Card, scratch: Address, limits: LooseLimits) -> Launch:
    tiling = wide_tiling(card, 1)  # a stage is twice as deep, and as many bytes
    floats, length = matrix_types(update.aligned)
    types = (floats, floats, "*fp8e4nv:16", "i64", length, "i64:128", "i64:128", length, "i64")
    constants = (("ROWS", tiling.rows), ("COLUMNS", tiling.columns), ("WEAK", limits.weak))
    kernel = TritonKernel(loose_update, types, constants, tiling.warps, tiling.stages, tiling.shared_bytes, 2)
    tiles = tiling.count(update.n - update.first, update.end - update.first)
    sizes = {name: getattr(update, name) for name in ("batch", "n", "padded", "first", "end")}
    blocks = min(update.batch * tiles, card.multiprocessors)
    return kernel.launch(blocks, scratch, source=INPUT, target=OUTPUT, operands=update.operands, **sizes, tiles=tiles)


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
    types = (floats, floats, "*fp16:16", "*i32", "*i32", "*i32", length, "i64:128", "fp64")
    check = TritonKernel(loose_check, types, (("SAMPLES", _SAMPLES), ("SPREAD", limits.spread)), 8, 4, 225 << 10)
    redo = {
        "redo_list": Address(Buffer.WORKSPACE),
        "redo_count": Address(Buffer.CONTROL, _REDO_COUNT_AT),
        "redo_marks": Address(Buffer.CONTROL, _REDO_MARKS_AT),
    }
    return [
        gather.launch(problem.batch * _SAMPLES, **given, **sizes),
        check.launch(problem.batch * dataflow.tiles, **given, **redo, **sizes, tolerance=limits.tolerance),
    ]


def loose_plan(problem: Problem, card: Card, limits: LooseLimits | None = None, width: int | None = None) -> Plan:
    """Only tests give `limits` or a `width`: no small matrix meets the real limits."""
    limits = limits or LooseLimits(7 / 8 * 20 * problem.n * 2.0**-23)
    problem = replace(problem, precision="fast")
    chosen = default_dataflow(problem, card)
    dataflow = replace(dataflow_for(problem, card, replace(chosen, band=min(chosen.band, 2))), eight_bits=True)
    # The plane takes half the room that `panels_plan` leaves it. The descriptors, and then the samples, use the rest.
    plane_at, padded = dataflow.operands_at + dataflow.operand_bytes(fast=True), TILE * dataflow.tiles
    spare = Address(Buffer.WORKSPACE, plane_at + problem.batch * padded * padded)
    widths = width or fitted_widths(dataflow, 3072, _loose_rates)
    plan = panels_plan("", dataflow, widths, lambda update: _loose_update_launch(update, card, spare, limits))
    *factoring, redo = plan.launches
    launches = (*factoring, *_loose_check_launches(dataflow, spare, limits), redo)
    return replace(plan, name="triton/panels/loose", launches=launches)
