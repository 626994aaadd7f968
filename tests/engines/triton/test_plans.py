"""The Triton engine without a GPU: its plans, its kernels in the interpreter, and what they compile to."""

import importlib.metadata
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import bundle
from fastchol.engines.base import Problem
from fastchol.engines.cuda.cholesky.dataflow import Dataflow
from fastchol.engines.triton.engine import TritonEngine, triton_rates
from fastchol.engines.triton.toolchain import TritonKernel
from fastchol.engines.triton.update import UpdateTiling
from fastchol.engines.widths import fitted_widths
from fastchol.runtime.compiler import BuildError
from fastchol.runtime.plan import Card
from matrices import A100, B200, H100, dense, rbf, residual
from reference import FAMILIES, check_implementation, generate_input

pytest.importorskip("triton")

from triton_interpreter import interpret

ENGINE = TritonEngine()
T4 = Card((7, 5), 40, 65536)
TINY_HOPPER = replace(H100, multiprocessors=2)  # takes wide tiles on small matrices, several to a block


def default_plan(problem, card=H100):
    return ENGINE.plan(problem, card, ENGINE.candidates(problem, card)[0])


def lower_only(data):
    return data.tril() + torch.full_like(data, torch.nan).triu(1)


def kernels_of(card, aligned=True):
    problems = [Problem(1, n, precision="fast", aligned=aligned) for n in (8, 16, 32, 1024, 16384)]
    plans = [default_plan(problem, card) for problem in (*problems, Problem(1, 16384, aligned=aligned))]
    return {launch.kernel for plan in plans for launch in plan.launches if isinstance(launch.kernel, TritonKernel)}


@pytest.mark.parametrize(("batch", "n"), [(5, 1), (6, 7), (3, 12), (2, 31), (1, 32), (2, 33), (1, 64)])
def test_small_matrices_are_factored_from_their_lower_triangles(batch, n):
    data = dense(batch, n)
    factor = interpret(default_plan(Problem(batch, n)), lower_only(data))
    assert residual(data, factor) < 3e-7
    assert not factor.triu(1).any()


def test_blocked_panels_pass_the_checker_on_every_family():
    data = torch.cat([generate_input(1, 67, 4, 7, case).cpu() for case in FAMILIES])
    plan = ENGINE.plan(Problem(len(data), 67), A100, {"family": "blocked", "width": 64})
    factor = interpret(plan, lower_only(data))
    assert check_implementation(data, factor)[0]
    assert residual(data, factor) < 3e-7


@pytest.mark.parametrize(("n", "scale"), [(8, 2.0**-130), (36, 2.0**-100), (36, 2.0**120)])
def test_the_scale_does_not_matter(n, scale):
    data = dense(1, n) * scale
    assert residual(data, interpret(default_plan(Problem(1, n)), data)) < (1e-5 if scale < 2.0**-126 else 3e-7)


@pytest.mark.parametrize(("n", "pivot", "value"), [(8, 3, -1.0), (8, 7, torch.nan), (40, 35, 0.0)])
def test_a_failed_pivot_shows_there_and_nowhere_earlier(n, pivot, value):
    data = dense(2, n)
    data[0, pivot, pivot] = value
    factor = interpret(default_plan(Problem(2, n)), data)
    assert factor[0].diagonal().isfinite().tolist() == [True] * pivot + [False] * (n - pivot)
    assert residual(data[1], factor[1]) < 3e-7


@pytest.mark.parametrize(
    ("data", "precision", "width", "limit"),
    [(dense(1, 771), "fast", 384, 3e-4), (torch.cat([rbf(1, 260), dense(1, 260)]), "full", 128, 3e-7)],
    ids=["fast", "full"],
)
def test_the_update_joins_the_dataflow_kernels_panels(data, precision, width, limit):
    problem = Problem(*data.shape[:2], precision=precision)
    plan = ENGINE.plan(problem, TINY_HOPPER, {"family": "panels", "width": width, "fast": 1})
    assert plan.name == f"triton/panels/{precision}"
    # Without its redo, a fast plan cannot repair a wrong update.
    factor = interpret(replace(plan, launches=plan.launches[:-1]) if precision == "fast" else plan, lower_only(data))
    assert residual(data, factor) < limit
    assert not factor.triu(1).any()


