"""NVRTC, behind an on-disk cache. Needs no GPU."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastchol.runtime.plan import Kernel


class BuildError(RuntimeError):
    """A kernel could not be compiled. The message names the cause."""


def cache_directory() -> Path:
    """`FASTCHOL_CACHE_DIR`, or `fastchol` in the user's cache folder."""
    if chosen := os.environ.get("FASTCHOL_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fastchol"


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


def _options(kernel: Kernel, architecture: str) -> list[str]:
    return [f"--gpu-architecture={architecture}", "--std=c++17", *(f"-D{k}={v}" for k, v in kernel.defines)]


def compile_with_log(kernel: Kernel, architecture: str, *extra_options: str) -> tuple[bytes, str]:
    """The cubin and the compiler's messages, without the cache."""
    nvrtc, _ = _load_nvrtc()
    names = [name.encode() for name in kernel.sources]
    texts = [text.encode() for text in kernel.sources.values()]
    options = [option.encode() for option in (*_options(kernel, architecture), *extra_options)]
    source = kernel.sources[kernel.file].encode()
    status, program = nvrtc.nvrtcCreateProgram(source, kernel.entry.encode(), len(names), texts, names)
    if status:
        raise BuildError(f"NVRTC refused {kernel.file}: {status.name}")
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        raw_log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, raw_log)
        log = raw_log.decode(errors="replace").rstrip("\0")
        if status:
            raise BuildError(f"{kernel.file} {dict(kernel.defines)} for {architecture}: {status.name}\n{log}")
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin, log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_kernel(kernel: Kernel, architecture: str) -> bytes:
    """The kernel's cubin, from the cache if it is there."""
    recipe = (_load_nvrtc()[1], kernel.file, _options(kernel, architecture), sorted(kernel.sources.items()))
    return cached_build(recipe, lambda: compile_with_log(kernel, architecture)[0])
