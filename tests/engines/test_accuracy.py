"""Full precision: no bias, singular matrices refused, and how small an entry may be. On the emulator and on the GPU."""

import pytest
import torch

from checks.accuracy import factor_or_nan, gram_matrices, one_by_one
from checks.errors import Exact
from checks.inputs import AuditInputs
from emulator import emulate
from families import built_plan, factor_on_gpu
from fastchol.dispatch import ENGINES
from fastchol.engines.base import Problem
from matrices import H100, dense, first_bad_pivot, rbf
from triton_interpreter import interpret

DATAFLOW, PANELS, BLOCKED = {"family": "dataflow"}, {"family": "panels", "width": 256}, {"family": "blocked"}


def routes(emulated, on_gpu):
    """Each is (engine, n, options)."""
    cases = [pytest.param(False, *case) for case in emulated]
    cases += [pytest.param(True, *case, marks=pytest.mark.gpu) for case in on_gpu]
    return pytest.mark.parametrize(("on_gpu", "engine", "n", "options"), cases)


def factor(data, on_gpu, engine, options):
    batch, n, _ = data.shape
    problem = Problem(batch, n)
    options = options or ENGINES[engine].candidates(problem, H100)[0]
    if on_gpu:
        return factor_on_gpu(built_plan(engine, batch, n, options, precision="full"), data).to(data.device)
    run = emulate if engine == "cuda" else interpret
    return run(ENGINES[engine].plan(problem, H100, options), data.cpu()).to(data.device)


OWN_PANELS = {"family": "panels", "width": 128, "fitted": 0}
LARGE = [("cuda", 1024, DATAFLOW), ("portable", 1024, DATAFLOW), ("cuda", 1024, OWN_PANELS)]
LARGE += [("triton", 1024, BLOCKED), ("triton", 1024, PANELS), ("cute", 1024, PANELS)]


def biases(data, result):
    """For each matrix, the relative change of its diagonal, in 2^-23, that moves the log-determinant as far."""
    weights = data.diagonal(dim1=1, dim2=2) * data.double().inverse().diagonal(dim1=1, dim2=2)
    return Exact(data).pivot_errors(result).sum(1) / weights.sum(1) / 2**-23


