"""What only a GPU shows of the solves, the inverses and the jitter: routes, streams, threads, graphs and memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastchol
from api_functions import CASES, FUNCTIONS, system
from api_inputs import assert_near

pytestmark = pytest.mark.gpu
NAMES = [*FUNCTIONS, "backward"]
every_family = pytest.mark.parametrize(("n", "sides"), [(12, 2), (100, 100), (300, 2), (300, 300)])


def all_results(A, B, names=NAMES):
    return [CASES[name].ours(A, B) for name in names]


def assert_right(results, A, B):
    for name, result in zip(NAMES, results, strict=True):
        assert_near(result, CASES[name].torchs(A.cpu().double(), B.cpu().double()).to(result))


def test_float32_takes_our_kernels_and_complex_torchs():
    A, B = system(2, 300, device="cuda")
    for function in (*FUNCTIONS, "cholesky_backward"):
        assert "torch" not in fastchol.explain(A, B, function=function)
        assert "fastchol" not in fastchol.explain(A.cfloat(), B.cfloat(), function=function)
    assert "then" not in fastchol.explain(A[:, :128, :128], function="spd_solve")


@every_family
def test_they_run_on_the_current_stream(n, sides):
    late, B = system(3, n, sides=sides, device="cuda")
    all_results(late, B)  # compiled before the race
    results, A = [], torch.empty_like(late)
    for name in NAMES:
        A.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(5_000_000)  # on any other stream the kernels would see zeros
            results.append(CASES[name].ours(A.copy_(late), B))
        torch.cuda.synchronize()
    assert_right(results, late, B)


@every_family
def test_threads_on_shared_and_separate_streams(n, sides):
    systems = [system(3, n, sides=sides, device="cuda", seed=seed) for seed in range(4)]
    expected = [all_results(*each, FUNCTIONS) for each in systems]
    torch.cuda.synchronize()

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream() if seed % 2 else None):
            return [all_results(*systems[seed], FUNCTIONS) for _ in range(4)]

    with ThreadPoolExecutor(len(systems)) as pool:
        outcomes = list(pool.map(work, range(len(systems))))
    torch.cuda.synchronize()
    for alone, rounds in zip(expected, outcomes, strict=True):
        assert all(all(map(torch.equal, alone, results)) for results in rounds)


@every_family
def test_they_can_be_captured_and_a_failure_is_then_nan(n, sides):
    (A, B), graph = system(3, n, sides=sides, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        all_results(A, B)  # torch's products and autograd must be warm
    with torch.cuda.graph(graph, stream=stream):
        results = all_results(A, B)
    for seed in (1, 2):
        A.copy_(system(3, n, device="cuda", seed=seed)[0])
        graph.replay()
        assert_right(results, A, B)
    A[1, 5, 5] = -1
    graph.replay()
    for name in ("spd_solve", "cholesky_of_inverse"):
        result = results[NAMES.index(name)]
        assert result[1].isnan().all() and result[::2].isfinite().all()


@every_family
def test_only_the_functions_that_raise_wait(n, sides):
    A, B = system(3, n, sides=sides, device="cuda")
    names = [name for name in NAMES if name not in ("spd_solve", "cholesky_of_inverse")]
    for cycles in (0, 0, 400_000_000):  # loading a kernel may wait, and so may torch's allocator
        torch.cuda._sleep(cycles)
        (asleep := torch.cuda.Event()).record()
        all_results(A, B, names)
    assert not asleep.query()


def test_tf32_reaches_no_derivative(monkeypatch):
    inputs = [each.requires_grad_() for each in system(300, sides=64, device="cuda")]

    def gradients():
        return [torch.autograd.grad(result.sin().sum(), inputs[0])[0] for result in all_results(*inputs, FUNCTIONS)]

    expected = gradients()
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    for ours, exact in zip(gradients(), expected, strict=True):
        assert_near(ours, exact)


@pytest.mark.parametrize(("batch", "n"), [(4000, 129), (1, 8000)])
def test_workspace_is_at_most_twice_the_inputs(batch, n, monkeypatch):
    """The allocator counts this process alone, so other work on the card does not matter."""
    A, B = system(batch, n, sides=n, device="cuda")
    few = B[..., :20].contiguous()
    leaf = A.detach().requires_grad_()
    L = fastchol.cholesky(leaf)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    calls = {
        "solve_triangular": (2, lambda: fastchol.solve_triangular(A.mT, B, upper=True)),
        "cholesky_solve": (2, lambda: fastchol.cholesky_solve(B, A)),
        "a shared factor": (1 + 1 / batch, lambda: fastchol.cholesky_solve(B.mT, A[0])),
        "cholesky_inverse": (1, lambda: fastchol.cholesky_inverse(A)),
        "spd_solve": (2, lambda: fastchol.spd_solve(A, B)),
        "spd_solve, few sides": (1, lambda: fastchol.spd_solve(A, few)),
        "cholesky_of_inverse": (1, lambda: fastchol.cholesky_of_inverse(A)),
        "cholesky_jittered": (1, lambda: fastchol.cholesky_jittered(A)),
        "backward": (2, lambda: torch.autograd.grad(L, leaf, B)),
    }
    used = {}
    for name, (inputs, call) in calls.items():
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        used[name] = (torch.cuda.max_memory_allocated() - before - A.nbytes - (64 << 20)) / (inputs * A.nbytes)
    assert max(used.values()) <= 2, used
