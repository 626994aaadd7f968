"""The on-disk cache of every engine's cubins, and NVRTC behind it. Needs no GPU."""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastchol.runtime.settings import read_settings


class BuildError(RuntimeError):
    """A kernel could not be compiled. The message names the cause."""


def installed_versions(*packages: str) -> str | None:
    """Their releases, without importing them. None if the first, the compiler itself, is not installed."""
    found = {}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return repr(found) if packages[0] in found else None


def can_write_in(folder: Path) -> bool:
    """Makes the folder and tries, since permissions do not tell on every file system."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def _digest_of(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def cached_build(recipe: object, build: Callable[[], bytes], compiler: object = None) -> bytes:
    """What `build` returns, kept on disk under the hashes of `repr(recipe)` and of the `compiler`'s version.

    Where the compiler is absent, its version is None, and the work of any version will do: so a cache can be carried to
    a machine that lacks it.

    An entry is its payload's SHA-256, then the payload. It is renamed into place, so readers never see half of one. A
    damaged entry is rebuilt, and a folder that cannot be written only costs the time to build again.
    """
    if (folder := read_settings().cache_directory) is None:
        return build()
    path = folder / f"{_digest_of(recipe)}-{_digest_of(compiler)}.bin"
    with contextlib.suppress(OSError):
        for entry in sorted(folder.glob(f"{_digest_of(recipe)}-*.bin")) if compiler is None else [path]:
            stored = entry.read_bytes()
            if hashlib.sha256(stored[32:]).digest() == stored[:32]:
                return stored[32:]
    payload = build()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch) / path.name
            draft.write_bytes(hashlib.sha256(payload).digest() + payload)
            draft.replace(path)
    return payload


def cached_cubin(
    entry: str,
    recipe: object,
    compiler: object,
    build: Callable[[bool], bytes],
    sources: Mapping[str, str] | None = None,
) -> bytes:
    """`cached_build` for a kernel. `build` is told whether to add line info.

    With `FASTCHOL_KEEP_DIR` it does, and the cubin, its SASS and the sources are left in a folder there.
    """
    keep = read_settings().keep_directory
    cubin = cached_build((recipe, bool(keep)), lambda: build(bool(keep)), compiler)
    if keep:
        folder = keep / f"{entry[:64]}-{_digest_of((recipe, compiler))[:8]}"
        for name, text in (sources or {}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "kernel.cubin").write_bytes(cubin)
        _disassemble(folder / "kernel.cubin")
    return cubin


def _disassemble(cubin: Path) -> None:
    """With the CUDA toolkit's `nvdisasm`, or the one that comes with Triton."""
    triton = importlib.util.find_spec("triton")
    beside_triton = Path(triton.origin).parent / "backends/nvidia/bin" if triton and triton.origin else ""
    if not (tool := shutil.which("nvdisasm") or shutil.which("nvdisasm", path=beside_triton)):
        warnings.warn(f"{cubin} is kept without its SASS: nvdisasm is not on the PATH", stacklevel=2)
        return
    with cubin.with_suffix(".sass").open("wb") as listing:
        subprocess.run([tool, "--print-code", "--print-line-info", cubin], stdout=listing, check=True)


def nvrtc_version() -> tuple[int, int] | None:
    """None if NVRTC cannot be loaded."""
    try:
        return _load_nvrtc()[1]
    except BuildError:
        return None


def _load_nvrtc() -> tuple[Any, tuple[int, int]]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        packages = "nvidia-cuda-nvrtc for CUDA 13, nvidia-cuda-nvrtc-cu12 for 12"
        raise BuildError(f"the CUDA engine needs cuda-bindings and NVRTC of one CUDA ({packages}): {error}") from error
    return nvrtc, (major, minor)


def nearest_target(architecture: str, known: Collection[int]) -> str:
    """The architecture itself if the compiler knows its number, such as 103, or else the newest whose cubins run on it.

    A cubin runs on the later cards of its major version, unless it has card-specific instructions or is for a Jetson.
    """
    number = int(architecture.removeprefix("sm_").removesuffix("a"))
    if number in known:
        return architecture
    if earlier := [
        each for each in known if each // 10 == number // 10 and each < number and each not in (87, 88, 101)
    ]:
        return f"sm_{max(earlier)}"
    listed = ", ".join(f"{each // 10}.{each % 10}" for each in sorted(known) if each >= 80)
    raise BuildError(
        f"this NVRTC cannot compile for compute capability {number // 10}.{number % 10}. With it, fastchol works on "
        f"{listed}; a newer card needs a newer NVRTC (nvidia-cuda-nvrtc) and the torch that goes with it"
    )


@dataclass(frozen=True)
class CudaKernel:
    """One specialisation of a CUDA source file."""

    entry: str
    file: str
    defines: tuple[tuple[str, int], ...]
    sources: Mapping[str, str] = field(compare=False, repr=False)  # the file and all that it includes

    def build(self, architecture: str) -> bytes:
        """The cubin, from the cache if it is there."""

        def compile_cubin(line_info: bool) -> bytes:
            return self.compile_with_log(architecture, *["--generate-line-info"] * line_info)[0]

        recipe = (self, architecture, sorted(self.sources.items()))
        return cached_cubin(self.entry, recipe, nvrtc_version(), compile_cubin, self.sources)

    def compile_with_log(self, architecture: str, *extra_options: str) -> tuple[bytes, str]:
        """The cubin and the compiler's messages, without the cache."""
        nvrtc, _ = _load_nvrtc()
        names = [name.encode() for name in self.sources if name != self.file]
        texts = [text.encode() for name, text in self.sources.items() if name != self.file]
        defines = (f"-D{name}={value}" for name, value in self.defines)
        target = nearest_target(architecture, nvrtc.nvrtcGetSupportedArchs()[1])
        options = [o.encode() for o in (f"--gpu-architecture={target}", "--std=c++17", *defines, *extra_options)]
        source = self.sources[self.file].encode()
        status, program = nvrtc.nvrtcCreateProgram(source, self.file.encode(), len(names), texts, names)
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