@settings(derandomize=True, deadline=None)
@given(st.sampled_from([(64, 64), (128, 128), (128, 256)]), st.integers(1, 3000), st.integers(0, 3000))
def test_the_tile_count_is_of_those_that_reach_the_lower_triangle(shape, columns, rows_below):
    height, width = shape
    corners = [(top, left) for top in range(0, columns + rows_below, height) for left in range(0, columns, width)]
    count = UpdateTiling(height, width, 4, 2).count(columns + rows_below, columns)
    assert count == sum(left < top + height for top, left in corners)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(1, 3), st.integers(1, 20000), st.integers(1, 64), st.booleans(), st.sampled_from([H100, B200]))
def test_fitted_widths_cover_the_matrix(batch, n, widest, fast, card):
    widths = fitted_widths(Dataflow(Problem(batch, n), card, fast=fast), 128 * widest, triton_rates)
    assert n <= sum(widths) < n + 128
    assert all(0 < width <= 128 * widest and width % 128 == 0 for width in widths)


@pytest.mark.parametrize("card", [T4, A100, H100, B200], ids=lambda card: card.architecture)
@pytest.mark.parametrize(("batch", "n"), [(1 << 20, 5), (4096, 32), (640, 512), (3, 4097), (1, 16384), (1, 32768)])
def test_every_candidate_fits_the_card(card, batch, n):
    for precision in ("fast", "full"):
        problem = Problem(batch, n, precision=precision)
        for options in ENGINE.candidates(problem, card):
            for launch in ENGINE.plan(problem, card, options).launches:
                assert launch.shared_bytes <= card.shared_bytes
                assert 0 < launch.blocks < 2**31 and launch.threads <= 1024


@pytest.mark.parametrize(
    ("card", "options", "message"),
    [
        (H100, {"family": "registers"}, "must be blocked or panels .* got 'registers'"),
        (A100, {"family": "panels", "width": 256}, "must be blocked for .* got 'panels'"),
        (H100, {"family": "panels", "width": 192}, "multiple of 128 .* got 192"),
        (H100, {"family": "blocked", "width": 0}, "multiple of 64 .* got 0"),
    ],
)
def test_bad_options_are_refused(card, options, message):
    with pytest.raises(ValueError, match=message):
        ENGINE.plan(Problem(1, 600), card, options)


def test_other_types_and_older_cards_have_no_candidates():
    assert not ENGINE.candidates(Problem(1, 64, "float64"), H100)
    assert not ENGINE.candidates(Problem(1, 64), Card((7, 0), 80, 98304))


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize(("card", "product"), [(H100, "wgmma.mma_async"), (B200, "tcgen05.mma")], ids=["H100", "B200"])
def test_every_kernel_compiles_within_its_plan(card, product, aligned):
    kernels = kernels_of(card, aligned)
    assert len(kernels) == 7
    for kernel in kernels:
        compiled = kernel.compile(card.architecture)
        assert compiled.asm["ptx"].count(".param .u64") == len(kernel.types) + 2
        assert (compiled.metadata.tmem_size or 0) <= 512
        if kernel.entry == "trapezoid_update":
            assert product in compiled.asm["ptx"] and "cp.async.bulk.tensor" in compiled.asm["ptx"]


def test_the_blocked_kernels_compile_for_turing():
    assert all(kernel.build(T4.architecture).startswith(b"\x7fELF") for kernel in kernels_of(T4))


def test_a_kernel_that_outgrows_its_plan_is_refused():
    kernel = default_plan(Problem(1, 16384, precision="fast"), B200).launches[1].kernel
    with pytest.raises(BuildError, match=r"needs \d+ bytes of shared memory, and its plan gives it 1000"):
        replace(kernel, shared_bytes=1000).compile(B200.architecture)


def test_without_triton_the_error_names_the_extra(monkeypatch):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", absent)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(BuildError, match=r"fastchol\[triton\]"):
        default_plan(Problem(1, 8)).launches[0].kernel.build("sm_90a")


def test_the_bundle_imports_triton_only_to_compile(tmp_path):
    (tmp_path / "bundled.py").write_text(bundle.bundle(bundle.ROOT / "src"), encoding="utf-8")
    script = """
import sys
from bundled import Card, Problem, TritonEngine
engine, card = TritonEngine(), Card((10, 0), 148, 232448)
update = engine.plan(Problem(1, 16384, precision="fast"), card, {"family": "panels", "width": 2048}).launches[1]
registers = engine.plan(Problem(1, 8), card, {"family": "registers"}).launches[0]
assert "triton" not in sys.modules
assert "tcgen05.mma" in update.kernel.compile("sm_100a").asm["ptx"]
assert "shfl" in registers.kernel.compile("sm_100a").asm["ptx"]
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
