"""What every route of `custom_kernel` owes its caller, on a GPU."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastchol
import reference
from fastchol.core import executor_for
from fastchol.leaderboard import custom_kernel
from fastchol.runtime.device import open_device
from fastchol.runtime.launch import driver_result
from matrices import dense, first_bad_pivot, good, make_room, poison_upper, probed_residual, rbf, residual

pytestmark = pytest.mark.gpu

# Registers, one block, and dataflow with and without express in both precisions; aligned and not.
ROUTES = [(5, 7), (9, 32), (3, 64), (3, 127), (3, 300), (40, 257), (3, 640), (3, 1001), (40, 512)]
ROUTES += [(40, 1100)]  # tall tasks
LARGE_ROUTE = pytest.param(2, 23300, marks=pytest.mark.alone)
every_route = pytest.mark.parametrize(("batch", "n"), [*ROUTES, LARGE_ROUTE])


def assert_right(data, factor):
    assert probed_residual(data, factor) < (5e-4 if data.shape[1] >= 512 else 5e-6)
    assert not factor.triu(1).any() and (factor.diagonal(dim1=1, dim2=2) > 0).all()


@every_route
def test_only_the_lower_triangle_is_read_and_the_input_is_left_alone(batch, n):
    data = good(batch, n)
    poisoned = poison_upper(data)
    factor = custom_kernel(poisoned)
    assert_right(data, factor)
    assert torch.equal(factor, custom_kernel(data))
    assert torch.equal(poisoned.tril(), data.tril())


@every_route
@pytest.mark.parametrize("fault", ["nan", "inf", "inf below", "negative", "indefinite"])
def test_a_bad_matrix_fails_at_its_pivot_and_spares_its_neighbours(batch, n, fault):
    data, row = good(batch, n), n * 2 // 3
    column = row if fault in ("inf", "negative") else row // 2
    data[1, row, column] = {"nan": torch.nan, "negative": -1e-3, "indefinite": 10.0}.get(fault, torch.inf)
    factor = custom_kernel(data)
    assert first_bad_pivot(factor) == [row + 1 if i == 1 else 0 for i in range(batch)]
    others = [i for i in range(batch) if i != 1]
    assert_right(data[others], factor[others])


@every_route
def test_any_strides_and_offset(batch, n):
    data = good(batch, n)
    shifted = torch.empty(data.numel() + 1, device="cuda")[1:].view_as(data).copy_(data)
    sliced = torch.zeros(batch, n, n + 3, device="cuda")[:, :, 2:-1].copy_(data)
    for view in (shifted, sliced, data.mT, data[:1].expand(batch, n, n)):
        factor = custom_kernel(view)
        assert factor.is_contiguous()
        assert_right(view, factor)


@every_route
def test_results_survive_later_calls_and_follow_new_contents(batch, n):
    first, second = good(batch, n), good(batch, n, seed=1)
    place = first.clone()
    kept = custom_kernel(place)
    for data in (first, first, second, second, first, second):  # the addresses recur, so graphs replay
        assert_right(data, custom_kernel(place.copy_(data)))
    assert_right(first, kept)
    watched = weakref.ref(place)
    del place
    assert watched() is None


@pytest.mark.parametrize(("batch", "n"), [shape for shape in ROUTES if shape[1] >= 512] + [LARGE_ROUTE])
def test_one_hard_matrix_among_good_ones(batch, n):
    data = good(batch, n)
    data[1] = rbf(1, n, "cuda")[0]
    data[1].diagonal().add_(1e-7 * n)  # keeps the largest clear of fp32's own limit
    factor = custom_kernel(data)
    assert_right(data, factor)
    assert residual(data[1], factor[1]) < 2e-6


@pytest.mark.parametrize("n", [32, 64, 640])
@pytest.mark.parametrize("foreign", [False, True])
def test_a_thread_with_no_context_or_another_one(n, foreign):
    driver, late = open_device(0).driver, good(3, n)
    data = torch.zeros_like(late)

    def call():
        context = foreign and driver_result(driver.cuCtxCreate(None, 0, driver_result(driver.cuDeviceGet(0))))
        try:
            with open_device(0).current():
                custom_kernel(data)  # leaves torch's allocator the memory for the next call
                torch.cuda._sleep(20_000_000)  # in any other context the kernel would see zeros
                data.copy_(late)
            if not foreign:
                driver_result(driver.cuCtxSetCurrent(driver.CUcontext(0)))
            return custom_kernel(data)
        finally:
            if foreign:
                driver_result(driver.cuCtxDestroy(context))

    with ThreadPoolExecutor(1) as pool:
        assert_right(late, pool.submit(call).result())


@pytest.mark.parametrize("shape", [(0, 32, 32), (0, 1024, 1024), (3, 0, 0), (0, 0, 0)])
def test_empty_input(shape):
    assert custom_kernel(torch.empty(shape, device="cuda")).shape == shape


@pytest.mark.alone
@pytest.mark.parametrize(
    ("batch", "n"),
    [
        (65_536, 33),
        (65_536, 132),
        (524_289, 8),
        (524_289, 40),
        (2_097_153, 32),
        (131_073, 128),
        (8_193, 512),
        (1, 46_341),
    ],
)
def test_huge_batches_and_more_than_2_to_the_31_entries(batch, n):
    make_room(60 << 30)
    data = good(batch, n)
    assert_right(data, custom_kernel(data))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    batch=st.integers(1, 6),
    n=st.integers(1, 48) | st.integers(113, 700),
    cond=st.integers(0, 4),
    exponent=st.integers(-40, 40),
    transposed=st.booleans(),
    precision=st.sampled_from(["fast", "full"]),
)
def test_against_float64(batch, n, cond, exponent, transposed, precision):
    data = reference.generate_input(batch, n, cond, seed=n, case="spectrum") * 4.0**exponent
    factor = fastchol.cholesky(data.mT if transposed else data, precision=precision)
    limit = 1e-3 if precision == "fast" and n >= 512 else 6e-7
    exact = torch.linalg.cholesky(data.double())
    assert residual(data, factor) < limit
    assert (factor - exact).norm() < limit * 10 ** max(cond, 1) * exact.norm()


def test_out_of_memory_is_torchs_error_and_the_next_call_works():
    data = dense(4, 2048, device="cuda")
    custom_kernel(data)
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (8 << 20)) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            held = []
            while True:
                held.append(custom_kernel(data))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_right(data, custom_kernel(data))


@pytest.mark.alone
def test_memory_stays_level_over_changing_shapes_and_addresses():
    pool = torch.zeros(1 << 22, device="cuda")

    def thousand_calls(start):
        for i in range(start, start + 1000):
            n = 512 + 4 * (i // 4 % 100)
            data = pool[4 * (i // 4) :][: 2 * n * n].view(2, n, n).copy_(torch.eye(n, device="cuda"))
            custom_kernel(data)
        torch.cuda.synchronize()
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[0]

    thousand_calls(0)
    (allocated, free), (allocated_later, free_later) = thousand_calls(1000), thousand_calls(2000)
    assert allocated_later == allocated and free - free_later <= 4 << 20
    open_device(0).release()
    executor_for.cache_clear()
    assert not any(len(queue.graphs) or queue.control_words for queue in open_device(0).queues.values())
