"""Triton as an offline compiler. Its cubins are cached and launched like any other kernel's.

Kernels are plain functions written against the `tl` below, so that importing them does not import Triton.
"""

import contextlib
import functools
import hashlib
import importlib.util
import inspect
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from fastchol.runtime.compiler import BuildError, cached_cubin, can_write_in, installed_versions
from fastchol.runtime.plan import Argument, Launch

# Enough of `triton.language` for annotations. The compiler sees the real module in its place.
tl: Any = SimpleNamespace(tensor="tensor", constexpr="constexpr", tuple="tuple")

DESCRIPTOR_BYTES = 128
DEVICE_FUNCTIONS: dict[str, Callable[..., Any]] = {}

_TRITON_LOCK = threading.Lock()  # its settings are global

_DeviceFunction = TypeVar("_DeviceFunction", bound=Callable[..., Any])


def device_function(function: _DeviceFunction) -> _DeviceFunction:
    """Stands where `@triton.jit` would. The function may use `tl` and other such functions, but no other global."""
    DEVICE_FUNCTIONS[function.__name__] = function
    return function


def matrix_types(aligned: bool) -> tuple[str, str]:
    """The types of a pointer to matrices and of their order, with the promises that allow 16-byte accesses."""
    return ("*fp32:16", "i64:4") if aligned else ("*fp32", "i64")


def _load_triton() -> Any:
    try:
        import triton
    except ImportError as error:
        raise BuildError(f"the Triton engine needs triton, as in the extra fastchol[triton] ({error})") from error
    return triton


def triton_version() -> str | None:
    """The installed release. Triton is imported only if it came under another name, as in torch's nightly builds."""
    if importlib.util.find_spec("triton") is None:
        return None
    return installed_versions("triton") or str(_load_triton().__version__)


@contextlib.contextmanager
def _usable_triton_cache(triton: Any) -> Iterator[None]:
    """Triton cannot compile without a cache of its own. Where that cannot be written, it gets a temporary one."""
    with _TRITON_LOCK:
        folder = Path(triton.knobs.cache.dir)  # it starts with "~" for a user with no home
        if not str(folder).startswith("~") and can_write_in(folder):
            yield
            return
        with tempfile.TemporaryDirectory() as scratch, triton.knobs.cache.scope():
            triton.knobs.cache.dir = scratch
            yield


@functools.cache
def _device_source() -> str:
    """It is the same in the package and in the bundle."""
    return "".join(inspect.getsource(function) for _, function in sorted(DEVICE_FUNCTIONS.items()))


def _jit_function(name: str) -> Any:
    """A device function as `triton.jit` would make it, but with the real `tl` and the other such functions in scope."""
    triton = _load_triton()
    scope: dict[str, Any] = {"tl": triton.language}

    class Scoped(triton.JITFunction):  # type: ignore[misc, name-defined]
        cache_key = hashlib.sha256((name + _device_source()).encode()).hexdigest()

        def get_capture_scope(self) -> dict[str, Any]:
            return scope

    scope.update((key, Scoped(function)) for key, function in DEVICE_FUNCTIONS.items())
    return scope[name]


@dataclass(frozen=True)
class TritonKernel:
    """One specialisation of a kernel.

    A plan is made before anything is compiled, so it states what a block may use, and a build that needs more fails.
    """

    function: Callable[..., None]
    types: tuple[str, ...]  # of the run-time arguments, all 64 bits wide; "i64:4" promises a multiple of 4
    constants: tuple[tuple[str, float], ...]
    warps: int
    stages: int
    shared_bytes: int
    descriptors: int = 0  # tensor descriptors, which each block builds in global scratch memory

    @property
    def entry(self) -> str:
        """The function's name in the cubin."""
        return self.function.__name__

    def launch(self, blocks: int, scratch: Argument = 0, **arguments: Argument) -> Launch:
        """Triton appends two arguments of its own: the descriptors' scratch memory, and its profiler's."""
        return Launch(self, blocks, 32 * self.warps, self.shared_bytes, {**arguments, "scratch": scratch, "profile": 0})

    def build(self, architecture: str) -> bytes:
        """The cubin, from the cache if it is there. Triton is imported only if it is not."""
        settings = [value for name, value in vars(self).items() if name != "function"]
        recipe = (architecture, self.entry, settings, _device_source())
        # Triton's cubins always have line info.
        return cached_cubin(self.entry, recipe, triton_version(), lambda _: self.compile(architecture).asm["cubin"])

    def compile(self, architecture: str) -> Any:
        """Triton's compiled kernel, with its PTX and metadata. Needs no GPU."""
        triton = _load_triton()
        function = _jit_function(self.entry)
        kinds = [kind.partition(":") for kind in self.types]
        signature = dict.fromkeys(function.arg_names, "constexpr")
        signature.update(zip(function.arg_names, (kind for kind, _, _ in kinds), strict=False))
        hints = {(i,): [["tt.divisibility", int(factor)]] for i, (_, _, factor) in enumerate(kinds) if factor}
        source = triton.compiler.ASTSource(function, signature, dict(self.constants), hints)
        capability = int(architecture.removeprefix("sm_").removesuffix("a"))
        target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
        what = f"{self.entry} {dict(self.constants)} for {architecture} with Triton {triton.__version__}"
        try:
            with _usable_triton_cache(triton):
                compiled = triton.compile(source, target, {"num_warps": self.warps, "num_stages": self.stages})
        except (triton.TritonError, RuntimeError, OSError) as error:
            raise BuildError(f"{what}: {error}") from error
        used = compiled.metadata
        for name, needed, planned in (
            ("warps", used.num_warps, self.warps),
            ("bytes of shared memory", used.shared, self.shared_bytes),
            ("bytes of scratch memory", used.global_scratch_size, DESCRIPTOR_BYTES * self.descriptors),
            ("bytes for the profiler", used.profile_scratch_size, 0),
        ):
            if needed > planned:
                raise BuildError(f"{what} needs {needed} {name}, and its plan gives it {planned}")
        return compiled
