"""The public functions against torch's meaning, and the faults that users have met in other GPU routines."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastchol
from api_inputs import DEVICES, ROUTES, assert_near, definite
from emulated_engines import use_emulator
from fastchol.api.cholesky import on_engines
from fastchol.dispatch import Problem, choose_plan
from matrices import H100

ROOT = Path(__file__).parents[2]


def opinfo(name):
    pytest.importorskip("expecttest")
    with torch.backends.__allow_nonbracketed_mutation():  # on exit, undoes the lock that this import puts on settings
        from torch.testing._internal.opinfo.definitions.linalg import op_db
    return next(op for op in op_db if op.name == name)


@pytest.mark.parametrize("route", ROUTES)
class TestReportedFaults:
    @pytest.fixture(autouse=True)
    def on_our_kernels(self, route, monkeypatch):
        if route[0] == "cpu":
            use_emulator(monkeypatch)

    def test_nan_on_the_last_diagonal_entry(self, route):
        device, dtype, n, precision = route
        A = definite(3, n, device=device, dtype=dtype)
        expected = torch.linalg.cholesky(A)
        A[1, -1, -1] = torch.nan
        L, info = fastchol.cholesky_ex(A, precision=precision)
        assert info.tolist() == [0, n, 0]
        assert_near(L[::2], expected[::2], precision)

    def test_all_ones(self, route):
        device, dtype, n, precision = route
        assert fastchol.cholesky_ex(torch.ones(n, n, device=device, dtype=dtype), precision=precision).info.item() == 2

    @pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, -1e3])
    def test_a_bad_entry_fails_at_its_row(self, route, value):
        device, dtype, n, precision = route
        places = [(0, 0), (1, 0), (17, 17), (17, 3), (n // 2, n // 2 - 1), (n - 1, 0), (n - 1, n - 2)]
        A = definite(len(places) + 1, n, device=device, dtype=dtype)
        for matrix, (row, column) in enumerate(places):
            A[matrix, row, column] = value
        L, info = fastchol.cholesky_ex(A, precision=precision)
        assert info.tolist() == [row + 1 for row, _ in places] + [0]
        assert L[-1].isfinite().all()
        assert fastchol.cholesky_ex(A[3].mH, upper=True, precision=precision).info.item() == 18

    @pytest.mark.parametrize("upper", [False, True])
    def test_only_the_named_triangle_is_read(self, route, upper):
        device, dtype, n, precision = route
        A = definite(3, n, device=device, dtype=dtype)
        named = torch.ones_like(A, dtype=torch.bool).triu() if upper else torch.ones_like(A, dtype=torch.bool).tril()
        factor = fastchol.cholesky(A.where(named, torch.nan), upper=upper, precision=precision)
        assert_near(factor, torch.linalg.cholesky(A, upper=upper), precision)
        assert not factor[~named].any()

    def test_gradient_of_the_log_determinant_is_the_inverse(self, route):
        device, dtype, n, precision = route
        A = definite(2, n, device=device, dtype=dtype).requires_grad_()
        (2 * fastchol.cholesky(A, precision=precision).diagonal(dim1=1, dim2=2).real.log().sum()).backward()
        assert_near(
            A.grad, torch.linalg.inv(A.detach().to(torch.promote_types(dtype, torch.float64))).to(dtype), precision
        )

    @pytest.mark.parametrize("requires_grad", [False, True])
    def test_empty_shapes(self, route, requires_grad):
        device, dtype, n, precision = route
        for shape in [(0, 0), (0, n, n), (3, 0, 0), (2, 0, n, n)]:
            A = torch.empty(shape, device=device, dtype=dtype, requires_grad=requires_grad)
            L, info = fastchol.cholesky_ex(A, check_errors=True, precision=precision)
            assert (L.shape, L.dtype, L.device) == (A.shape, dtype, A.device)
            assert torch.equal(info, torch.zeros(shape[:-2], dtype=torch.int32, device=device))


@pytest.mark.parametrize("device", DEVICES)
class TestLikeTorch:
    @pytest.fixture(autouse=True)
    def on_our_kernels(self, device, monkeypatch):
        """Otherwise the CPU's cases would compare torch with torch."""
        if device == "cpu":
            use_emulator(monkeypatch)

    @settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @given(
        batch=st.lists(st.integers(1, 3), max_size=3),
        n=st.sampled_from([1, 5, 32, 48]),
        dtype=st.sampled_from([torch.float32, torch.complex64]),
        upper=st.booleans(),
        layout=st.sampled_from(["contiguous", "transposed", "sliced", "offset", "expanded", "conjugated", "negated"]),
    )
    def test_any_batch_and_layout(self, device, batch, n, dtype, upper, layout):
        A = definite(*batch, n, device=device, dtype=dtype)
        A = {
            "contiguous": lambda: A,
            "transposed": lambda: A.mT,
            "sliced": lambda: A.repeat_interleave(2, -1)[..., ::2],
            "offset": lambda: torch.cat([A.new_zeros(1), A.flatten()])[1:].view(A.shape),
            "expanded": lambda: A.expand(2, *A.shape),
            "conjugated": A.conj,
            "negated": lambda: torch.complex(A.real, -A.real).conj().imag,
        }[layout]()
        before = A.clone()
        result = fastchol.cholesky_ex(A, upper=upper)
        expected = torch.linalg.cholesky_ex(before, upper=upper)
        assert type(result) is type(expected)
        assert_near(result.L, expected.L)
        torch.testing.assert_close(result.info, expected.info)
        assert torch.equal(A, before)

    @pytest.mark.parametrize("requires_grad", [False, True])
    @pytest.mark.parametrize("batch", [(), (1,), (2, 3)])
    def test_a_failure_raises_what_torch_raises(self, device, batch, requires_grad):
        A = definite(*batch, 5, device=device)
        A.view(-1, 5, 5)[-1, 2, 2] = -1
        A.requires_grad_(requires_grad)
        for name, options in [("cholesky", {}), ("cholesky_ex", {"check_errors": True})]:
            with pytest.raises(torch.linalg.LinAlgError) as expected:
                getattr(torch.linalg, name)(A, **options)
            with pytest.raises(torch.linalg.LinAlgError, match="minor of order 3") as raised:
                getattr(fastchol, name)(A, **options)
            assert str(raised.value).splitlines()[0] == str(expected.value).splitlines()[0]

    @pytest.mark.parametrize(
        ("shape", "dtype", "message"),
        [
            ((), torch.float32, "at least 2 dimensions"),
            ((3,), torch.float32, "at least 2 dimensions"),
            ((2, 3, 4), torch.float32, "they are 3 by 4 matrices"),
            ((3, 3), torch.int64, "floating point or complex"),
            ((3, 3), torch.float16, "Half|Low precision"),
            ((3, 3), torch.bfloat16, "BFloat16|Low precision"),
        ],
    )
    def test_rejects_what_torch_rejects(self, device, shape, dtype, message):
        for function in (torch.linalg.cholesky, fastchol.cholesky, fastchol.cholesky_ex):
            with pytest.raises(RuntimeError, match=message):
                function(torch.ones(shape, device=device, dtype=dtype))

    def test_out(self, device):
        A = definite(2, 5, device=device)
        expected = fastchol.cholesky(A)
        for out in (A.new_empty(0), torch.empty_like(A), torch.empty_like(A).mT):
            assert fastchol.cholesky(A, out=out) is out
            assert torch.equal(out, expected)
        with pytest.warns(UserWarning, match="An output with one or more elements was resized"):
            assert torch.equal(fastchol.cholesky(A, out=A.new_empty(3)), expected)
        info = A.new_ones(2, dtype=torch.int32)
        result = fastchol.cholesky_ex(A, out=(A, info))
        assert result.L is A and result.info is info
        assert torch.equal(A, expected) and not info.any()

    def test_bad_out(self, device):
        A = definite(5, device=device)
        with pytest.raises(RuntimeError, match=r"dtype torch\.float32, but got torch\.float64"):
            fastchol.cholesky(A, out=A.double())
        with pytest.raises(RuntimeError, match=r"dtype torch\.int32, but got torch\.int64"):
            fastchol.cholesky_ex(A, out=(A.clone(), A.new_empty((), dtype=torch.int64)))
        with pytest.raises(RuntimeError, match="but got meta"):
            fastchol.cholesky(A, out=A.to("meta"))
        with pytest.raises(TypeError, match="pair of tensors"):
            fastchol.cholesky_ex(A, out=A.clone())
        with pytest.raises(RuntimeError, match="don't support automatic differentiation"):
            fastchol.cholesky(A.clone().requires_grad_(), out=A)

    @pytest.mark.parametrize("name", ["cholesky", "cholesky_ex"])
    def test_the_inputs_of_torchs_opinfo(self, device, name):
        op = opinfo(f"linalg.{name}")
        ours = getattr(fastchol, name)
        samples = [sample for dtype in op.supported_dtypes(device) for sample in op.sample_inputs(device, dtype)]
        assert len(samples) >= 64
        for sample in samples:
            torch.testing.assert_close(ours(sample.input, **sample.kwargs), op(sample.input, **sample.kwargs))
        for error in op.error_inputs(device) if op.error_inputs_func else ():
            with pytest.raises(error.error_type, match=error.error_regex):
                ours(error.sample_input.input, **error.sample_input.kwargs)


