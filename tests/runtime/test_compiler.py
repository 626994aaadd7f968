"""The compile cache, and the places where it may have to live."""

import importlib.metadata
import os
import pwd
import subprocess
import sys

import pytest

from fastchol.dispatch import Routing, choose_plan, is_installed
from fastchol.engines.base import Problem
from fastchol.engines.cute.engine import CuteKernel
from fastchol.runtime import compiler
from fastchol.runtime.compiler import BuildError, CudaKernel, cached_build
from matrices import H100

needs_triton = pytest.mark.skipif(not is_installed("triton"), reason="needs Triton")


def kernel_of(body):
    return CudaKernel("f", "f.cu", (), {"f.cu": f'extern "C" __global__ void f(int* p) {{ {body} }}'})


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTCHOL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_build_is_kept_under_its_recipe(cache):
    assert cached_build("a", lambda: b"first") == b"first"
    assert cached_build("a", lambda: b"second") == b"first"
    assert cached_build("b", lambda: b"second") == b"second"


def test_source_and_architecture_are_part_of_the_recipe(cache):
    builds = [
        kernel_of("*p = 1;").build("sm_80"),
        kernel_of("*p = 2;").build("sm_80"),
        kernel_of("*p = 1;").build("sm_90a"),
    ]
    assert len(set(builds)) == 3


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-1], lambda old: old[:-1] + b"!"])
def test_a_damaged_entry_is_rebuilt(cache, damage):
    cached_build("a", lambda: b"payload")
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached_build("a", lambda: b"again") == b"again"
    assert cached_build("a", lambda: b"never") == b"again"


def test_a_cache_that_cannot_be_written_is_survived(cache):
    cache.write_text("a file in the folder's place, which stops root too")
    assert kernel_of("*p = 1;").build("sm_80").startswith(b"\x7fELF")


def test_processes_that_build_at_once_leave_one_whole_entry(cache):
    script = (
        "import time; from fastchol.runtime.compiler import cached_build\n"
        "for i in range(50): assert cached_build(i, lambda: time.sleep(0.01) or bytes(200_000)) == bytes(200_000)"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    processes = [subprocess.Popen([sys.executable, "-c", script], env=environment) for _ in range(2)]
    assert [process.wait(120) for process in processes] == [0, 0]
    assert [entry.stat().st_size for entry in cache.iterdir()] == [200_032] * 50


def test_a_failed_build_names_its_cause(cache):
    with pytest.raises(BuildError, match=r"(?s)f\.cu.*sm_90a.*no_such_name"):
        kernel_of("no_such_name();").build("sm_90a")


def first_kernel(engine, n=8):
    return choose_plan(Problem(1, n), H100, Routing(engine=engine)).launches[0].kernel


def test_each_version_of_a_compiler_has_its_entry_and_any_serves_without_one(cache):
    assert cached_build("a", lambda: b"old", "1.0") == b"old"
    assert cached_build("a", lambda: b"new", "2.0") == b"new"
    assert cached_build("a", lambda: b"never", "1.0") == b"old"
    assert cached_build("a", lambda: b"never", None) in (b"old", b"new")
    assert cached_build("b", lambda: b"built", None) == b"built"


@pytest.mark.parametrize("engine", [pytest.param("triton", marks=needs_triton), "mathdx", "cute"])
def test_an_upgrade_rebuilds_and_a_carried_cache_needs_no_compiler(engine, cache, monkeypatch):
    kernel, release = CuteKernel(1, True) if engine == "cute" else first_kernel(engine), None

    def version(package):
        if release is None:
            raise importlib.metadata.PackageNotFoundError(package)
        return release

    real = compiler.cached_build
    monkeypatch.setattr(compiler, "cached_build", lambda recipe, _, by: real(recipe, lambda: release.encode(), by))
    monkeypatch.setattr(importlib.metadata, "version", version)
    for release in ("1", "2", "1"):
        assert kernel.build("sm_90a") == release.encode()
    release = None
    monkeypatch.setitem(sys.modules, "triton", None)
    assert kernel.build("sm_90a") in (b"1", b"2")


def test_a_carried_cache_needs_no_nvrtc(cache, monkeypatch):
    cubin = kernel_of("*p = 1;").build("sm_80")
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert kernel_of("*p = 1;").build("sm_80") == cubin
    with pytest.raises(BuildError, match="needs cuda-bindings and NVRTC"):
        kernel_of("*p = 2;").build("sm_80")


@needs_triton
def test_the_switch_keeps_line_info_sass_and_sources(cache, tmp_path, monkeypatch):
    plain = first_kernel("cuda").build("sm_90a")
    monkeypatch.setenv("FASTCHOL_KEEP_DIR", str(tmp_path / "kept"))
    cubin = first_kernel("cuda").build("sm_90a")
    (folder,) = (tmp_path / "kept").iterdir()
    assert b".debug_line" in cubin and b".debug_line" not in plain
    assert (folder / "kernel.cubin").read_bytes() == cubin and (folder / first_kernel("cuda").file).is_file()
    assert 'threads.cu", line' in (folder / "kernel.sass").read_text()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("FASTCHOL_CACHE_DIR", "~/x")
    cached_build("a", lambda: b"payload")
    assert [path.parent for path in tmp_path.rglob("*.bin")] == [tmp_path / "home/x"]


@needs_triton
@pytest.mark.parametrize("home", ["unwritable", "missing"])
def test_kernels_build_without_a_usable_home(home, tmp_path, monkeypatch):
    import triton

    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "XDG_CACHE_HOME", "FASTCHOL_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    (file := tmp_path / "home").write_text("a file in the folder's place, which stops root too")
    if home == "unwritable":
        monkeypatch.setenv("HOME", str(file))
    else:
        monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.setenv("TRITON_HOME", os.path.expanduser("~/"))  # noqa: PTH111  (what Triton does at its import)
    before = triton.knobs.cache.dir
    assert all(each.build("sm_90a").startswith(b"\x7fELF") for each in (kernel_of("*p = 1;"), first_kernel("triton")))
    assert list(tmp_path.iterdir()) == [file] and triton.knobs.cache.dir == before
