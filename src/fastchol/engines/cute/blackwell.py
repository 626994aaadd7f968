"""The update's products on Blackwell, with `tcgen05`. Compiled and inspected, but never run: see docs/cute.md.

The warp after the loader issues all products, into two buffers of tensor memory in turn. A buffer takes one run of
stages: a whole tile's or, in full precision, a single one. The workers drain one buffer while the other fills.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from fastchol.engines.cute.update import CuteTile, CuteUpdate


class CuteBlackwellUpdate(CuteUpdate):
    """For sm_100a."""

    def prepare(self) -> None:
        """Both blocks' issuers release a stage. Tensor memory has 512 columns, all of which fast precision takes."""
        tiling = self.tiling
        self.summed = self.emptied + tiling.stages
        self.drained = self.summed + 2
        self.memory_slot = self.cute.recast_ptr(self.drained + 2, dtype=self.dsl.cutlass.Int32)
        self.runs: Any = 1 if tiling.parts == 1 else self.steps  # in a tile
        self.run_steps: Any = self.steps if tiling.parts == 1 else 1
        self.init_barriers(self.emptied, tiling.stages, arrivals=2)
        self.init_barriers(self.summed, 2, arrivals=1)
        self.init_barriers(self.drained, 2, arrivals=tiling.WORKERS)
        with self.dsl.when(self.warp == tiling.WORKERS + 1):
            self.arch.alloc_tmem(2 * tiling.columns, self.memory_slot, is_two_cta=False)
            self.arch.relinquish_tmem_alloc_permit(is_two_cta=False)
        self.dsl.ptx("tcgen05.fence::before_thread_sync;")

    def tensor_memory(self) -> Any:
        """The first buffer. An address is a row times 2^16 plus a column."""
        return self.arch.retrieve_tmem_ptr(self.dsl.cutlass.Float32, 16, self.memory_slot)

    def await_buffer(self, barriers: Any, run: Any, lag: int = 0) -> None:
        """Waits for the barrier of a run's buffer, or for its use `lag` rounds before."""
        self.arch.mbarrier_wait(barriers + (run & 1), ((run >> 1) + lag) & 1)
        self.dsl.ptx("tcgen05.fence::after_thread_sync;")

    def multiply_stage(self, count: Any, buffer: Any, adding: Any) -> None:
        """Starts the products of the ring's `count`-th stage, which both loaders may refill once they are done."""
        cute, cutlass, tiling = self.cute, self.dsl.cutlass, self.tiling
        tcgen05, major = cute.nvgpu.tcgen05, cute.nvgpu.OperandMajorMode.K
        shape, source = (tiling.BOX_ROWS, tiling.columns), tcgen05.OperandSource.SMEM
        atom = tcgen05.MmaF16BF16Op(
            cutlass.Float16, cutlass.Float32, (*shape, 16), tcgen05.CtaGroup.ONE, source, major, major
        )
        mma = cute.make_tiled_mma(atom)
        whole = mma.get_slice(0)
        sums = cute.make_tensor(buffer, mma.make_fragment_C(mma.partition_shape_C(shape)).layout)

        def operand(box: Any, rows: int) -> Any:
            return cute.make_tensor(box, cute.make_layout((rows, tiling.BOX_DEPTH), stride=(tiling.BOX_DEPTH, 1)))

        stage = self.await_stage(self.filled, count)
        self.dsl.ptx("tcgen05.fence::after_thread_sync;")
        for left_box, right_box in self.products(stage):
            left = mma.make_fragment_A(whole.partition_A(operand(left_box, tiling.BOX_ROWS)))
            right = mma.make_fragment_B(whole.partition_B(operand(right_box, tiling.columns)))
            for k in range(tiling.BOX_DEPTH // 16):
                mma.set(tcgen05.Field.ACCUMULATE, adding)
                cute.gemm(mma, sums, left[None, None, k], right[None, None, k], sums)
                adding = True
        with self.arch.elect_one():
            tcgen05.commit(self.emptied + stage, mask=0b11)

    def assist(self) -> None:
        """Issues every product, and frees the tensor memory when the workers have drained it."""
        dsl, columns = self.dsl, self.tiling.columns
        dsl.ptx("tcgen05.fence::after_thread_sync;")
        memory, runs = self.tensor_memory(), self.turns * self.runs
        for run in dsl.loop(runs):
            self.await_buffer(self.drained, run, lag=1)
            for step in dsl.loop(self.run_steps):
                self.multiply_stage(run * self.run_steps + step, memory + (run & 1) * columns, adding=step > 0)
            with self.arch.elect_one():
                self.cute.nvgpu.tcgen05.commit(self.summed + (run & 1))
        for extra in range(2):
            self.await_buffer(self.drained, runs + extra, lag=1)
        self.arch.dealloc_tmem(memory, 2 * columns, is_two_cta=False)

    def strip_row(self) -> Any:
        """Warp w can reach only the 32 rows of tensor memory from `32 * (w % 4)`, so two warps split them."""
        return 32 * (self.warp % 4) + 16 * (self.warp // 4)

    def drain(self, run: Any) -> Iterator[Any]:
        """Moves this worker's strip of a buffer to registers, 64 columns at a time as they are wanted.

        The shape `16x256b` lays them out as `wgmma` does.
        """
        columns = self.tiling.columns
        self.await_buffer(self.summed, run)
        start = self.tensor_memory().toint() + (self.strip_row() << 16) + (run & 1) * columns
        registers = ", ".join(f"${index}" for index in range(32))
        text = f"tcgen05.ld.sync.aligned.16x256b.x8.b32 {{{registers}}}, [$32]; tcgen05.wait::ld.sync.aligned;"
        for column in range(0, columns, 64):
            sums = self.dsl.ptx(text, "r", start + column, results="f" * 32)
            if column + 64 == columns:
                self.dsl.ptx("tcgen05.fence::before_thread_sync;")
                self.arch.sync_warp()
                with self.arch.elect_one():
                    self.arch.mbarrier_arrive(self.drained + (run & 1))
            yield from sums

    def strip_sums(self, tile: CuteTile, start: Sequence[Any]) -> Sequence[Any]:
        """In full precision, the runs are subtracted with proper rounding."""
        if self.tiling.parts == 1:
            return list(self.drain(tile.turn))
        return self.less_runs(start, tile.turn * self.runs, (tile.turn + 1) * self.runs, self.drain)
