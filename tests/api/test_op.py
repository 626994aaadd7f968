"""The custom op: derivatives, `torch.func`, `torch.compile`, autocast, modes and `DTensor`."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import fastchol
from api_inputs import DEVICES, assert_near, definite
from fastchol.api.cholesky import CHECKED, UNCHECKED

TESTS = Path(__file__).parents[1]


def loss(cholesky, x):
    return cholesky(x @ x.mT + torch.eye(x.shape[-1], device=x.device)).sin().sum()


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_derivatives_against_finite_differences(dtype, upper):
    def factor(x):
        return fastchol.cholesky(x + x.mH, upper=upper)

    A = definite(2, 3, dtype=dtype).requires_grad_()
    assert torch.autograd.gradcheck(factor, A, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(factor, A, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("device", DEVICES)
class TestOnEachDevice:
    @pytest.mark.parametrize("upper", [False, True])
    def test_derivatives_are_torchs(self, device, upper):
        A, direction = definite(2, 32, device=device), definite(2, 32, device=device, seed=1)
        results = []
        for library in (fastchol, torch.linalg):
            leaf = A.clone().requires_grad_()
            factor, info = library.cholesky_ex(leaf, upper=upper)
            assert not info.requires_grad
            factor.backward(direction.cumsum(-1))
            with forward_ad.dual_level():
                dual = library.cholesky(forward_ad.make_dual(A, direction), upper=upper)
                results.append((leaf.grad, forward_ad.unpack_dual(dual).tangent))
        for ours, theirs in zip(*results, strict=True):
            assert_near(ours, theirs)
        assert_near(results[0][0], results[0][0].mT)

    @pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
    @pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
    def test_nested_transforms(self, device, outer, inner):
        x = definite(5, device=device)
        ours, theirs = (outer(inner(partial(loss, f)))(x) for f in (fastchol.cholesky, torch.linalg.cholesky))
        assert_near(ours, theirs)

    def test_vmap(self, device):
        A = definite(2, 3, 5, device=device)
        L, info = torch.vmap(torch.vmap(fastchol.cholesky_ex), in_dims=3)(A.movedim(0, 3))
        assert torch.equal(L, fastchol.cholesky(A)) and info.tolist() == [[0] * 3] * 2
        gradients = (
            torch.vmap(torch.func.grad(partial(loss, f)))(A) for f in (fastchol.cholesky, torch.linalg.cholesky)
        )
        assert_near(*gradients)
        A[1, 0, 3, 3] = 0
        with pytest.raises(torch.linalg.LinAlgError, match="minor of order 4"):
            torch.vmap(fastchol.cholesky)(A)
        with pytest.raises(RuntimeError, match="at least 2 dimensions"):
            torch.vmap(fastchol.cholesky)(A[0, 0])

    @pytest.mark.parametrize("upper", [False, True])
    def test_the_result_may_be_written_to(self, device, upper):
        factor = fastchol.cholesky(definite(5, device=device).requires_grad_(), upper=upper)
        expected = 2 * factor
        assert torch.equal(factor.mul_(2), expected)

    @pytest.mark.parametrize(
        ("shape", "dtype", "upper"),
        [((2, 5), torch.float32, False), ((5,), torch.float32, True), ((2, 32), torch.float64, False)],
    )
    def test_opcheck(self, device, shape, dtype, upper):
        A = definite(*shape, device=device, dtype=dtype).requires_grad_()
        op, options = (CHECKED.op, ("linalg.cholesky",)) if upper else (UNCHECKED.op, ())
        assert set(torch.library.opcheck(op, (A, upper, "full", *options)).values()) == {"SUCCESS"}

    def test_compiles_to_one_graph(self, device):
        def model(A):
            result = fastchol.cholesky_ex(A, upper=True)
            return fastchol.cholesky(A).sin().sum() + result.L.sum(), result

        compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
        for shape in [(2, 5), (3, 32)]:
            A = definite(*shape, device=device).requires_grad_()
            (ours, result), (eager, expected) = compiled(A), model(A)
            assert torch.equal(result.L, expected.L) and torch.equal(result.info, expected.info)
            assert_near(*torch.autograd.grad(ours, A), *torch.autograd.grad(eager, A))
        with pytest.raises(torch.linalg.LinAlgError, match="Batch element 0"):
            compiled(-A)

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
    def test_autocast_never_narrows(self, device, dtype):
        A = definite(2, 32, device=device).to(dtype).requires_grad_()
        wide = A.detach().to(torch.promote_types(dtype, torch.float32)).requires_grad_()
        expected = fastchol.cholesky(wide)
        expected.sum().backward()
        with torch.autocast(device, dtype=torch.bfloat16):
            assert torch.equal(fastchol.cholesky(A.detach()), expected)
            assert fastchol.explain(A) == fastchol.explain(wide)
            fastchol.cholesky(A).sum().backward()
        assert torch.equal(A.grad, wide.grad.to(dtype))

    def test_plain_calls_skip_the_op(self, device, monkeypatch):
        monkeypatch.setattr(UNCHECKED, "op", None)
        A = definite(5, device=device)
        expected = fastchol.cholesky_ex(A).L
        with torch.no_grad():
            assert torch.equal(fastchol.cholesky_ex(torch.nn.Parameter(A)).L, expected)
        with torch.inference_mode():
            assert torch.equal(fastchol.cholesky_ex(A.clone()).L, expected)

    def test_gradients_and_a_default_device_skip_the_op(self, device, monkeypatch):
        monkeypatch.setattr(UNCHECKED, "op", None)
        A = definite(5, device=device).requires_grad_()
        with torch.device("meta"):
            factor = fastchol.cholesky_ex(A).L
            assert torch.empty(1).is_meta
        assert_near(*torch.autograd.grad(factor.sum(), A), *torch.autograd.grad(torch.linalg.cholesky(A).sum(), A))

    def test_modes_tracers_and_subclasses_see_the_op(self, device):
        seen = []

        class Recorder(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                seen.append(op)
                return op(*args, **kwargs or {})

        class Tagged(torch.Tensor):
            pass

        A = definite(5, device=device)
        with Recorder():
            fastchol.cholesky_ex(A)
        assert seen == [UNCHECKED.op]
        assert type(fastchol.cholesky(A.as_subclass(Tagged))) is Tagged
        traced = make_fx(lambda A: fastchol.cholesky(A))(A)
        assert torch.equal(traced(4 * A), fastchol.cholesky(4 * A))


def test_compiles_under_transforms():
    x = definite(2, 5)
    ours, theirs = (torch.vmap(torch.func.grad(partial(loss, f))) for f in (fastchol.cholesky, torch.linalg.cholesky))
    assert_near(torch.compile(ours, fullgraph=True, backend="aot_eager")(x), theirs(x))


def test_meta_tensors():
    L, info = fastchol.cholesky_ex(torch.empty(2, 3, 5, 5, device="meta"))
    assert (L.shape, info.shape, info.dtype, info.is_meta) == ((2, 3, 5, 5), (2, 3), torch.int32, True)


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_a_sharded_batch_on_two_processes(tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(TESTS.parent / "src"), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, TESTS / "api_rank.py", tmp_path / "store"]
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(timeout=180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
