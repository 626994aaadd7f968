"""The short way to a launch takes what is dense, gives the general path's bits and strides, and leaves it the rest."""

import itertools
import json

import pytest
import torch

import fastchol
from api_inputs import DEVICES, definite
from emulated_engines import use_emulator
from fastchol.api import cholesky, cholesky_backward, cholesky_inverse
from fastchol.api.shortcut import factored_directly, inverted_directly, solved_directly
from fastchol.api.substitution import substitute

pytestmark = pytest.mark.parametrize("device", DEVICES)
DENSE = (torch.clone, lambda M: M.mT.contiguous().mT)


@pytest.fixture(autouse=True)
def engines(device, monkeypatch):
    if device == "cpu":
        use_emulator(monkeypatch)


def assert_identical(direct, general):
    assert torch.equal(direct, general) and direct.stride() == general.stride()


@pytest.mark.parametrize("upper", [False, True])
def test_dense_operands_get_the_general_paths_results(device, upper):
    A, sides = definite(2, 7, device=device), definite(2, 7, device=device, seed=1)
    A += A.tril(-1) / 64  # the two triangles differ
    for T, B in itertools.product(*([layout(M) for layout in DENSE] for M in (A, sides))):
        for operation in ("solve_triangular", "cholesky_solve"):
            assert_identical(solved_directly(operation, T, B, upper), substitute(operation, T, B, upper))
        assert_identical(solved_directly("cholesky_backward", T, B), cholesky_backward.on_engines(T, B))
        assert_identical(inverted_directly(T, upper), cholesky_inverse.on_engines(T, upper))
        arguments = (T, upper, "full", B.is_contiguous())
        for pair in zip(factored_directly(*arguments), cholesky.on_engines(*arguments), strict=True):
            assert_identical(*pair)


def test_whatever_needs_a_copy_a_broadcast_or_an_error_is_left(device):
    A = definite(2, 6, device=device)
    B = A[..., :3].contiguous()
    for T in (A[0, 0], A[:0], A[:, ::2, ::2], A[:1].expand_as(A), B, A.half(), A.int(), A.new_ones(())):
        assert factored_directly(T, False, "full", False) is None and inverted_directly(T, False) is None
        assert solved_directly("cholesky_solve", T, T) is None
    for T, sides in [
        (A[0], B),
        (A, B[0]),
        (A, B.mT),
        (A[0], B[0, :, 0]),
        (A, B.double()),
        (A, B[..., :0]),
        (A, A[..., ::2]),
    ]:
        assert solved_directly("cholesky_solve", T, sides) is None
    assert solved_directly("cholesky_backward", A, B) is None


def test_a_rule_for_torch_counts_after_a_release(device, monkeypatch, tmp_path):
    A = definite(5, device=device)
    assert factored_directly(A, False, "full", False)
    (tmp_path / "routes.json").write_text(json.dumps({"format_version": 1, "rules": [{"engine": "torch"}]}))
    monkeypatch.setenv("FASTCHOL_ROUTES", str(tmp_path / "routes.json"))
    fastchol.release()
    try:
        assert factored_directly(A, False, "full", False) is None
    finally:
        fastchol.release()


def test_the_backward_pass_makes_no_zeros_for_info(device):
    A = definite(2, 5, device=device).requires_grad_()
    factor, gradient = fastchol.cholesky_ex(A).L, torch.ones_like(A)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        factor.backward(gradient)
    assert A.grad.isfinite().all() and "aten::zeros" not in {event.name for event in profile.events()}
