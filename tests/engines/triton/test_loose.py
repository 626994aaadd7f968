"""The precision `loose`: who gets it, its kernels in the interpreter, what they compile to, and its results."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import bundle
import fastchol
from fastchol.dispatch import Routing, choose_plan
from fastchol.engines.base import Problem
from fastchol.engines.triton.loose import LOOSE_FROM, LooseLimits, loose_plan
from fastchol.runtime.device import open_device
from fastchol.runtime.executor import Executor
from fastchol.tuning.timing import gpu_products
from matrices import A100, B200, H100, dense, from_fast_pass, make_room, poison_upper, residual
from reference import judge

pytest.importorskip("triton")

from triton_interpreter import interpret

N = 516
SMALL = LooseLimits(tolerance=0.04, weak=5, spread=4)  # what the real limits come to at this size


def test_only_large_matrices_on_cards_with_8_bit_products_get_it():
    def plan(n, card, precision="loose", engine=None):
        return choose_plan(Problem(1, n, precision=precision), card, Routing(engine=engine))

    assert plan(LOOSE_FROM, H100).name == plan(32768, B200).name == "triton/panels/loose"
    assert plan(32768, H100).workspace_bytes <= 4 * 32768**2 + (64 << 20)
    for n, card, engine in ((LOOSE_FROM - 1, H100, None), (32768, A100, None), (32768, H100, "cuda")):
        assert plan(n, card, "loose", engine) == plan(n, card, "fast", engine)


def test_the_api_refuses_it():
    for function in (fastchol.cholesky, fastchol.cholesky_ex, fastchol.explain):
        with pytest.raises(ValueError, match="'fast' or 'full', got 'loose'"):
            function(torch.eye(2), precision="loose")
    with pytest.raises(ValueError, match="'fast' or 'full', got 'loose'"):
        torch.ops.fastchol.cholesky_ex(torch.eye(2), False, "loose")


def test_the_bundler_can_build_it_in(tmp_path, monkeypatch):
    monkeypatch.delenv("FASTCHOL_PRECISION", raising=False)
    assert bundle.main(["--precision", "loose", "--output", str(tmp_path / "entry.py")]) == 0
    script = """
from entry import *
problem = describe_problem(1, 32768, torch.float32, ENTRY_PRECISION, True)
update = choose_plan(problem, Card((10, 0), 148, 232448)).launches[1].kernel
assert "tcgen05.mma.cta_group::1.kind::f8f6f4" in update.compile("sm_100a").asm["ptx"]
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(("card", "product"), [(H100, "f32.e4m3.e4m3"), (B200, "kind::f8f6f4")], ids=["H100", "B200"])
def test_the_kernels_compile_within_their_plan(card, product):
    kernels = {launch.kernel.entry: launch.kernel for launch in loose_plan(Problem(1, 32768), card).launches}
    assert product in kernels["loose_update"].compile(card.architecture).asm["ptx"]
    assert all(
        kernels[name].build(card.architecture).startswith(b"\x7fELF") for name in ("loose_gather", "loose_check")
    )


def small_plan(batch, limits=SMALL):
    return loose_plan(Problem(batch, N), replace(H100, multiprocessors=2), limits, width=256)


def suited():
    return dense(1, N) + 0.5 * torch.eye(N)


def test_a_matrix_that_suits_is_kept_and_its_neighbours_are_redone():
    """One has a strong correlation between two late rows, and one a diagonal entry too large for its last row."""
    mixing, scales = torch.eye(N), torch.ones(N)
    mixing[515, 513], mixing[515, 515], scales[7] = 0.8, 0.5, 3
    data = torch.cat([mixing @ suited() @ mixing.T, suited() * 2.0**-70, suited() * scales[:, None] * scales])
    factor = interpret(small_plan(3), poison_upper(data))
    errors = [residual(data[i], factor[i]) for i in range(3)]
    assert errors[0] < 3e-7 and 2e-3 < errors[1] < 1.5e-2 and errors[2] < 3e-7
    assert not factor.triu(1).any()


def test_the_sample_measures_the_residual():
    """The verdict turns between 0.9 and 1.3 times the true share."""
    data = suited()
    factor = interpret(small_plan(1), data).double()
    share = float((factor @ factor.mT - data).abs().sum(2).max() / data[0, -1].abs().sum())
    for times, kept in ((1.3, True), (0.9, False)):
        assert from_fast_pass(interpret(small_plan(1, replace(SMALL, tolerance=times * share)), data)) == [kept]


@pytest.mark.alone
def test_inputs_that_eight_bits_would_spoil_are_redone():
    """Weak correlations of one sign, which Hopper's short sums lose, and a few rows that nearly repeat each other."""
    n, device = 16384, open_device(0)
    make_room(40 * n * n)
    executor = Executor(device, loose_plan(Problem(1, n), device.card))
    x = torch.randn(1, n, n, device="cuda", generator=torch.Generator("cuda").manual_seed(0))

    def gram(x):
        with gpu_products("tf32"):
            return x @ x.mT / n + 0.01 * torch.eye(n, device="cuda")

    plain = gram(x)
    x[0, -900:-100:40] += 3 * x[0, -950]
    for data in (plain, 0.004 + torch.eye(n, device="cuda")[None], gram(x)):
        factor = executor(data)
        assert judge(data, factor).passed
        assert from_fast_pass(factor) == [True] or data is not plain
