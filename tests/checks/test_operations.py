"""The accuracy checks of the solves and of float64 pass torch, and catch the faults that they are there for."""

from fractions import Fraction

import pytest
import torch

import fastchol
from checks import float64, operations, ratios

SHAPES = [(2, 20)]


def failed(report):
    return {name.split(",")[0] for name, each in report["operations"].items() if each["over_limit"]}


def with_one_scale(matrices, dims):
    """Rounded to 22 bits below the largest entry along those dimensions, as a careless change of format would."""
    unit = 2.0 ** (matrices.abs().amax(dims, keepdim=True).log2().ceil() - 22)
    return (matrices / unit).round() * unit


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_torchs_own_routes_pass():
    report = ratios.run(operations.check_shape, SHAPES)
    assert report["passed"] and len(report["operations"]) == 9
    assert all(each["inputs"] > 50 for each in report["operations"].values())


@pytest.mark.parametrize("dims", [(1,), (2,)], ids=["small rows", "small right-hand sides"])
def test_it_catches_the_loss_of(dims, monkeypatch):
    monkeypatch.setattr(fastchol, "cholesky_solve", lambda B, L: torch.cholesky_solve(with_one_scale(B, dims), L))
    report = ratios.run(operations.check_shape, SHAPES)
    assert not report["passed"] and failed(report) == {"cholesky_solve"}


def test_it_catches_one_nan(monkeypatch):
    def inverse(L):
        result = torch.cholesky_inverse(L)
        result[0, 0, 0] = torch.nan
        return result

    monkeypatch.setattr(fastchol, "cholesky_inverse", inverse)
    assert failed(ratios.run(operations.check_shape, SHAPES)) == {"cholesky_inverse"}


def test_the_float64_residual_is_that_of_exact_arithmetic():
    A = float64.Float64Inputs(1, 12).spectrum(14)
    A = A * float64.unit_scales(A) * float64.unit_scales(A).mT
    L = torch.linalg.cholesky(A)
    rows = [[Fraction(entry) for entry in row] for row in L[0].tolist()]
    products = [[sum(x * y for x, y in zip(row, other, strict=True)) for other in rows] for row in rows]
    exact = [[float(Fraction(A[0, i, j].item()) - products[i][j]) for j in range(12)] for i in range(12)]
    torch.testing.assert_close(float64.residual(A, L)[0], A.new_tensor(exact), rtol=0, atol=1e-22)


def test_torchs_float64_passes_with_the_hardest_inputs_counted():
    kinds = {outcome.kind for outcome in float64.check_shape(2, 20)}
    assert {"spectrum cond 14", "spectrum cond 14 times 1e280", "dense times 1e-280"} <= kinds
    assert ratios.run(float64.check_shape, SHAPES)["passed"]


@pytest.mark.parametrize(
    "fault",
    [lambda L: L * (1 + 2**-47), lambda L: L.where(L.abs() < 1e139, torch.inf), lambda L: L * (L.abs() > 1e-142)],
    ids=["six bits short", "overflow", "underflow"],
)
def test_the_float64_pass_catches(fault, monkeypatch):
    def factor(A):
        L, info = torch.linalg.cholesky_ex(A)
        return fault(L), info

    monkeypatch.setattr(fastchol, "cholesky_ex", factor)
    assert "residual" in failed(ratios.run(float64.check_shape, SHAPES))
