"""The plan of pack.cu and tiles.cu, for many lines at any n. Sizes here mirror packed.cuh and the kernel's structs."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from fastchol.engines.base import Problem
from fastchol.engines.configuration import Configuration
from fastchol.engines.cuda.kernels import cuda_kernel
from fastchol.engines.cuda.solve.flags import SolveFlags
from fastchol.engines.cuda.solve.strips import operand_bytes
from fastchol.engines.cuda.solve.sweeps import is_unit, line_count, plan_of, real_bytes, sweeps_of
from fastchol.runtime.plan import Address, Argument, Buffer, Card, Launch, Plan

_TILE, _STEPS = 128, 8
_RING_BYTES = 160 << 10  # a longer ring would shrink L1, which holds the loads that are in flight
_BARRIER_BYTES = 1024
SPARE_BYTES = 63 << 20  # of the 64 MiB that a workspace may have beyond twice its inputs


@dataclass(frozen=True, kw_only=True)
class TilesConfiguration(Configuration):
    """The order of the tasks, which changes no result, and the kinds of product."""

    family = "tiles"
    group: Annotated[int, range(1, 1 << 31)]  # bundles of 128 lines whose tiles take turns
    band: Annotated[int, range(1, 2049)]  # columns of tiles that go through a group together
    narrow: bool = True  # fp16 parts for the tiles that allow them (narrow.cuh)
    fold: bool = True  # inverses for the steps that allow them (pack.cu)
    product: bool = False  # an inverse's second sweep is a product, which needs packing again but has no chain
    tensor_memory: bool = False  # Blackwell's tcgen05 products. They have never run, so no default takes them.


def default_tiles(problem: Problem, card: Card) -> TilesConfiguration:
    """Enough bundles at once to keep every block busy, and few enough for their unknowns to stay in L2."""
    bundles = problem.batch * -(-line_count(problem) // _TILE)
    groups = max(1, round(bundles / (1.5 * card.multiprocessors)))
    product = problem.operation == "cholesky_inverse" and problem.n > 2 * _TILE and 2 * bundles <= card.multiprocessors
    return TilesConfiguration(group=-(-bundles // groups), band=2 if problem.n >= 48 * _TILE else 1, product=product)


def _multiplies(problem: Problem, chosen: TilesConfiguration) -> bool:
    return any(sweep.multiply for sweep in sweeps_of(problem, chosen.product))


def _packed_tiles(problem: Problem, chosen: TilesConfiguration) -> int:
    """Those of the triangle, and for a product its diagonal once more."""
    tiles = -(-problem.n // _TILE)
    return tiles * (tiles + 1) // 2 + tiles * _multiplies(problem, chosen)


def _workspace_parts(problem: Problem, chosen: TilesConfiguration) -> tuple[int, list[int]]:
    """The columns of tiles that a bundle keeps; a matrix's bytes of triangles, bundles and counters."""
    tiles, rows, fragment = -(-problem.n // _TILE), -(-line_count(problem) // _TILE), 256 * real_bytes(problem)
    kept = tiles if _multiplies(problem, chosen) else tiles - 1
    triangles = _packed_tiles(problem, chosen) * (_STEPS**2 * operand_bytes(problem) + 128)
    return kept, [triangles, rows * kept * _STEPS**2 * fragment, 3 * 4 * (1 + rows)]


def _launches(problem: Problem, card: Card, chosen: TilesConfiguration, first: int, count: int) -> Iterator[Launch]:
    """For `count` matrices from `first` on. Sweeps read only the packed triangle, so a lone one may overwrite T."""
    double, tiles = problem.dtype == "float64", -(-problem.n // _TILE)
    bundles = count * -(-line_count(problem) // _TILE)
    kept, parts = _workspace_parts(problem, chosen)
    bundles_at, counters_at, _ = itertools.accumulate(count * part for part in parts)
    packed: dict[str, Argument] = {
        "packed.triangles": Address(Buffer.WORKSPACE),
        "packed.bundles": Address(Buffer.WORKSPACE, bundles_at),
        "packed.tiles": tiles,
        "packed.each": _packed_tiles(problem, chosen),
        "packed.kept": kept,
    }
    stage_bytes = _STEPS * (operand_bytes(problem) + 256 * real_bytes(problem))
    stages = min(_RING_BYTES, card.shared_bytes - _BARRIER_BYTES) // stage_bytes
    shared = stages * stage_bytes + _BARRIER_BYTES
    warpgroups = card.capability == (9, 0) and not problem.portable and not double
    tensor_memory = chosen.tensor_memory and card.is_like_b200 and not double
    pack_bytes = stage_bytes + 128
    pack = cuda_kernel("pack_triangle", "solve/pack.cu", SHARED_BYTES=pack_bytes, DOUBLE=double)
    solve = cuda_kernel(
        "solve_tiles",
        "solve/tiles.cu",
        STAGES=stages,
        WARPGROUPS=warpgroups,
        TENSOR_MEMORY=tensor_memory,
        SHARED_BYTES=shared,
        DOUBLE=double,
    )
    order = {"bundles": bundles, "group": min(chosen.group, bundles), "band": min(chosen.band, tiles)}
    sweeps = [sweep.from_matrix(first) for sweep in sweeps_of(problem, chosen.product)]
    for index, sweep in enumerate(sweeps):
        counters = {"counters": Address(Buffer.WORKSPACE, counters_at + 4 * index * (1 + bundles))}
        arguments = {**sweep.arguments(), **packed, **counters}
        if index == 0 or sweep.triangle != sweeps[index - 1].triangle:
            more = {"words": (len(sweeps) - index) * (1 + bundles), "unit": int(is_unit(problem))}
            more |= {
                "narrow": int(chosen.narrow and not tensor_memory),
                "fold": int(chosen.fold and not (index and sweep.multiply)),
            }
            yield Launch(
                pack, count * tiles**2, 256, pack_bytes, {**sweep.triangle.arguments("triangle"), **arguments, **more}
            )
        yield Launch(solve, min(bundles * tiles, card.multiprocessors), 384, shared, {**arguments, **order})


def tiles_plan(problem: Problem, card: Card, chosen: TilesConfiguration) -> Plan:
    """Padding to whole tiles can outgrow the bound on the workspace. The batch then goes in several equal parts."""
    each = sum(_workspace_parts(problem, chosen)[1])
    sides = 0 if problem.operation.endswith("inverse") else line_count(problem)
    columns = 2 * (problem.n + sides) - SolveFlags(*problem.flags).held * problem.n
    allowed = problem.batch * problem.n * columns * real_bytes(problem) + SPARE_BYTES
    count = -(-problem.batch // -(-problem.batch // max(1, allowed // each)))
    launches = [
        launch
        for first in range(0, problem.batch, count)
        for launch in _launches(problem, card, chosen, first, min(count, problem.batch - first))
    ]
    return plan_of(problem, "tiles", launches, count * each)