def test_without_a_gpu_these_tests_still_run_our_kernels(monkeypatch):
    ran = use_emulator(monkeypatch)
    assert fastchol.explain(definite(2, 32)) == "fastchol: registers" and not ran
    assert fastchol.cholesky(definite(2, 32)).is_contiguous() and ran == ["registers"]


def test_the_version_is_known_without_torch():
    script = "import sys, fastchol; print(fastchol.__version__, 'torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script], env={"PYTHONPATH": str(ROOT / "src")}, text=True)
    assert re.fullmatch(r"\d+\.\d+\.\d+ False\n", printed)


def test_bad_arguments():
    for function in (fastchol.cholesky, fastchol.cholesky_ex, fastchol.explain):
        with pytest.raises(ValueError, match="'fast' or 'full', got 'half'"):
            function(torch.eye(2), precision="half")
        with pytest.raises(TypeError, match="got list"):
            function([[1.0]])
        with pytest.raises(NotImplementedError, match="dense"):
            function(torch.eye(2).to_sparse())
    with pytest.raises(TypeError, match="upper"):
        fastchol.cholesky(torch.eye(2), upper="U")


@pytest.mark.parametrize("name", ["cholesky", "cholesky_ex"])
def test_takes_what_torch_takes(name, monkeypatch):
    class Operator:
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return function, args, kwargs

    ours, theirs, A, operator = getattr(fastchol, name), getattr(torch.linalg, name), definite(3), Operator()
    torch.testing.assert_close([ours(input=A), ours(A=A)], [theirs(input=A)] * 2)
    assert ours(input=operator, upper=True, precision="fast") == (theirs, (operator,), {"upper": True})
    with pytest.raises(TypeError, match="input"):
        ours(A, input=A)
    monkeypatch.setattr(torch.linalg, name, ours)
    torch.testing.assert_close(ours(A), theirs(A))


