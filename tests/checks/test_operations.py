"""The accuracy check of the solves passes torch, and catches the faults that it is there for."""

import pytest
import torch

import fastchol
from checks import operations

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
    report = operations.run(SHAPES)
    assert report["passed"] and len(report["operations"]) == 9
    assert all(each["inputs"] > 50 for each in report["operations"].values())


@pytest.mark.parametrize("dims", [(1,), (2,)], ids=["small rows", "small right-hand sides"])
def test_it_catches_the_loss_of(dims, monkeypatch):
    monkeypatch.setattr(fastchol, "cholesky_solve", lambda B, L: torch.cholesky_solve(with_one_scale(B, dims), L))
    report = operations.run(SHAPES)
    assert not report["passed"] and failed(report) == {"cholesky_solve"}


def test_it_catches_one_nan(monkeypatch):
    def inverse(L):
        result = torch.cholesky_inverse(L)
        result[0, 0, 0] = torch.nan
        return result

    monkeypatch.setattr(fastchol, "cholesky_inverse", inverse)
    assert failed(operations.run(SHAPES)) == {"cholesky_inverse"}
