"""`patch`: who is reached, what stays torch's, and how it is undone. Without a GPU it patches the CPU's kernels."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.linalg import cholesky as imported_earlier

import fastchol
from api_inputs import DEVICES, assert_near, definite
from emulated_engines import forget_decisions, use_emulator
from fastchol.api import engines

pytestmark = pytest.mark.parametrize("device", DEVICES)
OPINFOS = ("linalg.cholesky", "linalg.cholesky_ex", "linalg.solve_triangular", "cholesky_solve", "cholesky_inverse")


@pytest.fixture(autouse=True)
def ran(device, monkeypatch):
    """The operations that have run on our engines."""
    if device == "cpu":
        use_emulator(monkeypatch)
        monkeypatch.setattr("fastchol.api.patch.BACKEND", "CPU")
    operations, executor_for = [], engines.executor_for

    def watched(*facts):
        executor = executor_for(*facts)

        def noted(method):
            return lambda *arguments, **options: operations.append(facts[6]) or method(*arguments, **options)

        return SimpleNamespace(plan=executor.plan, produce=noted(executor.produce), run=noted(executor.run))

    monkeypatch.setattr(engines, "executor_for", watched)
    forget_decisions()
    yield operations
    forget_decisions()


def factor(A):
    return torch.linalg.cholesky(A)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=2e-4, equal_nan=True)
    for mine, other in zip(*(each if isinstance(each, tuple) else (each,) for each in (ours, theirs)), strict=True):
        assert all(a == b for a, b, size in zip(mine.stride(), other.stride(), mine.shape, strict=True) if size > 1)


def test_can_be_nested_and_undone_in_any_order(device, ran):
    def is_patched():
        ran.clear()
        factor(definite(3, device=device))
        return bool(ran)

    before = torch._C._dispatch_dump("aten::linalg_cholesky_ex")
    first = fastchol.patch()
    with fastchol.patch():
        with pytest.raises(KeyError), fastchol.patch():
            raise KeyError
        first.undo()
        first.undo()
        assert is_patched()
    assert not is_patched() and torch._C._dispatch_dump("aten::linalg_cholesky_ex") == before
    with first:
        assert is_patched()
    assert not is_patched()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:torch.cholesky is")
def test_reaches_every_caller(device, ran):
    def in_a_thread(A):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(factor, A).result()

    def in_inference_mode(A):
        with torch.inference_mode():
            return factor(A)

    A = definite(2, 5, device=device)
    callers = [
        imported_earlier,
        lambda A: torch.distributions.MultivariateNormal(A[0, 0], A).scale_tril,
        lambda A: torch.linalg.cholesky(A, out=A.new_empty(0)),
        lambda A: torch.linalg.cholesky(A.mT.clone(), out=torch.empty_like(A).mT),
        torch.jit.script(factor),
        torch.compile(factor, backend="aot_eager", fullgraph=True),
        torch.vmap(factor),
        in_a_thread,
        in_inference_mode,
        *([torch.Tensor.cholesky] if hasattr(torch.ops.aten, "cholesky") else []),
    ]
    for caller in callers:
        expected = caller(A)
        with fastchol.patch():
            assert_same(caller(A), expected)
        assert "cholesky_with_info" in ran, caller
        ran.clear()


@pytest.mark.parametrize("name", OPINFOS)
def test_torchs_own_samples_keep_their_results_and_strides(device, ran, name):
    pytest.importorskip("expecttest")
    with torch.backends.__allow_nonbracketed_mutation():  # on exit, undoes the lock that this import puts on settings
        from torch.testing._internal.common_methods_invocations import op_db

    op = next(each for each in op_db if each.name == name)
    samples = list(op.sample_inputs(device, torch.float32))
    for sample in samples if device == "cuda" else samples[:: -(-len(samples) // 23)]:
        expected = op(sample.input, *sample.args, **sample.kwargs)
        with fastchol.patch():
            assert_same(op(sample.input, *sample.args, **sample.kwargs), expected)
    assert {"linalg.solve_triangular": "solve_triangular"}.get(
        name, "cholesky_with_info" if "." in name else name
    ) in ran


def test_errors_are_torchs(device):
    A = definite(2, 5, device=device)
    for call in [
        lambda: factor(A * torch.tensor([1, -1], device=device)[:, None, None]),
        lambda: torch.linalg.cholesky_ex(-A[0], upper=True, check_errors=True),
        lambda: factor(A[0, 0]),
        lambda: factor(A[:, 1:]),
        lambda: factor(A.int()),
        lambda: torch.linalg.cholesky(A, out=A.double()),
        lambda: torch.linalg.solve_triangular(A, A[:, 1:], upper=True),
        lambda: torch.cholesky_solve(A.double(), A),
        lambda: torch.cholesky_inverse(A[:, 1:].requires_grad_()),
    ]:
        with pytest.raises(RuntimeError) as theirs:
            call()
        with fastchol.patch(), pytest.raises(theirs.type) as ours:
            call()
        assert str(ours.value).splitlines()[0] == str(theirs.value).splitlines()[0]


def test_other_types_stay_with_torch_and_so_does_a_lazy_negation(device, ran):
    A = definite(5, device=device, dtype=torch.complex64)
    negated = (1j * A.real).conj().imag
    expected = factor(A), torch.linalg.solve_triangular(negated, A.real, upper=True)
    with fastchol.patch():
        assert torch.equal(factor(A), expected[0]) and not ran
        assert_near(torch.linalg.solve_triangular(negated, A.real, upper=True), expected[1])


@pytest.mark.parametrize("upper", [False, True])
def test_gradients_are_torchs_to_the_second_order(device, ran, upper):
    def gradients():
        A, B = definite(2, 6, device=device).requires_grad_(), definite(6, device=device, seed=1).requires_grad_()
        L = torch.linalg.cholesky(A, upper=upper)
        parts = B.cholesky_solve(L, upper), L.cholesky_inverse(upper), torch.linalg.solve_triangular(L, B, upper=upper)
        first = torch.autograd.grad(sum(parts).sin().sum(), (A, B), create_graph=True)
        return *first, *torch.autograd.grad(first[0].square().sum(), (A, B))

    expected = gradients()
    with fastchol.patch():
        for ours, theirs in zip(gradients(), expected, strict=True):
            assert_near(ours, theirs)
        assert "cholesky_backward" in ran
        A = definite(4, device=device)
        transformed = torch.func.grad(lambda A: factor(A).sum())(A)
    assert_near(transformed, torch.func.grad(lambda A: factor(A).sum())(A))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_an_exported_model_holds_only_torchs_ops(device):
    class Model(torch.nn.Module):
        def forward(self, A):
            return torch.cholesky_inverse(factor(A))

    A, saved = definite(4, device=device).requires_grad_(), io.BytesIO()
    with fastchol.patch():
        program = torch.export.export(Model(), (A,))
        assert "fastchol" not in f"{program.graph} {torch.jit.trace(Model(), A).graph}"
        torch.export.save(program, saved)
    saved.seek(0)
    assert_near(torch.export.load(saved).module()(A), torch.linalg.inv(A))


def test_may_be_undone_while_other_threads_are_calling(device):
    A = definite(3, device=device, dtype=torch.complex64)
    expected, finished = factor(A), threading.Event()

    def call():
        return [factor(A) for _ in iter(finished.is_set, True)]

    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(call) for _ in range(2)]
        try:
            for _ in range(200):
                fastchol.patch().undo()
        finally:
            finished.set()
    assert all(caller.result() and torch.stack(caller.result()).eq(expected).all() for caller in callers)