@routes(
    [("cuda", 128, {}), ("cuda", 384, DATAFLOW), ("cuda", 384, OWN_PANELS)],
    [("cuda", 128, {}), ("cuda", 256, {}), *LARGE],
)
def test_gram_matrices_have_an_unbiased_log_determinant(on_gpu, engine, n, options):
    data = gram_matrices(16 if on_gpu else 512 // n, n, 32)
    assert abs(biases(data, factor(data, on_gpu, engine, options)).mean()) < 0.2


@routes([("cuda", 384, DATAFLOW)], LARGE)
def test_the_squares_of_the_low_parts_are_no_hidden_jitter(on_gpu, engine, n, options):
    """Left out, they would add 0.37·2^-23 to this diagonal."""
    data = rbf(1, n, "cuda" if torch.cuda.is_available() else "cpu") * 1.3
    jitter = Exact(data).pivot_errors(factor(data, on_gpu, engine, options)).sum() / data[0].double().inverse().trace()
    assert abs(jitter) / 1.3 < 0.2 * 2**-23


SPARSE = {"network": None, "five points": 0, "nine points": 0.3, "finite elements": -0.3}


def sparse(kind, batch, n):
    """A random network, or heat flow in a strip that is held at one end, where a few values repeat throughout."""
    if kind == "network":
        return AuditInputs(batch, n).network()
    first, second = (torch.eye(size, dtype=torch.float64).diff(dim=0) for size in (16, n // 16 + 1))
    across, along = first.T @ first, (second.T @ second)[1:, 1:].contiguous()
    laplacian = torch.kron(along, torch.eye(16)) + 0.7 * torch.kron(torch.eye(n // 16), across)
    return (laplacian + SPARSE[kind] * torch.kron(along, across)).float() * torch.linspace(1, 1.9, batch)[:, None, None]


@routes([("cuda", 256, {}), ("cuda", 384, DATAFLOW)], [("cuda", 256, {}), *LARGE[:3]])
@pytest.mark.parametrize("kind", SPARSE)
def test_the_errors_of_a_sparse_matrix_do_not_add_up(on_gpu, engine, n, options, kind):
    """Unrefined, a stencil's rows would share one error, and a network's one sign: 0.1 to 0.2 in these units."""
    data = sparse(kind, 32 if on_gpu else 8, n)
    assert biases(data, factor(data, on_gpu, engine, options)).abs().mean() < 0.09


@routes([], LARGE)
@pytest.mark.parametrize("kind", SPARSE)
def test_sparse_matrices_are_solved_about_as_well_as_by_torch(on_gpu, engine, n, options, kind):
    data = sparse(kind, 16, n).cuda()
    error = Exact(data).solve_error
    theirs = max(error(route(data)).mean() for route in (factor_or_nan, one_by_one))
    assert error(factor(data, on_gpu, engine, options)).mean() < 4 * theirs


@routes(
    [("cuda", 896, DATAFLOW)],
    [
        *((engine, 4096, DATAFLOW) for engine in ("cuda", "portable")),
        *((engine, 4096, {**OWN_PANELS, "width": 1024}) for engine in ("cuda", "triton", "cute")),
    ],
)
@pytest.mark.parametrize("columns", [16, 64])
def test_faint_updates_are_not_lost(on_gpu, engine, n, options, columns):
    """So many columns take 0.4 ulp off the diagonal. Only the last few sums are added to it one by one."""
    data = (torch.eye(n) + 1.52e-4 / columns**0.5) * 0.99
    exact = torch.linalg.cholesky(data.double()).diagonal()
    assert (factor(data[None], on_gpu, engine, options)[0].diagonal() - exact).abs().max() < 5 * 2**-24


SMALL = [*(("cuda", n, {}) for n in (2, 12, 24, 48)), ("cuda", 64, {"family": "warp"}), ("cuda", 132, DATAFLOW)]


@routes([*SMALL[:5], ("triton", 8, {})], [*SMALL, ("cuda", 640, {}), ("triton", 8, {}), ("triton", 64, BLOCKED)])
def test_exactly_singular_matrices_fail_at_their_first_zero_pivot(on_gpu, engine, n, options):
    """Products of integer factors, whose every step is exact. The first has nines throughout its leading 2×2."""
    generator, batch = torch.Generator().manual_seed(n), 200 if on_gpu and n < 64 else 12
    lower = torch.randint(-9, 10, (batch, n, n), generator=generator).tril(-1).float()
    lower += torch.diag_embed(torch.randint(3, 60, (batch, n), generator=generator))
    places = torch.randint(1, min(n, 16), (batch,), generator=generator)
    lower[0, :2, 0], places[0] = 3, 1
    lower[range(batch), places, places] = 0
    assert first_bad_pivot(factor(lower @ lower.mT, on_gpu, engine, options)) == (places + 1).tolist()


@routes([("cuda", 48, {}), ("cuda", 384, OWN_PANELS)], [("cuda", 48, {}), ("cuda", 640, {}), *LARGE])
def test_the_covariance_of_a_random_walk_has_its_exact_factor(on_gpu, engine, n, options):
    steps = torch.arange(1.0, n + 1)
    result = factor(torch.minimum(steps, steps[:, None])[None], on_gpu, engine, options)
    assert torch.allclose(result[0], torch.ones(n, n).tril(), rtol=0, atol=2e-4 if options is BLOCKED else 0)


@routes([("cuda", 48, {}), ("cuda", 132, DATAFLOW)], [("cuda", 48, {}), ("cuda", 132, {}), *LARGE])
@pytest.mark.parametrize("corner", [1e8, 1e16, 1e22])
def test_the_floor_under_small_entries(on_gpu, engine, n, options, corner):
    """An entry is right to float32's precision, or to 2^-37 of the root of its row's diagonal entry."""
    data = dense(1, n) + torch.eye(n)
    data[0, -1, :-1] = data[0, :-1, -1] = torch.randn(n - 1, generator=torch.Generator().manual_seed(n))
    data[0, -1, -1] = corner
    exact = torch.linalg.cholesky(data.double())[0, -1, :-1]
    error = factor(data, on_gpu, engine, options)[0, -1, :-1] - exact
    assert error.abs().max() < 2e-6 * exact.abs().max() + 2**-37 * corner**0.5
