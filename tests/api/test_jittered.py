"""`cholesky_jittered`: each matrix gets the least jitter that it needs, on every route."""

import pytest
import torch

import fastchol
from api_inputs import assert_near, definite
from emulated_engines import use_emulator

ROUTES = [
    ("cpu", torch.float32, 5),
    ("cpu", torch.complex128, 5),
    *(("emulator", torch.float32, n) for n in (7, 130)),
    *(pytest.param(("cuda", torch.float32, n), marks=pytest.mark.gpu) for n in (1, 7, 32, 100, 128, 130, 700)),
    *(pytest.param(("cuda", torch.float64, n), marks=pytest.mark.gpu) for n in (7, 128, 300)),
    pytest.param(("cuda", torch.complex64, 7), marks=pytest.mark.gpu),
]


@pytest.fixture(params=ROUTES, ids=str)
def matrices(request, monkeypatch):
    """Six, whose least eigenvalues need jitters of 0, 0.01, 0, 1, too much, and 0.1."""
    device, dtype, n = request.param
    if device == "emulator":
        use_emulator(monkeypatch)
    A = definite(6, n, dtype=dtype)
    least = torch.tensor([0.5, -0.002, 0.1, -0.3, -3, -0.03])
    A.diagonal(0, 1, 2).add_((least - torch.linalg.eigvalsh(A)[:, 0])[:, None])
    return A.to("cuda" if device == "cuda" else "cpu")


def assert_factors(result, A, upper=False):
    """Of A plus the jitter that the result states, wherever torch finds that definite."""
    shifted = A + result.jitter[..., None, None] * torch.eye(A.shape[-1], device=A.device)
    expected = torch.linalg.cholesky_ex(shifted.cpu()).info.to(A.device)
    assert result.info.dtype == torch.int32 and torch.equal(result.info, expected)
    L = (result.L.mH if upper else result.L)[expected == 0]
    assert torch.equal(L, L.tril())
    assert_near(L @ L.mH, shifted[expected == 0])


def test_each_matrix_gets_the_least_jitter_that_succeeds(matrices):
    A = matrices.view(2, 3, *matrices.shape[1:])
    for upper in (False, True):
        read = torch.ones_like(A, dtype=torch.bool)
        given = A.where(read.triu() if upper else read.tril(), torch.nan)
        before = given.clone()
        result = fastchol.cholesky_jittered(given, jitter=0.01, upper=upper)
        assert result.jitter.dtype == A.real.dtype
        assert result.jitter.flatten().tolist() == pytest.approx([0, 0.01, 0, 1, 1, 0.1])
        assert (result.info != 0).tolist() == [[False] * 3, [False, True, False]]
        assert_factors(result, A, upper)
        assert torch.equal(result.L[0, ::2], fastchol.cholesky_ex(given, upper=upper).L[0, ::2])
        torch.testing.assert_close(given, before, rtol=0, atol=0, equal_nan=True)


def test_a_relative_jitter_follows_each_matrix(matrices):
    A = matrices[:3] * torch.tensor([1, 1e-12, 1e12], device=matrices.device)[:, None, None]
    A[2] = 1e24 * A[1]
    result = fastchol.cholesky_jittered(A, jitter=0.05, relative=True, tries=1)
    means = A.diagonal(0, 1, 2).real.mean(1)
    assert (result.jitter / means).tolist() == pytest.approx([0, 0.05, 0.05], rel=1e-5)
    assert_factors(result, A)


def test_no_tries_is_cholesky_ex_and_nan_fails_every_try(matrices):
    result = fastchol.cholesky_jittered(matrices, tries=0)
    assert not result.jitter.any() and torch.equal(result.info, fastchol.cholesky_ex(matrices).info)
    A = matrices[:2].clone()
    A[0, -1, 0] = torch.nan
    result = fastchol.cholesky_jittered(A, jitter=0.01, tries=2)
    assert result.info.tolist() == [A.shape[-1], 0] and result.jitter.tolist() == pytest.approx([0.1, 0.01])


def test_a_lone_matrix_and_the_defaults():
    L, info, jitter = fastchol.cholesky_jittered(torch.tensor([[1, 0], [0, -5e-6]], requires_grad=True))
    assert (L.shape, info.shape, info.item(), jitter.item()) == ((2, 2), (), 0, pytest.approx(1e-5))
    assert L.requires_grad and not jitter.requires_grad


@pytest.mark.parametrize(
    ("options", "error"),
    [
        *(({"jitter": value}, ValueError) for value in (0, -1.0, torch.inf, torch.nan)),
        *(({"tries": value}, ValueError) for value in (-1, 101)),
        ({"jitter": "1e-6"}, TypeError),
        ({"tries": 2.0}, TypeError),
        ({"relative": 1}, TypeError),
    ],
)
def test_bad_options_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        fastchol.cholesky_jittered(definite(3), **options)
