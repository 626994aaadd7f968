"""Plans for the three families of CUDA kernels. Sizes here mirror the kernels' structs, which assert that they fit."""

from dataclasses import dataclass

from fastchol.engines.cuda.schedule import tile_order
from fastchol.engines.cuda.sources import CUDA_SOURCES
from fastchol.runtime.plan import Address, Buffer, Card, Kernel, Launch, Plan

TILE = 128
_STRIP_SCRATCH_BYTES = 4096  # a PivotBlock and a panel block
_SLAB_BYTES = 4096
_DIAGONAL_STEPS_BYTES = 44 * 1024
_MAILBOX_AND_BARRIER_BYTES = 1536
_STAMP_BYTES = 14 * 8
_MATRICES = (Address(Buffer.INPUT), Address(Buffer.OUTPUT))


def _cuda_kernel(name: str, **defines: int) -> Kernel:
    return Kernel(f"cholesky_{name}", f"{name}.cu", tuple((k, int(v)) for k, v in defines.items()), CUDA_SOURCES)


def registers_plan(batch: int, n: int, aligned: bool, group: int = 8, warps: int = 1) -> Plan:
    """For n <= 32: `group` lanes a matrix."""
    size = 8 if n <= 8 else 16 if n <= 16 else 32
    group = min(group, size)
    matrices = warps * 32 // group
    shared = 4 * matrices * (size * (size + 4) + group)
    kernel = _cuda_kernel("registers", SIZE=size, GROUP=group, WARPS=warps, ALIGNED=aligned, SHARED_BYTES=shared)
    return Plan("registers", (Launch(kernel, -(-batch // matrices), 32 * warps, shared, (*_MATRICES, batch, n)),))


def block_plan(batch: int, n: int, aligned: bool, resident: int = 0) -> Plan:
    """For n <= 128: one block a matrix, one warp for every 16 rows."""
    strips = -(-n // 16)
    shared = strips * (_STRIP_SCRATCH_BYTES + 64)
    resident = resident or {1: 16, 2: 16, 3: 10, 4: 8, 5: 4, 6: 3, 7: 2, 8: 2}[strips]
    kernel = _cuda_kernel("block", STRIPS=strips, RESIDENT=resident, ALIGNED=aligned, SHARED_BYTES=shared)
    return Plan("block", (Launch(kernel, batch, 32 * strips, shared, (*_MATRICES, n)),))


@dataclass(frozen=True)
class Dataflow:
    """The choices within the dataflow family."""

    fast: bool = False  # one guarded fp16 product, then a launch that redoes the flagged matrices
    warpgroups: bool = False  # wgmma, which only Hopper has
    group: int = 1 << 30  # matrices whose tiles take turns
    band: int = 1
    lookahead: bool = True
    depth: int = 2  # steps in a stage of the fast product
    stages: int = 8
    stamps: bool = False  # append a timeline to the workspace


def dataflow_plan(batch: int, n: int, aligned: bool, card: Card, choice: Dataflow) -> Plan:
    """For any n, meant for n > 128: persistent blocks that take tiles by ticket."""
    tiles = -(-n // TILE)
    order = tile_order(tiles, choice.band, choice.lookahead)
    tickets = batch * len(order)
    # Sized for full precision, which a fast plan may need for every matrix.
    side_bytes = batch * ((len(order) - tiles) * 16 * _SLAB_BYTES + (tiles - 1) * _DIAGONAL_STEPS_BYTES)
    stamps_at = side_bytes + 8 * batch
    arguments = (
        *_MATRICES,
        Address(Buffer.WORKSPACE),
        Address(Buffer.WORKSPACE, side_bytes),
        Address(Buffer.CONTROL),
        Address(Buffer.TABLE),
        Address(Buffer.WORKSPACE, stamps_at),
        batch,
        n,
        min(batch, choice.group),
    )

    def launch(fast: bool, redo: bool) -> Launch:
        depth = choice.depth if fast else 1
        stage_bytes = 2 * _SLAB_BYTES * (depth if fast else 2)
        fixed_bytes = 8 * _STRIP_SCRATCH_BYTES + _MAILBOX_AND_BARRIER_BYTES
        stages = min(choice.stages, (card.shared_bytes - fixed_bytes) // stage_bytes)
        shared = stages * stage_bytes + fixed_bytes
        kernel = _cuda_kernel(
            "dataflow",
            FAST=fast,
            REDO=redo,
            WARPGROUPS=choice.warpgroups,
            STAGES=stages,
            DEPTH=depth,
            ALIGNED=aligned,
            STAMPS=choice.stamps and not redo,
            SHARED_BYTES=shared,
        )
        return Launch(kernel, min(tickets, card.multiprocessors), 320, shared, arguments)

    return Plan(
        "dataflow/fast" if choice.fast else "dataflow/full",
        (launch(True, False), launch(False, True)) if choice.fast else (launch(False, False),),
        workspace_bytes=stamps_at + (tickets * _STAMP_BYTES if choice.stamps else 0),
        control_words=32 + batch * (tiles + 1),
        table=tuple(row << 16 | column for row, column in order),
    )
