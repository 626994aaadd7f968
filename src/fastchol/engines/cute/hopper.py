"""The update's products on Hopper: each of the two worker warpgroups sums 64 rows in its registers with `wgmma`."""

from collections.abc import Sequence
from typing import Any

from fastchol.engines.cute.update import CuteTile, CuteUpdate


class CuteHopperUpdate(CuteUpdate):
    """For sm_90a."""

    def prepare(self) -> None:
        """Every worker of both blocks releases a stage."""
        self.init_barriers(self.emptied, self.tiling.stages, arrivals=2 * self.tiling.WORKERS)

    def assist(self) -> None:
        """The workers issue their own products."""

    def strip_row(self) -> Any:
        """Strips are in the order of their warps."""
        return 16 * self.warp

    def multiply_stage(self, count: Any, sums: Any, fresh: bool) -> None:
        """Starts the products of the ring's `count`-th stage. They replace `sums` if `fresh`, or else add to them."""
        cute, cutlass, tiling = self.cute, self.dsl.cutlass, self.tiling
        warpgroup, major = cute.nvgpu.warpgroup, cute.nvgpu.OperandMajorMode.K
        shape = (64, tiling.columns, 16)
        atom = warpgroup.MmaF16BF16Op(
            cutlass.Float16, cutlass.Float32, shape, warpgroup.OperandSource.SMEM, major, major
        )
        mma = cute.make_tiled_mma(atom, (2, 1, 1))
        mine = mma.get_slice(self.warp // 4 * 128)

        def operand(box: Any, rows: int) -> Any:
            return cute.make_tensor(box, cute.make_layout((rows, tiling.BOX_DEPTH), stride=(tiling.BOX_DEPTH, 1)))

        stage = self.await_stage(self.filled, count)
        warpgroup.fence()
        for left_box, right_box in self.products(stage):
            left = mma.make_fragment_A(mine.partition_A(operand(left_box, tiling.BOX_ROWS)))
            right = mma.make_fragment_B(mine.partition_B(operand(right_box, tiling.columns)))
            for k in range(tiling.BOX_DEPTH // 16):
                mma.set(warpgroup.Field.ACCUMULATE, not fresh)
                cute.gemm(mma, sums, left[None, None, k], right[None, None, k], sums)
                fresh = False
        warpgroup.commit_group()

    def release_stage(self, count: Any) -> None:
        """Tells both loaders that this warp has read the ring's `count`-th stage."""
        with self.dsl.when(self.lane < 2):
            self.arch.mbarrier_arrive(self.emptied + self.ring_place(count)[1], self.lane)

    def strip_sums(self, tile: CuteTile, start: Sequence[Any]) -> Sequence[Any]:
        """In full precision, a stage's products are summed apart and subtracted with proper rounding."""
        dsl, cute, wait = self.dsl, self.cute, self.cute.nvgpu.warpgroup.wait_group
        shape = ((2, 2, self.tiling.columns // 8), 1, 1)
        sums = cute.make_rmem_tensor(shape, dsl.cutlass.Float32)
        before = tile.turn * self.steps

        def sums_of(count: Any) -> list[Any]:
            wait(0)
            self.release_stage(count)
            return [sums[index] for index in range(cute.size(sums))]

        def one_stage(count: Any) -> list[Any]:
            self.multiply_stage(count, sums, fresh=True)
            return sums_of(count)

        if self.tiling.parts == 2:
            return self.less_runs(start, before, before + self.steps, one_stage)
        self.multiply_stage(before, sums, fresh=True)
        for count in dsl.loop(before + 1, before + self.steps):
            self.multiply_stage(count, sums, fresh=False)
            wait(1)
            self.release_stage(count - 1)
        return sums_of(before + self.steps - 1)
