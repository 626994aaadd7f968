"""`python -m fastchol info`: what a bug report should say. Whatever is broken is reported, and raises nothing."""

import platform
from collections.abc import Iterator
from importlib import metadata

import torch

from fastchol import __version__
from fastchol.dispatch import ENGINES, current_routing, is_installed
from fastchol.runtime.compiler import nvrtc_version
from fastchol.runtime.device import open_device
from fastchol.runtime.launch import driver_result
from fastchol.runtime.settings import read_settings

_PACKAGES = ("cuda-bindings", "triton", "nvmath-python", "numba-cuda", "nvidia-cutlass-dsl")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _card(index: int) -> str:
    name = torch.cuda.get_device_name(index)
    try:
        device = open_device(index)
        version = driver_result(device.driver.cuDriverGetVersion())
        card, driver = device.card, f"a driver for CUDA {version // 1000}.{version % 1000 // 10}"
        return f"{name}, {card.architecture}, {card.multiprocessors} multiprocessors, {driver}"
    except (RuntimeError, OSError) as error:
        return f"{name}: {error}"


def _routing() -> str:
    settings = read_settings()
    try:
        rules = len(current_routing().rules)
    except ValueError as error:
        return str(error)
    forced, table = f"only the {settings.engine} engine", f"{rules} rules from {settings.routes or 'a saved table'}"
    chosen = [text for text, on in [(forced, settings.engine), (table, rules), ("portable", settings.portable)] if on]
    return ", ".join(chosen) or "the shipped ones"


def _cache() -> str:
    if (folder := read_settings().cache_directory) is None:
        return "none, as there is no home folder: set FASTCHOL_CACHE_DIR"
    sizes = [entry.stat().st_size for entry in folder.glob("*.bin")]
    return f"{folder}, {len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB"


def installation() -> Iterator[tuple[str, str]]:
    """A label and a text for each line."""
    yield "fastchol", __version__
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    yield "torch", f"{torch.__version__}, {f'for CUDA {torch.version.cuda}' if torch.version.cuda else 'without CUDA'}"
    cards = [(f"cuda:{index}", _card(index)) for index in range(torch.cuda.device_count())]
    yield from cards or [("GPU", "none")]
    yield "NVRTC", "{}.{}".format(*nvrtc) if (nvrtc := nvrtc_version()) else "not found"
    yield from ((package, _version(package)) for package in _PACKAGES)
    yield "engines", ", ".join(filter(is_installed, ENGINES))
    yield "routes", _routing()
    yield "cache", _cache()
