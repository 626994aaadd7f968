"""The estimate that makes fast precision safe in the API, on the emulator and on a GPU."""

import ctypes
import re
from dataclasses import replace

import pytest
import torch

import fastchol
from emulator import HostCall, emulate
from fastchol.api.compositions import ESTIMATED, JITTERED
from fastchol.dispatch import choose_plan
from fastchol.engines.base import Problem
from fastchol.engines.cuda.estimate.engine import with_estimate
from matrices import B200, H100
from reference import generate_input


def chain(n, least, device="cpu"):
    """Poisson's matrix with this least eigenvalue. Every pivot is over half its diagonal entry."""
    below = torch.ones(n - 1, dtype=torch.float64, device=device).diag(-1)
    diagonal = 2 * torch.cos(torch.tensor(torch.pi / (n + 1), dtype=torch.float64)).item() + 2 * least
    return (0.55 * (diagonal * torch.eye(n, dtype=torch.float64, device=device) - below - below.T)).float()


def spread(n, least, device="cpu"):
    """The identity, but for one eigenvalue, whose eigenvector is the same in every row."""
    return torch.eye(n, device=device) - (1 - least) / n


def hiding(bad, n, at):
    """One of the leaderboard's matrices, except for a bad block from that row on."""
    A, rows = generate_input(1, n, 2, n, "dense")[0].to(bad.device), slice(at, at + len(bad))
    A[rows], A[:, rows] = 0, 0
    A[rows, rows] = bad
    return A


def magnification(A):
    """What the estimate measures, without its chance: the largest root mean square of 16 rows' norms in the inverse."""
    scales = A.diagonal().double().rsqrt()
    squares = torch.linalg.inv(A * scales * scales[:, None]).square().sum(1)
    return max(each.sum() / 16 for each in squares.split(16)).sqrt().item()


def flagged(A, *limits, **options):
    """Which matrices the estimate lists, given torch's factors."""
    factors, listed = torch.linalg.cholesky_ex(A).L.contiguous(), []
    problem = Problem(len(A), A.shape[-1], precision="fast")
    whole = choose_plan(problem, H100)
    redo = whole.launches[-1]

    def read_and_clear(control, redo_list):
        listed.extend((ctypes.c_uint32 * ctypes.c_uint32.from_address(control + 32).value).from_address(redo_list))
        ctypes.memset(control, 0, 4 * whole.control_words)

    plan = with_estimate(whole, problem, *limits)
    last = HostCall(read_and_clear, {name: redo.arguments[name] for name in ("control", "redo_list")})
    emulate(replace(plan, launches=(*plan.launches[-5:-1], last)), A, initial=[factors], **options)
    return sorted(listed)


@pytest.mark.parametrize("n", [260, 257])
def test_it_measures_the_magnification_at_any_scale(n):
    grading = torch.logspace(7, -7, n)
    dense = generate_input(1, n, 2, n, "dense")[0].cpu()
    A = torch.stack([dense, dense * grading * grading[:, None], 1e-30 * dense, 1e30 * dense])
    expected = magnification(dense)
    assert flagged(A, 0.8 * expected, 1e6, resident=1) == [0, 1, 2, 3]
    assert flagged(A, 1.3 * expected, 1e6, seed=1) == []


def test_it_measures_an_eigenvalue_that_no_row_shows():
    A = torch.stack([spread(300, least) for least in (1e-2, 2e-3)])
    assert flagged(A, 1e6, 1 / (4.5e-3 * 300**0.25)) == [1]


def test_it_lists_only_the_ill_conditioned():
    n, nan = 300, torch.eye(300)
    nan[200, 3] = torch.nan
    bad = [chain(n, 1e-4), *(hiding(chain(64, 5e-4), n, at) for at in (0, 100, n - 64)), nan]
    A = torch.stack([torch.eye(n), chain(n, 2e-2), *bad])
    assert flagged(A) == [2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("batch", "n", "name"),
    [(1, 1024, "full"), (640, 512, "full"), (1, 4096, "full"), (1, 8192, "fast"), (32, 2048, "fast")],
)
def test_full_precision_serves_where_it_is_no_slower(batch, n, name):
    plan = choose_plan(Problem(batch, n, precision="fast", operation=ESTIMATED), H100)
    assert plan.name.endswith(name)
    assert sum("estimate/" in launch.kernel.file for launch in plan.launches) == (4 if name == "fast" else 0)
    assert plan.workspace_bytes <= 4 * batch * n * n + (64 << 20)


@pytest.mark.parametrize("card", [H100, B200], ids=lambda card: card.architecture)
def test_the_estimate_and_the_retries_compile_without_spills(card):
    problems = [Problem(1, n, precision="fast", operation=ESTIMATED) for n in (8192, 8191)]
    problems += [Problem(1, n, operation=JITTERED) for n in (128, 129)]
    launches = [launch for problem in problems for launch in choose_plan(problem, card).launches]
    for kernel in {launch.kernel for launch in launches if not launch.kernel.file.startswith("cholesky/")}:
        log = kernel.compile_with_log(card.architecture, "--ptxas-options=-v")[1]
        assert set(re.findall(r"(\d+) bytes (?:spill|stack)", log)) == {"0"}, (kernel, log)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "n"), [(5, 4096), (5, 3001)])
def test_fast_precision_redoes_what_pivots_do_not_show(batch, n):
    A = generate_input(batch, n, 2, n, "dense")
    A[1], A[2] = chain(n, 1e-5, "cuda"), hiding(chain(200, 2e-4, "cuda"), n, 1000)
    A[3], A[4] = spread(n, 7e-4, "cuda"), hiding(chain(200, -1e-5, "cuda"), n, 1000)
    assert fastchol.explain(A, precision="fast").endswith("/fast")
    fast, full = (fastchol.cholesky_ex(A, precision=precision) for precision in ("fast", "full"))
    assert fast.info.tolist() == full.info.tolist() and fast.info.nonzero().tolist() == [[4]]
    residuals = [(L.double() @ L.double().mT - A).norm(dim=(1, 2)) / A.norm(dim=(1, 2)) for L in (fast.L, full.L)]
    assert (residuals[0][:4] > 10 * residuals[1][:4]).tolist() == [True, False, False, False]
    B = torch.randn(n, 4, dtype=torch.float64, device="cuda")
    solution, exact = (torch.cholesky_solve(B, L[0].double()) for L in (fast.L, full.L))
    assert (solution - exact).norm() < 1e-2 * exact.norm()
