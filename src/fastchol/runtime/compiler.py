"""NVRTC, behind an on-disk cache. Needs no GPU."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


class BuildError(RuntimeError):
    """A kernel could not be compiled. The message names the cause."""


def cache_directory() -> Path:
    """`FASTCHOL_CACHE_DIR`, or `fastchol` in the user's cache folder."""
    if chosen := os.environ.get("FASTCHOL_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastchol"


def cached_build(recipe: object, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, kept on disk under the hash of `repr(recipe)`.

    An entry is its payload's SHA-256, then the payload. It is renamed into place, so readers never see half of one. A
    damaged entry is rebuilt, and a folder that cannot be written only costs the time to build again.
    """
    path = cache_directory() / f"{hashlib.sha256(repr(recipe).encode()).hexdigest()}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    payload = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            draft.write_bytes(hashlib.sha256(payload).digest() + payload)
            draft.replace(path)
    return payload


def _load_nvrtc() -> tuple[Any, tuple[int, int]]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise BuildError(f"the CUDA engine needs cuda-bindings and NVRTC (nvidia-cuda-nvrtc): {error}") from error
    return nvrtc, (major, minor)


@dataclass(frozen=True)
class CudaKernel:
    """One specialisation of a CUDA source file."""

    entry: str
    file: str
    defines: tuple[tuple[str, int], ...]
    sources: Mapping[str, str] = field(compare=False, repr=False)  # the file and all that it includes

    def build(self, architecture: str) -> bytes:
        """The cubin, from the cache if it is there."""
        recipe = (_load_nvrtc()[1], self, architecture, sorted(self.sources.items()))
        return cached_build(recipe, lambda: self.compile_with_log(architecture)[0])

    def compile_with_log(self, architecture: str, *extra_options: str) -> tuple[bytes, str]:
        """The cubin and the compiler's messages, without the cache."""
        nvrtc, _ = _load_nvrtc()
        names = [name.encode() for name in self.sources]
        texts = [text.encode() for text in self.sources.values()]
        defines = (f"-D{name}={value}" for name, value in self.defines)
        options = [o.encode() for o in (f"--gpu-architecture={architecture}", "--std=c++17", *defines, *extra_options)]
        source = self.sources[self.file].encode()
        status, program = nvrtc.nvrtcCreateProgram(source, self.entry.encode(), len(names), texts, names)
        if status:
            raise BuildError(f"NVRTC refused {self.file}: {status.name}")
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            raw_log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, raw_log)
            log = raw_log.decode(errors="replace").rstrip("\0")
            if status:
                raise BuildError(f"{self.file} {dict(self.defines)} for {architecture}: {status.name}\n{log}")
            cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
            nvrtc.nvrtcGetCUBIN(program, cubin)
            return cubin, log
        finally:
            nvrtc.nvrtcDestroyProgram(program)