@pytest.mark.parametrize(
    "library", ["numpy", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "jax.numpy"))]
)
def test_other_libraries_arrays_through_dlpack(library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the card
    arrays, A = pytest.importorskip(library), definite(3, 40)
    shared = torch.from_dlpack(arrays.asarray(A.numpy()))
    if library != "numpy" and not shared.is_cuda:
        pytest.skip(f"{library} has no GPU here")
    factors = arrays.from_dlpack(fastchol.cholesky(shared))
    assert_near(torch.tensor(factors.tolist()), torch.linalg.cholesky(A))


def test_a_rule_may_leave_an_operation_to_torch(tmp_path, monkeypatch, request):
    rules = [
        {"n": [3, 3], "engine": "cuda"},
        {"n": [2, 4], "engine": "torch"},
        {"operation": "cholesky_inverse", "engine": "torch"},
    ]
    (tmp_path / "routes.json").write_text(json.dumps({"format_version": 1, "rules": rules}))
    monkeypatch.setenv("FASTCHOL_ROUTES", str(tmp_path / "routes.json"))
    ran, by_rule = use_emulator(monkeypatch), "torch: a route rule names torch"
    fastchol.release()
    request.addfinalizer(fastchol.release)
    assert [fastchol.explain(definite(n)) == by_rule for n in (2, 3, 4, 5)] == [True, False, True, False]
    assert fastchol.explain(definite(5), function="cholesky_inverse") == by_rule
    assert torch.equal(fastchol.cholesky(definite(4)), torch.linalg.cholesky(definite(4))) and not ran
    assert choose_plan(Problem(1, 4), H100).launches  # the leaderboard's entry passes over such a rule
    monkeypatch.setenv("FASTCHOL_ENGINE", "cuda")
    fastchol.release()
    assert fastchol.explain(definite(4)).startswith("fastchol: ")


@pytest.mark.parametrize("device", DEVICES)
def test_float64_runs_on_our_kernels_with_torchs_strides(device, monkeypatch):
    if device == "cpu":
        use_emulator(monkeypatch)
        monkeypatch.setattr("fastchol.api.engines.reason_against", lambda A: None)
    A = definite(2, 5, device=device, dtype=torch.float64)
    ours, theirs = fastchol.cholesky(A), torch.linalg.cholesky(A)
    assert fastchol.explain(A).startswith("fastchol: ") and ours.stride() == theirs.stride()
    assert_near(ours, theirs)


@pytest.mark.parametrize(("device", "n"), [("cpu", 5), pytest.param("cuda", 300, marks=pytest.mark.gpu)])
def test_out_is_written_by_the_factorization_itself_unless_it_overlaps(device, n, monkeypatch):
    if device == "cpu":
        use_emulator(monkeypatch)
    A, copies = definite(4, n, device=device), []
    expected, real = fastchol.cholesky(A), torch.Tensor.copy_
    monkeypatch.setattr("fastchol.api.cholesky.write_out", lambda out, result: copies.append(out) or real(out, result))
    own, turned, shifted = A.clone(), A.clone(), torch.cat([A, A])
    for data, out, upper in [(own, own, False), (turned.mT, turned.mT, True), (A, torch.empty_like(A).mT, False)]:
        version = out._version
        assert fastchol.cholesky(data, upper=upper, out=out) is out and out._version > version and not copies
        assert torch.equal(out.mT if upper else out, expected)
    for data, out in [(shifted[:4], shifted[2:6]), (own.copy_(A), own.mT)]:
        assert torch.equal(fastchol.cholesky(data, out=out), expected) and copies.pop() is out
    with pytest.raises(torch.linalg.LinAlgError, match="order 1"):
        fastchol.cholesky(own.copy_(-A), out=own)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("upper", [False, True])
def test_a_route_that_has_no_info_of_its_own_gives_the_same(device, upper, monkeypatch):
    if device == "cpu":
        use_emulator(monkeypatch)
    A = definite(3, 5, device=device)
    A[1, 2, 2] = -1
    factor, info = on_engines(A, upper, "full", column_major=True)
    monkeypatch.setattr("fastchol.api.engines.reason_unserved", lambda *_: "as on the other engines")
    other, other_info = on_engines(A, upper, "full", column_major=True)
    assert torch.equal(factor[::2], other[::2]) and factor.stride() == other.stride() == A.mT.stride()
    assert info.tolist() == other_info.tolist() == [0, 3, 0]


def test_explain_says_why_torch_is_used():
    assert fastchol.explain(torch.eye(2)) == "torch: the tensor is on cpu"


def test_the_package_imports_its_api_on_first_use():
    script = """
import sys, fastchol
assert "torch" not in sys.modules and "cholesky" in dir(fastchol) and not hasattr(fastchol, "potrf")
import fastchol.core, torch
assert "fastchol.api" not in sys.modules
fastchol.release()
assert fastchol.cholesky(4 * torch.eye(2)).tolist() == [[2, 0], [0, 2]]
assert not {"torch._dynamo", "torch.distributed.tensor", "triton"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env={**os.environ, "PYTHONPATH": str(ROOT / "src")})


@pytest.mark.parametrize("example", ["gaussian_process", "quantizer"])
def test_the_examples_are_as_accurate_as_torch(example, capsys):
    if example == "gaussian_process":
        pytest.importorskip("sklearn")
    runpy.run_path(str(ROOT / "examples" / f"{example}.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()[1:]
    theirs, *ours = (float(line.split("float64 ")[1].split(",")[0]) for line in lines)
    assert max(ours) <= 4 * theirs < 1e-3
