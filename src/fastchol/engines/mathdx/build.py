"""Compiles the MathDx engine's kernels to cubins, behind the on-disk cache. Needs a CUDA driver, but no GPU."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from fastchol.engines.mathdx.kernels import (
    DxLayout,
    dx_block_kernel,
    dx_potrf,
    dx_solve_kernel,
    dx_tile_loader,
    dx_tile_storer,
    dx_update_kernel,
)
from fastchol.runtime.compiler import BuildError, cached_cubin, installed_versions

_DX_PACKAGES = ("nvmath-python", "numba-cuda", "nvidia-libmathdx-cu13", "nvidia-libmathdx-cu12", "nvidia-nvjitlink")
_DX_KERNELS = {"block": dx_block_kernel, "update": dx_update_kernel, "solve": dx_solve_kernel}


@contextlib.contextmanager
def _dx_compiling_for(target: Any) -> Iterator[None]:
    """Numba and nvmath ask the current GPU what to compile for. While this holds Numba's lock, `target` answers."""
    from unittest import mock

    from numba.cuda.core.compiler_lock import global_compiler_lock
    from nvmath.device import CodeType

    device = SimpleNamespace(compute_capability=(target.major, target.minor))
    code_type = CodeType("lto", target)
    with (
        global_compiler_lock,
        mock.patch("numba.cuda.dispatcher.get_current_device", lambda: device),
        mock.patch("nvmath.device.cublasdx_numba.get_default_code_type", lambda: code_type),
        mock.patch("nvmath.device.cusolverdx_numba.get_default_code_type", lambda: code_type),
    ):
        yield


def _dx_compile(name: str, layout: DxLayout, architecture: str, line_info: bool) -> bytes:
    from cuda.core import Linker, LinkerOptions, ObjectCode
    from numba import cuda, types
    from nvmath.device import ComputeCapability

    major, minor = divmod(int(architecture.removeprefix("sm_").removesuffix("a")), 10)
    target = ComputeCapability(major, minor, "a" if architecture.endswith("a") else "")
    with _dx_compiling_for(target):
        kernel = _DX_KERNELS[name](layout, target)
        pointer = types.CPointer(getattr(types, layout.dtype))
        numbers = [types.int64] * (len(inspect.signature(kernel).parameters) - 2)
        (own, *libraries), _ = cuda.compile_all(
            kernel,
            types.void(pointer, pointer, *numbers),
            device=False,
            cc=(major, minor),
            abi="numba",
            abi_info={"abi_name": f"mathdx_{name}"},
            output="ltoir",
            launch_bounds=layout.threads,
        )
    parts = [ObjectCode.from_ltoir(own)]
    for library in libraries:
        wrap = ObjectCode.from_fatbin if isinstance(library, cuda.Fatbin) else ObjectCode.from_ltoir
        parts.append(wrap(library.data))
    # Only the linker is asked for line info: Numba's does not link with the libraries'.
    linking = LinkerOptions(
        arch=architecture, link_time_optimization=True, optimize_unused_variables=True, lineinfo=line_info or None
    )
    return bytes(Linker(*parts, options=linking).link("cubin").code)


@functools.cache
def _dx_source() -> str:
    functions: tuple[Any, ...] = (dx_tile_loader, dx_tile_storer, dx_potrf, *_DX_KERNELS.values(), _dx_compile)
    return "".join(map(inspect.getsource, functions))


@dataclass(frozen=True)
class MathdxKernel:
    """The kernel `block`, `update` or `solve` for one layout."""

    name: str
    layout: DxLayout

    @property
    def entry(self) -> str:
        """The function's name in the cubin."""
        return f"mathdx_{self.name}"

    def build(self, architecture: str) -> bytes:
        """The cubin. The compilers are imported only if the cache lacks it."""
        recipe = (self, self.layout.stride, self.layout.operand_stride, architecture, _dx_source())
        compilers = installed_versions(*_DX_PACKAGES)
        return cached_cubin(self.entry, recipe, compilers, functools.partial(self._compile, architecture))

    def _compile(self, architecture: str, line_info: bool = False) -> bytes:
        try:
            return _dx_compile(self.name, self.layout, architecture, line_info)
        except ImportError as error:
            raise BuildError(f"the MathDx engine needs the extra fastchol[mathdx]: {error}") from error
        except Exception as error:  # Numba, nvmath and cuda.core share no base class
            needs = "it needs an NVIDIA driver and the versions in fastchol[mathdx]"
            raise BuildError(f"cannot compile {self} for {architecture} ({needs}): {error}") from error
