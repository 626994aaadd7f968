"""The solves and inverses against torch: layouts, broadcasting, errors, `out`, and torch's own samples."""

import itertools
import re

import pytest
import torch

import fastchol
from api_functions import system
from api_inputs import assert_near, definite
from emulated_engines import use_emulator
from fastchol.api import temporary_factor

TORCHS = {
    "solve_triangular": torch.linalg.solve_triangular,
    "cholesky_solve": torch.cholesky_solve,
    "cholesky_inverse": torch.cholesky_inverse,
}
LAYOUTS = {
    "rows": torch.Tensor.contiguous,
    "columns": lambda M: M.mT.contiguous().mT,
    "gaps": lambda M: torch.stack([M, M], -1)[..., 0],
}
BOTH = (False, True)


@pytest.fixture(params=["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Torch's route, our kernels on the CPU, or the GPU."""
    if request.param == "emulator":
        use_emulator(monkeypatch)
    return "cuda" if request.param == "cuda" else "cpu"


def with_nan_beyond(matrices, upper, unit=False):
    """NaN wherever a function may not read."""
    read = torch.ones_like(matrices, dtype=torch.bool)
    return matrices.where(read.triu(int(unit)) if upper else read.tril(-int(unit)), torch.nan)


def assert_like_torch(name, *arguments, **options):
    """Torch is given zeros in place of NaN."""
    before = [each.clone() for each in arguments]
    ours = getattr(fastchol, name)(*arguments, **options)
    theirs = TORCHS[name](*(each.nan_to_num() for each in arguments), **options)
    assert_near(ours, theirs)
    strides = zip(ours.shape, ours.stride(), theirs.stride(), strict=True)
    assert not ours.numel() or all(own == other for size, own, other in strides if size > 1)
    torch.testing.assert_close(list(arguments), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("of_A", "of_B"), [*itertools.product(["rows", "columns"], repeat=2), ("gaps", "gaps")])
def test_every_layout_and_option(device, of_A, of_B):
    A, B = system(2, 7, sides=3, device=device)
    for upper in BOTH:
        for left, unit in itertools.product(BOTH, BOTH):
            T, sides = LAYOUTS[of_A](with_nan_beyond(A, upper, unit)), LAYOUTS[of_B](B if left else B.mT)
            assert_like_torch("solve_triangular", T, sides, upper=upper, left=left, unitriangular=unit)
        T = LAYOUTS[of_A](with_nan_beyond(A, upper))
        assert_like_torch("cholesky_solve", LAYOUTS[of_B](B), T, upper=upper)
        assert_like_torch("cholesky_inverse", T, upper=upper)
        expected = torch.linalg.cholesky(torch.linalg.inv(A), upper=upper)
        assert_near(fastchol.cholesky_of_inverse(T, upper=upper), expected)
        gradient, leaves = LAYOUTS[of_B](A.cumsum(-1)), [T.requires_grad_(), A.clone().requires_grad_()]
        factors = fastchol.cholesky(leaves[0], upper=upper), torch.linalg.cholesky(leaves[1], upper=upper)
        assert_near(*torch.autograd.grad(factors, leaves, (gradient, gradient)))
    lower = LAYOUTS[of_A](with_nan_beyond(A, upper=False))
    assert_near(fastchol.spd_solve(lower, LAYOUTS[of_B](B)), torch.linalg.solve(A, B))


@pytest.mark.parametrize(
    ("of_A", "of_B"), [((), (3,)), ((3,), ()), ((2, 1), (1, 3)), ((1, 2), (3, 2)), ((3,), (2, 1)), ((1, 1), ())]
)
def test_batches_broadcast(device, of_A, of_B):
    A, B = definite(*of_A, 7, device=device), system(*of_B, 7, sides=1, device=device)[1]
    for T in (A, A.expand(2, 2 if of_A[-1:] == (2,) else 1, *A.shape)):
        assert_like_torch("solve_triangular", T, B, upper=False)
        assert_like_torch("solve_triangular", T, B.mT, upper=True, left=False)
        assert_like_torch("cholesky_solve", B, T)
    assert_near(fastchol.spd_solve(A, B), torch.cholesky_solve(B, torch.linalg.cholesky(A)))


@pytest.mark.parametrize("name", TORCHS)
def test_the_samples_of_torchs_opinfo(device, name):
    pytest.importorskip("expecttest")
    with torch.backends.__allow_nonbracketed_mutation():  # on exit, undoes the lock that this import puts on settings
        from torch.testing._internal.common_methods_invocations import op_db
    op = next(op for op in op_db if op.name.removeprefix("linalg.") == name)
    torch.manual_seed(0)
    samples = list(op.sample_inputs(device, torch.float32))
    assert len(samples) > 10
    for sample in samples:
        arguments = sample.input, *sample.args
        theirs = op(*(each.double() for each in arguments), **sample.kwargs)
        ours = getattr(fastchol, name)(*arguments, **sample.kwargs)
        assert ours.shape == theirs.shape and (ours - theirs).norm() <= 1e-4 * theirs.norm()


def test_a_singular_or_nan_matrix_spoils_only_its_own_result(device):
    A, B = system(4, 7, sides=3, device=device)
    bad = A.clone()
    bad[1, 4, 2] = torch.nan
    bad[3, 3, 3] = 0 if "fastchol" in fastchol.explain(A, function="cholesky_inverse") else torch.nan
    for function in (
        lambda T: fastchol.solve_triangular(T, B, upper=False),
        lambda T: fastchol.cholesky_solve(B, T),
        fastchol.cholesky_inverse,
    ):
        result = function(bad)
        assert torch.equal(result[::2], function(A)[::2])
        assert result.isfinite().flatten(1).all(1).tolist() == [True, False, True, False]


@pytest.mark.parametrize("name", ["spd_solve", "cholesky_of_inverse"])
def test_an_indefinite_matrix_raises_as_in_cholesky(device, name):
    A, B = system(3, 7, sides=3, device=device)
    A[2, 1, 1] = -1
    with pytest.raises(torch.linalg.LinAlgError, match=r"cholesky: \(Batch element 2\).* minor of order 2 "):
        getattr(fastchol, name)(*((A, B) if name == "spd_solve" else (A,)))


@pytest.mark.parametrize("upper", BOTH)
def test_the_factor_of_a_large_inverse_takes_the_place_of_the_temporary_one(device, upper):
    A = definite(130, device=device)
    expected = torch.linalg.cholesky(torch.linalg.inv(A), upper=upper)
    assert_near(fastchol.cholesky_of_inverse(with_nan_beyond(A, upper), upper=upper), expected)


def test_a_batch_that_goes_in_halves(monkeypatch):
    ran = use_emulator(monkeypatch)
    monkeypatch.setattr(temporary_factor, "_PADDED_SIZES", [7])
    monkeypatch.setattr(temporary_factor, "_SPARE_BYTES", 0)
    A = definite(2, 3, 7)
    assert_near(fastchol.cholesky_of_inverse(A), torch.linalg.cholesky(torch.linalg.inv(A)))
    assert sum("inverse" in name for name in ran) == 2
    for B in (system(7)[1], system(3, 7)[1], system(2, 2, 1, 7)[1]):
        assert_near(fastchol.spd_solve(A, B), torch.cholesky_solve(B, torch.linalg.cholesky(A)))
    A[1, 2, 4, 4] = -1
    with pytest.raises(torch.linalg.LinAlgError, match=r"Batch element 5.* order 5"):
        fastchol.spd_solve(A, B)


def ones(*shape, **options):
    return torch.ones(shape, **options)


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("solve_triangular", (ones(3), ones(3, 1)), {"upper": False}),
        ("solve_triangular", (ones(3, 3), ones(3)), {"upper": False}),
        ("solve_triangular", (ones(3, 2), ones(3, 1)), {"upper": False}),
        ("solve_triangular", (ones(3, 3), ones(2, 1)), {"upper": False}),
        ("solve_triangular", (ones(3, 3), ones(3, 1)), {"upper": False, "left": False}),
        ("solve_triangular", (ones(2, 3, 3), ones(4, 3, 1)), {"upper": False}),
        ("solve_triangular", (ones(3, 3).int(), ones(3, 1).int()), {"upper": False}),
        ("solve_triangular", (ones(3, 3).half(), ones(3, 1)), {"upper": False}),
        ("cholesky_solve", (ones(3), ones(3, 3)), {}),
        ("cholesky_solve", (ones(3, 1), ones(3)), {}),
        ("cholesky_solve", (ones(3, 1), ones(3, 2)), {}),
        ("cholesky_solve", (ones(2, 1), ones(3, 3)), {}),
        ("cholesky_solve", (ones(3, 1).double(), ones(3, 3)), {}),
        ("cholesky_solve", (ones(5, 4, 3, 2), ones(2, 3, 3)), {}),
        ("cholesky_solve", (ones(3, 1, device="meta"), ones(3, 3)), {}),
        ("cholesky_inverse", (ones(3),), {}),
        ("cholesky_inverse", (ones(3, 2),), {}),
        ("cholesky_inverse", (ones(3, 3).int(),), {}),
        ("cholesky_inverse", (0 * ones(2, 3, 3),), {}),
    ],
)
def test_errors_are_torchs(name, arguments, options):
    with pytest.raises(RuntimeError) as theirs:
        TORCHS[name](*arguments, **options)
    with pytest.raises(theirs.type, match=re.escape(str(theirs.value))):
        getattr(fastchol, name)(*arguments, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda A: fastchol.solve_triangular(A, A, upper=1), TypeError, "upper to be a bool"),
        (lambda A: fastchol.cholesky_solve(A.numpy(), A), TypeError, "input to be a tensor"),
        (lambda A: fastchol.cholesky_solve(A, A.to_sparse()), NotImplementedError, "dense"),
        (lambda A: fastchol.cholesky_inverse(A, out=A.int()), RuntimeError, "safely castable"),
        (lambda A: fastchol.cholesky_inverse(A.requires_grad_(), out=A * 1), RuntimeError, "differentiation"),
        (lambda A: fastchol.solve_triangular(A, A, upper=True, out=A.double()), RuntimeError, "dtype"),
        (lambda A: fastchol.spd_solve(A, A[0]), RuntimeError, "B must have at least 2 dimensions"),
        (lambda A: fastchol.spd_solve(A, A.double()), RuntimeError, "same dtype"),
        (lambda A: fastchol.cholesky_of_inverse(A[:2]), RuntimeError, "square"),
        (lambda A: fastchol.explain(A, function="qr"), ValueError, "function to be one of"),
    ],
)
def test_other_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(definite(3))


def test_out_and_keywords_are_torchs(device):
    A, B = system(2, 7, sides=3, device=device)
    for name, options in [
        ("solve_triangular", {"input": A, "B": B.double(), "upper": False}),
        ("cholesky_solve", {"input": B, "input2": A, "upper": True}),
        ("cholesky_inverse", {"input": A}),
    ]:
        theirs, out = TORCHS[name](**options, out=A.new_empty(0)), A.new_empty(0)
        assert getattr(fastchol, name)(**options, out=out) is out and out.stride() == theirs.stride()
        assert_near(out, theirs)
    assert fastchol.cholesky_inverse(A, out=A.double()).dtype == torch.float64
    expected = torch.linalg.solve_triangular(A, B, upper=True)
    assert_near(fastchol.solve_triangular(A, B, upper=True, out=B), expected)


def test_the_other_triangle_reaches_no_derivative():
    A, B = system(7, dtype=torch.float64)
    for function in (lambda T: fastchol.cholesky_solve(B, T), fastchol.cholesky_inverse):
        for jacobian in (torch.func.jacrev, torch.func.jacfwd):
            assert_near(jacobian(function)(with_nan_beyond(A, upper=False)), jacobian(function)(A.tril()))
