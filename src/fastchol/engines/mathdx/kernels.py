"""Numba kernels around cuSolverDx and cuBLASDx. Each function here imports them and returns code for Numba to compile.

A block copies square tiles into shared memory, calls the library on them, and copies the result out. Tiles that reach
past n are filled up with the identity, so one compiled size serves many n. Blocks never wait for each other.
"""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class DxLayout:
    """What a kernel is compiled for."""

    dtype: str
    size: int  # a tile's rows, and its columns
    threads: int
    matrices: int = 1  # tiles that the one-block kernel factors together

    @property
    def stride(self) -> int:
        """Entries from a row of a tile to the next: odd, so that a column touches every bank."""
        return self.size | 1

    @property
    def operand_stride(self) -> int:
        """The same for a product's operands, whose rows start on 16 bytes."""
        return self.size + 4

    @property
    def entry_bytes(self) -> int:
        """The size of one number."""
        return 4 if self.dtype == "float32" else 8


def dx_tile_loader(layout: DxLayout, stride: int) -> Any:
    """`load(tile, matrix, start, n, top, left)` reads no entry above the diagonal of the matrix at `matrix[start]`."""
    import numpy
    from numba import cuda

    size, threads, real, index = layout.size, layout.threads, getattr(numpy, layout.dtype), numpy.int32
    depth = min(16, -(-size * size // threads))  # loads that a thread has in flight

    def load(tile: Any, matrix: Any, start: Any, n: Any, top: Any, left: Any) -> None:
        held = cuda.local.array(depth, real)
        for first in range(0, size * size, depth * threads):
            for turn in range(depth):
                at = numpy.uint32(first + turn * threads + cuda.threadIdx.x)
                r, c = index(top + at // numpy.uint32(size)), index(left + at % numpy.uint32(size))
                held[turn] = real(r == c)
                if (c <= r) & (r < index(n)) & (at < size * size):
                    held[turn] = matrix[start + index(r * n + c)]
            for turn in range(depth):
                at = numpy.uint32(first + turn * threads + cuda.threadIdx.x)
                if at < size * size:
                    tile[numpy.uint32(at // numpy.uint32(size) * stride + at % numpy.uint32(size))] = held[turn]

    return cuda.jit(load, device=True, forceinline=True)


def dx_tile_storer(layout: DxLayout) -> Any:
    """`store(tile, matrix, start, n, top, left, failed)` writes zeros above the diagonal.

    `failed` is POTRF's `info`. If it is not 0, that column of the tile (counted from 1) and those after it become NaN.
    """
    import numpy
    from numba import cuda

    size, stride, threads = layout.size, layout.stride, layout.threads
    real, index = getattr(numpy, layout.dtype), numpy.int32

    def store(tile: Any, matrix: Any, start: Any, n: Any, top: Any, left: Any, failed: Any) -> None:
        for first in range(0, size * size, threads):
            at = numpy.uint32(first + cuda.threadIdx.x)
            row, column = at // numpy.uint32(size), at % numpy.uint32(size)
            r, c = index(top + row), index(left + column)
            if (r < index(n)) & (c < index(n)) & (at < size * size):
                value = tile[numpy.uint32(row * stride + column)]
                # POTRF does not report a pivot of exactly zero in a tile's last column.
                if (column >= numpy.uint32(failed - 1)) | ((r == c) & (value == real(0))):
                    value = real(math.nan)
                matrix[start + index(r * n + c)] = value if c <= r else real(0)

    return cuda.jit(store, device=True, forceinline=True)


def dx_potrf(layout: DxLayout, target: Any) -> Any:
    """cuSolverDx's factorization of `layout.matrices` tiles."""
    import numpy
    from nvmath.device import CholeskySolver

    return CholeskySolver(
        size=(layout.size, layout.size),
        precision=getattr(numpy, layout.dtype),
        execution="Block",
        fill_mode="lower",
        sm=target,
        arrangement=("row_major", "row_major"),
        batches_per_block=layout.matrices,
        leading_dimensions=(layout.stride, layout.stride),
        block_dim=(layout.threads, 1, 1),
    )


def dx_block_kernel(layout: DxLayout, target: Any) -> Any:
    """A block factors `layout.matrices` whole matrices."""
    import numpy
    from numba import cuda

    load, store, potrf = dx_tile_loader(layout, layout.stride), dx_tile_storer(layout), dx_potrf(layout, target)
    matrices, area, real = layout.matrices, layout.size * layout.stride, getattr(numpy, layout.dtype)
    info_at = matrices * area * layout.entry_bytes // 4

    def kernel(source: Any, output: Any, batch: Any, n: Any) -> None:
        tiles = cuda.shared.array(0, real, alignment=16)
        info = cuda.shared.array(0, numpy.int32)[info_at:]
        first = cuda.blockIdx.x * matrices
        for each in range(matrices):
            load(tiles[each * area :], source, (first + each) * n * n, n if first + each < batch else 0, 0, 0)
        cuda.syncthreads()
        potrf.factorize(tiles, info)
        cuda.syncthreads()
        for each in range(matrices):
            if first + each < batch:
                store(tiles[each * area :], output, (first + each) * n * n, n, 0, 0, info[each])

    return kernel


def dx_update_kernel(layout: DxLayout, target: Any) -> Any:
    """A block subtracts the columns of tile `step - 1` from one lower tile at or after `step`.

    The first `batch` blocks have the diagonal tile `step`, and go on to factor it while the others update. At step 0
    they are the only ones, and there is nothing to subtract.
    """
    import numpy
    from numba import cuda
    from nvmath.device import Matmul

    size, stride, wide, real = layout.size, layout.stride, layout.operand_stride, getattr(numpy, layout.dtype)
    load, load_operand = dx_tile_loader(layout, stride), dx_tile_loader(layout, wide)
    store, potrf = dx_tile_storer(layout), dx_potrf(layout, target)
    gemm = Matmul(
        (size, size, size),
        real,
        "real",
        sm=target,
        block_size=layout.threads,
        static_block_dim=True,
        arrangement=("row_major", "col_major", "row_major"),
        leading_dimension=(wide, wide, stride),
        alignment=(16, 16, layout.entry_bytes),
    )
    info_at = size * (2 * wide + stride) * layout.entry_bytes // 4

    def kernel(source: Any, output: Any, batch: Any, n: Any, step: Any, others: Any) -> None:
        rows = cuda.shared.array(0, real, alignment=16)
        columns, tile = rows[size * wide :], rows[2 * size * wide :]
        info = cuda.shared.array(0, numpy.int32)[info_at:]
        matrix, place = numpy.uint32(cuda.blockIdx.x), numpy.uint32(0)
        if matrix >= batch:
            later = numpy.uint32(matrix - batch)
            matrix, place = later // numpy.uint32(others), numpy.uint32(later % numpy.uint32(others) + 1)
        # Tiles are numbered row by row through the triangle; `i` is the row of number `place`.
        i = numpy.int32((math.sqrt(numpy.float32(8 * place + 2)) - numpy.float32(1)) * numpy.float32(0.5))
        top, left, start = size * (step + i), size * (step + place - (i * (i + 1) >> 1)), matrix * n * n
        load(tile, source, start, n, top, left)
        if step > 0:
            load_operand(rows, output, start, n, top, size * (step - 1))
            load_operand(columns, output, start, n, left, size * (step - 1))
            cuda.syncthreads()
            gemm.execute(real(-1), rows, columns, real(1), tile)
        cuda.syncthreads()
        failed = 0
        if place == 0:
            potrf.factorize(tile, info)
            cuda.syncthreads()
            failed = info[0]
        store(tile, output, start, n, top, left, failed)

    return kernel


def dx_solve_kernel(layout: DxLayout, target: Any) -> Any:
    """A block solves one of the `below` tiles under the diagonal tile `step`, and zeroes its mirror image."""
    import numpy
    from numba import cuda
    from nvmath.device import TriangularSolver

    size, stride, real = layout.size, layout.stride, getattr(numpy, layout.dtype)
    load, store = dx_tile_loader(layout, stride), dx_tile_storer(layout)
    trsm = TriangularSolver(
        size=(size, size),
        precision=real,
        execution="Block",
        side="right",
        fill_mode="lower",
        diag="non_unit",
        transpose_mode="transposed",
        sm=target,
        arrangement=("row_major", "row_major"),
        leading_dimensions=(stride, stride),
        block_dim=(layout.threads, 1, 1),
    )

    def kernel(source: Any, output: Any, n: Any, step: Any, below: Any) -> None:
        diagonal = cuda.shared.array(0, real, alignment=16)
        tile = diagonal[size * stride :]
        block = numpy.uint32(cuda.blockIdx.x)
        start, left = block // numpy.uint32(below) * n * n, size * step
        top = left + size * (block % numpy.uint32(below) + 1)
        load(diagonal, output, start, n, left, left)
        load(tile, source, start, n, top, left)
        cuda.syncthreads()
        trsm.solve(diagonal, tile)
        cuda.syncthreads()
        store(tile, output, start, n, top, left, 0)
        store(tile, output, start, n, left, top, 0)

    return kernel
