"""The Numba/MathDx engine: its plans, its kernels compiled for a B200, and its results on a GPU."""

import ctypes.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fastchol.dispatch import is_installed
from fastchol.engines.base import Problem
from fastchol.engines.mathdx import build
from fastchol.engines.mathdx.engine import DX_LARGEST_N, MathdxEngine
from fastchol.runtime.compiler import BuildError
from fastchol.runtime.device import open_device
from fastchol.runtime.executor import Executor
from fastchol.runtime.plan import Card
from matrices import A100, B200, H100, dense, residual
from reference import FAMILIES, generate_input, judge

ENGINE = MathdxEngine()
HERE = Path(__file__).parent
SMALL_CARD = Card((8, 9), 128, 101376)
DTYPES = ("float32", "float64")
# On an H100 these reach every compiled size, and both sides of a tile's edge.
ON_GPU = [
    *((dtype, "block", n) for dtype in DTYPES for n in (1, 7, 16, 17, 32, 63, 64, 90, 128, 131, 169)),
    ("float32", "block", 241),
    *((dtype, "tiled", n) for dtype in DTYPES for n in (65, 128, 191, 512, 1001, 2048)),
]


@pytest.mark.parametrize("card", [A100, H100, B200, SMALL_CARD, Card((7, 5), 40, 65536)])
@pytest.mark.parametrize(("dtype", "entry_bytes"), [("float32", 4), ("float64", 8)])
def test_one_block_serves_every_n_that_fits_and_tiles_the_rest(card, dtype, entry_bytes):
    for n in (*range(1, 260), 1024, DX_LARGEST_N):
        problem = Problem(3, n, dtype)
        candidates = ENGINE.candidates(problem, card)
        assert candidates
        assert ({"family": "block"} in candidates) == (n * (n | 1) * entry_bytes + 4 <= card.shared_bytes)
        for options in candidates:
            assert all(step.shared_bytes <= card.shared_bytes for step in ENGINE.plan(problem, card, options).launches)
    assert not ENGINE.candidates(Problem(3, DX_LARGEST_N + 1, dtype), card)


def test_a_cached_cubin_is_not_compiled_again(monkeypatch, tmp_path):
    monkeypatch.setenv("FASTCHOL_CACHE_DIR", str(tmp_path))
    compiled = []
    monkeypatch.setattr(build, "_dx_compile", lambda *what: compiled.append(what) or repr(what).encode())
    kernels = [ENGINE.plan(Problem(1, n), H100, {"family": "block"}).launches[0].kernel for n in (20, 30, 40)]
    cubins = [kernel.build(architecture) for kernel in kernels for architecture in ("sm_90a", "sm_100a")]
    assert len(compiled) == len(set(cubins)) == 4


COMPILE = """
import sys
if sys.argv[1] == "float32":
    from submission import Card, Problem, Routing, Rule, choose_plan
else:
    from fastchol.dispatch import Card, Problem, Routing, Rule, choose_plan
card = Card((10, 0), 148, 232448)
for n in map(int, sys.argv[2:]):
    plan = choose_plan(Problem(2, n, sys.argv[1]), card, Routing((Rule("mathdx"),)))
    for kernel in dict.fromkeys(step.kernel for step in plan.launches):
        cubin = kernel.build(card.architecture)
        assert cubin[:4] == b"\\x7fELF" and b"sm_100a" in cubin and b".text." + kernel.entry.encode() in cubin
        print(kernel.name)
"""


@pytest.mark.skipif(not is_installed("mathdx"), reason="needs fastchol[mathdx]")
def test_every_kernel_compiles_for_a_b200(tmp_path):
    """Each kernel in each dtype. For float32, every size that a ranked shape takes, and from submission.py."""
    environment = os.environ | {"FASTCHOL_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    if not ctypes.util.find_library("cuda"):
        source, library = HERE / "driver_version.cpp", tmp_path / "libcuda.so.1"
        subprocess.run(["g++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
        environment["LD_LIBRARY_PATH"] = os.pathsep.join([str(tmp_path), os.environ.get("LD_LIBRARY_PATH", "")])
    runs = [
        subprocess.Popen([sys.executable, "-c", COMPILE, *job], env=environment, stdout=subprocess.PIPE, text=True)
        for job in (("float32", "32", "64", "128", "256"), ("float64", "32", "256"))
    ]
    compiled = [run.communicate()[0].split() for run in runs]
    assert compiled == [["block", "block", "block", "update", "solve"], ["block", "update", "solve"]]


def executor(dtype, family, batch, n, card=None):
    device, problem = open_device(0), Problem(batch, n, dtype)
    if {"family": family} not in ENGINE.candidates(problem, device.card):
        pytest.skip("does not fit this card")
    try:
        return Executor(device, ENGINE.plan(problem, card or device.card, {"family": family}))
    except BuildError:
        if is_installed("mathdx"):
            raise
        pytest.skip("needs fastchol[mathdx]")


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "family", "n"), ON_GPU)
def test_all_families_at_any_scale_from_the_lower_triangle(dtype, family, n):
    batch = 19 if n <= 32 else 2
    factorize = executor(dtype, family, batch, n)
    inputs = [generate_input(batch, n, 4, n, case) for case in FAMILIES]
    for data, scale in [*((each, 1.0) for each in inputs), (inputs[0], 2.0**40), (inputs[0], 2.0**-40)]:
        given = data.to(getattr(torch, dtype)) * scale**2 + torch.full_like(data, torch.nan).triu(1)
        copy, guarded = given.clone(), given.new_full((batch + 2, n, n), torch.nan)
        factorize.run(given, guarded[1:-1], None)
        factor = guarded[1:-1] / scale
        verdict = judge(data, factor.float())
        assert verdict.passed, verdict.message
        assert residual(data, factor) < 20 * torch.finfo(factor.dtype).eps
        assert not factor.triu(1).any()
        assert guarded[[0, -1]].isnan().all()
        assert given.tril().equal(copy.tril())


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "family", "n"), ON_GPU)
def test_the_first_bad_diagonal_entry_is_the_failed_pivot(dtype, family, n):
    data, k = generate_input(7, n, 2, n).to(getattr(torch, dtype)), 2 * n // 3
    data[0, k, k], data[1, k], data[2, k, 0], data[3, k, 0] = -1, 0, torch.nan, torch.inf
    data[4, -1, -1], data[5, -1] = -1, 0
    factor = executor(dtype, family, 7, n)(data)
    bad = ~factor.diagonal(dim1=1, dim2=2).isfinite()
    assert [row.nonzero()[0].item() for row in bad[:6]] == [k, k, k, k, n - 1, n - 1]
    assert residual(data[6:], factor[6:]) < 20 * torch.finfo(factor.dtype).eps


@pytest.mark.gpu
def test_a_replayed_graph_follows_its_input():
    factorize, data = executor("float32", "tiled", 3, 300), dense(3, 300, device="cuda")
    output, graphs = torch.empty_like(data), open_device(0).queue(0).graphs
    graphs.clear()
    for seed in range(4):
        factorize.run(data.copy_(dense(3, 300, seed, "cuda")), output, None)
        assert residual(data, output) < 2e-6
    assert len(graphs) == 1


@pytest.mark.gpu
def test_the_small_tiles_of_a_card_with_less_shared_memory():
    data = generate_input(3, 150, 2, 0).double()
    assert residual(data, executor("float64", "tiled", 3, 150, SMALL_CARD)(data)) < 4e-15
