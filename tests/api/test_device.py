"""What only a GPU shows of the API: routes, streams, threads, the caller's graphs, waiting and cached memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastchol
from api_inputs import assert_near, definite
from fastchol.core import executor_for
from fastchol.runtime.device import open_device

pytestmark = pytest.mark.gpu
every_route = pytest.mark.parametrize(("n", "precision"), [(32, "full"), (100, "full"), (300, "full"), (2048, "fast")])


def inputs(n, seed=0):
    """Three matrices, of which the second fails at order `seed + 1`."""
    A = definite(3, n, device="cuda", seed=seed)
    A[1, seed, seed] = -1
    return A


def assert_right(result, n, seed, precision):
    assert result.info.tolist() == [0, seed + 1, 0]
    assert_near(result.L[::2], torch.linalg.cholesky(inputs(n, seed)[::2]), precision)


def test_explain_matches_who_does_the_work(monkeypatch):
    calls, real = [], torch.linalg.cholesky_ex
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda A, **options: calls.append(A) or real(A, **options))
    for dtype, n, owners in [
        (torch.float32, 0, {"fastchol"}),
        (torch.float32, 32, {"fastchol"}),
        (torch.float32, 300, {"fastchol"}),
        (torch.float64, 32, {"fastchol", "torch"}),
        (torch.float64, 2049, {"torch"}),
        (torch.complex64, 32, {"torch"}),
    ]:
        calls.clear()
        A = definite(2, n, device="cuda", dtype=dtype)
        owner = fastchol.explain(A).split(": ")[0]
        fastchol.cholesky(A)
        assert owner in owners and len(calls) == (owner == "torch")
    A = torch.empty(3, 2048, 2048, device="cuda")
    assert fastchol.explain(A).endswith("/full") and fastchol.explain(A, precision="fast").endswith("/fast")


@every_route
def test_runs_on_the_current_stream(n, precision):
    late, A = inputs(n), torch.zeros(3, n, n, device="cuda")
    fastchol.cholesky_ex(A, precision=precision)  # compiled before the race
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # on any other stream the kernels would see zeros
        result = fastchol.cholesky_ex(A.copy_(late), precision=precision)
    torch.cuda.synchronize()
    assert_right(result, n, 0, precision)


@every_route
def test_threads_on_shared_and_separate_streams(n, precision):
    batches = [inputs(n, seed) for seed in range(6)]
    torch.cuda.synchronize()

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream() if seed % 2 else None):
            return [fastchol.cholesky_ex(batches[seed], precision=precision) for _ in range(8)]

    fastchol.release()
    with ThreadPoolExecutor(len(batches)) as pool:
        outcomes = list(pool.map(work, range(len(batches))))
    torch.cuda.synchronize()
    for seed, (first, *others) in enumerate(outcomes):
        assert_right(first, n, seed, precision)
        assert all(torch.equal(L[::2], first.L[::2]) and torch.equal(info, first.info) for L, info in others)


@every_route
def test_the_first_call_may_be_inside_the_callers_capture(n, precision, monkeypatch):
    fastchol.release()
    monkeypatch.setattr("fastchol.runtime.device._DEVICES", {})  # the device is opened and its kernels are loaded anew
    A, graph = inputs(n), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fastchol.cholesky_ex(A, precision=precision)
    for seed in (1, 2, 3):
        A.copy_(inputs(n, seed))
        graph.replay()
        fastchol.release()
        assert_right(result, n, seed, precision)


def test_under_the_compilers_cuda_graphs():
    compiled = torch.compile(lambda A: fastchol.cholesky_ex(A), fullgraph=True, backend="cudagraphs")
    fastchol.release()
    for seed in range(4):
        assert_right(compiled(inputs(300, seed)), 300, seed, "full")


@every_route
@pytest.mark.parametrize("requires_grad", [False, True])
def test_cholesky_ex_does_not_wait(n, precision, requires_grad):
    A = inputs(n).requires_grad_(requires_grad)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for cycles in (0, 0, 100_000_000):  # loading a kernel may wait, and so may torch's allocator
            torch.cuda._sleep(cycles)
            (asleep := torch.cuda.Event()).record()
            for upper in (False, True):
                fastchol.cholesky_ex(A, upper=upper, precision=precision)
        assert not asleep.query()  # torch's debug mode cannot see a wait in the driver
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_tf32_reaches_no_gradient_and_stays_set(monkeypatch):
    A, weights = definite(300, device="cuda").requires_grad_(), definite(300, device="cuda", seed=1)
    (expected,) = torch.autograd.grad(fastchol.cholesky(A), A, weights)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert_near(*torch.autograd.grad(fastchol.cholesky(A), A, weights), expected)
    assert torch.backends.cuda.matmul.allow_tf32


def test_release_gives_back_all_memory():
    A = inputs(2048)
    fastchol.release()
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    for _ in range(4):
        fastchol.cholesky_ex(A, precision="fast")
    assert torch.cuda.memory_allocated() > before
    fastchol.release()
    assert torch.cuda.memory_allocated() == before
    assert len(open_device(0).graphs) == executor_for.cache_info().currsize == 0
    assert_right(fastchol.cholesky_ex(A, precision="fast"), 2048, 0, "fast")


def test_runs_on_the_tensors_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    A = definite(3, 300, device="cuda:1")
    assert_near(fastchol.cholesky(A), torch.linalg.cholesky(A))
    assert torch.cuda.current_device() == 0
