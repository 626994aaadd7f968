"""How a plan names a kernel of the CUDA engine."""

import functools

from fastchol.engines.cuda.includes import with_includes
from fastchol.engines.cuda.sources import CUDA_SOURCES
from fastchol.runtime.compiler import CudaKernel


@functools.cache
def _sources_of(file: str) -> dict[str, str]:
    return with_includes(file, CUDA_SOURCES)


def cuda_kernel(entry: str, file: str, **defines: int) -> CudaKernel:
    """The function `entry` of the source `file`, compiled with these macros."""
    return CudaKernel(entry, file, tuple((name, int(value)) for name, value in defines.items()), _sources_of(file))
