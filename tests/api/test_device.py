"""What only a GPU shows of the API: routes, streams, threads, the caller's graphs, waiting and cached memory."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastchol
from api_inputs import assert_near, definite
from fastchol.core import executor_for
from fastchol.leaderboard import custom_kernel
from fastchol.runtime.device import open_device

pytestmark = pytest.mark.gpu
every_route = pytest.mark.parametrize(("n", "precision"), [(32, "full"), (100, "full"), (300, "full"), (3584, "fast")])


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
    monkeypatch.setattr("fastchol.api.cholesky.torch_cholesky_ex", lambda A, upper: calls.append(A) or real(A))
    for dtype, n, owners in [
        (torch.float32, 0, {"fastchol"}),
        (torch.float32, 32, {"fastchol"}),
        (torch.float32, 300, {"fastchol"}),
        (torch.float64, 32, {"fastchol"}),
        (torch.float64, 300, {"fastchol"}),
        (torch.complex64, 32, {"torch"}),
    ]:
        calls.clear()
        A = definite(2, n, device="cuda", dtype=dtype)
        owner = fastchol.explain(A).split(": ")[0]
        fastchol.cholesky(A)
        assert owner in owners and len(calls) == (owner == "torch")
    A = torch.empty(3, 3584, 3584, device="cuda")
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


def test_inside_a_users_op_whose_memory_the_compiler_records():
    @torch.library.custom_op("fastchol_test::factor", mutates_args=())
    def factor(A: torch.Tensor) -> torch.Tensor:
        return fastchol.cholesky_ex(A).L

    factor.register_fake(torch.empty_like)
    compiled = torch.compile(lambda A: factor(A), fullgraph=True, backend="cudagraphs")  # as "reduce-overhead"
    fastchol.release()
    for seed in range(4):
        A = definite(3, 256, device="cuda", seed=seed)
        assert_near(compiled(A), torch.linalg.cholesky(A))


@every_route
@pytest.mark.parametrize("entry", [False, True])
def test_in_a_green_context(n, precision, entry):
    def factor(A):
        return custom_kernel(A) if entry else fastchol.cholesky_ex(A, precision=precision).L

    late, A = definite(3, n, device="cuda"), torch.zeros(3, n, n, device="cuda")
    expected = factor(late)
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    green.set_context()
    try:
        results = []
        for _ in range(4):
            A.zero_()
            torch.cuda._sleep(5_000_000)  # on the primary context's stream the kernels would see zeros
            results.append(factor(A.copy_(late)).clone())
        torch.cuda.synchronize()
    finally:
        green.pop_context()
    del green
    assert all(torch.equal(result, expected) for result in [*results, factor(late)])
    fastchol.release()


@pytest.mark.alone
def test_a_full_stream_holds_up_no_other():
    A = inputs(300)
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    for stream in streams:
        with torch.cuda.stream(stream):
            fastchol.cholesky_ex(A)
    torch.cuda.synchronize()

    def flood():
        with torch.cuda.stream(streams[0]):
            torch.cuda._sleep(2_000_000_000)  # a second
            for _ in range(1500):
                fastchol.cholesky_ex(A)

    with ThreadPoolExecutor(1) as pool, torch.cuda.stream(streams[1]):
        flooding = pool.submit(flood)
        time.sleep(0.3)
        began = time.perf_counter()
        fastchol.cholesky_ex(A)
        assert time.perf_counter() - began < 0.2 and not flooding.done()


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
    A = inputs(3584)
    fastchol.release()
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    for _ in range(4):
        fastchol.cholesky_ex(A, precision="fast")
    queue = open_device(0).queue(0)
    control_at, driver = queue.control(1), open_device(0).driver
    assert torch.cuda.memory_allocated() == before and not driver.cuMemGetAddressRange(control_at)[0]
    fastchol.release()
    assert driver.cuMemGetAddressRange(control_at)[0]  # the driver no longer knows the address
    assert len(queue.graphs) == executor_for.cache_info().currsize == 0
    assert_right(fastchol.cholesky_ex(A, precision="fast"), 3584, 0, "fast")


def test_runs_on_the_tensors_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    A = definite(3, 300, device="cuda:1")
    assert_near(fastchol.cholesky(A), torch.linalg.cholesky(A))
    assert torch.cuda.current_device() == 0
