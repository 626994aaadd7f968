"""What every function beyond the factorization shares with it: derivatives, transforms, the compiler and autocast."""

import pytest
import torch

import fastchol
from api_functions import CASES, FUNCTIONS, system
from api_inputs import DEVICES, assert_near
from fastchol.api.cholesky_backward import CHOLESKY_BACKWARD
from fastchol.api.cholesky_inverse import CHOLESKY_INVERSE
from fastchol.api.cholesky_jittered import CHOLESKY_JITTERED
from fastchol.api.cholesky_of_inverse import CHOLESKY_OF_INVERSE
from fastchol.api.cholesky_solve import CHOLESKY_SOLVE
from fastchol.api.solve_triangular import SOLVE_TRIANGULAR
from fastchol.api.spd_solve import SPD_SOLVE

OPS = {
    "solve_triangular": lambda A, B: (SOLVE_TRIANGULAR, A[0], B, False, True, False),
    "cholesky_solve": lambda A, B: (CHOLESKY_SOLVE, B, A, True),
    "cholesky_inverse": lambda A, B: (CHOLESKY_INVERSE, A, False),
    "cholesky_backward": lambda A, B: (CHOLESKY_BACKWARD, A.tril(), A @ A),
    "spd_solve": lambda A, B: (SPD_SOLVE, A, B, True),
    "cholesky_of_inverse": lambda A, B: (CHOLESKY_OF_INVERSE, A, True),
    "cholesky_jittered": lambda A, B: (CHOLESKY_JITTERED, A - 1.5 * torch.eye(5, device=A.device), 1.0, 2, True, True),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("name", CASES)
def test_derivatives_against_finite_differences(name, dtype):
    inputs = [each.requires_grad_() for each in system(2, 4, sides=1 + name.count("-"), dtype=dtype)]
    ours = CASES[name].ours
    assert torch.autograd.gradcheck(ours, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(ours, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize(
    ("device", "n", "sides"),
    [
        ("cpu", 6, 2),
        *(
            pytest.param("cuda", *size, marks=pytest.mark.gpu)
            for size in [(6, 2), (24, 24), (70, 2), (150, 2), (150, 70)]
        ),
    ],
)
def test_float64_derivatives_on_each_family_of_kernels(device, n, sides):
    """Along two directions and for one weighted sum, since whole Jacobians of these sizes would take minutes."""
    (A, B), (of_A, of_B) = (system(2, n, sides=sides, device=device, dtype=torch.float64, seed=seed) for seed in (0, 1))
    functions = [lambda A, B: fastchol.cholesky(A), *(CASES[name].ours for name in FUNCTIONS)]
    for function in functions:

        def along(steps, function=function):
            result = function(A + steps[0] * of_A, B + steps[1] * of_B)
            return (result.flatten() * torch.arange(result.numel(), dtype=A.dtype, device=device).cos()).sum()

        steps, tolerances = A.new_zeros(2, requires_grad=True), {"atol": 1e-6, "rtol": 1e-6}
        assert torch.autograd.gradcheck(along, steps, check_forward_ad=True, **tolerances)
        assert torch.autograd.gradgradcheck(along, steps, **tolerances)


@pytest.mark.parametrize("name", [name for name in CASES if "solve" in name])
@pytest.mark.parametrize(("of_A", "of_B"), [((), (3,)), ((2, 1), (4, 1, 3)), ((2,), ()), ((1,), (0,))])
def test_gradients_sum_over_what_was_broadcast(name, of_A, of_B):
    inputs = system(*of_A, 5, dtype=torch.complex128)[0], system(*of_B, 5, dtype=torch.complex128)[1]
    (result, ours), (_, theirs) = (torch.func.vjp(function, *inputs) for function in CASES[name])
    for own, other in zip(ours(result), theirs(result), strict=True):
        assert_near(own, other)


@pytest.mark.parametrize("device", DEVICES)
class TestOnEachDevice:
    @pytest.mark.parametrize("name", CASES)
    def test_results_and_derivatives_are_torchs(self, device, name):
        inputs, directions = (system(2, 12, device=device, seed=seed) for seed in (0, 1))

        def everything(function):
            result, pull_back = torch.func.vjp(function, *inputs)
            return result, *pull_back(result.cos()), torch.func.jvp(function, inputs, directions)[1]

        for ours, theirs in zip(*map(everything, CASES[name]), strict=True):
            assert_near(ours, theirs)

    @pytest.mark.parametrize("name", [*FUNCTIONS, "backward"])
    @pytest.mark.parametrize("in_dims", [(0, 0), (None, 0), (0, None)])
    def test_vmap(self, device, name, in_dims):
        A, B = (
            each[0] if dim is None else each for each, dim in zip(system(3, 2, 5, device=device), in_dims, strict=True)
        )
        ours, torchs = CASES[name]
        mapped = torch.vmap(ours, in_dims)(A, B)
        assert_near(mapped, torchs(A, B).expand_as(mapped))

    @pytest.mark.parametrize("name", OPS)
    def test_opcheck(self, device, name):
        operation, *arguments = OPS[name](*system(2, 5, device=device))
        leaves = [each.clone().requires_grad_() if torch.is_tensor(each) else each for each in arguments]
        assert set(torch.library.opcheck(operation.op, leaves).values()) == {"SUCCESS"}

    def test_all_compile_to_one_graph(self, device):
        def model(A, B):
            return [CASES[name].ours(A, B) for name in FUNCTIONS]

        compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
        model(*system(4, device=device))  # imports the functions
        for shape in [(3, 9), (4, 12)]:
            inputs = [each.requires_grad_() for each in system(*shape, device=device)]
            results = [each(*inputs) for each in (compiled, model)]
            assert all(map(torch.equal, *results))
            losses = (sum(each.sin().sum() for each in group) for group in results)
            for ours, eager in zip(*(torch.autograd.grad(loss, inputs) for loss in losses), strict=True):
                assert_near(ours, eager)

    def test_autocast_widens_and_never_narrows(self, device):
        A, B = system(2, 5, device=device)
        for function in (
            lambda A: fastchol.solve_triangular(A, B, upper=False),
            lambda A: fastchol.cholesky_solve(B, A),
            lambda A: fastchol.spd_solve(A, B),
            fastchol.cholesky_inverse,
            fastchol.cholesky_of_inverse,
            lambda A: fastchol.cholesky_jittered(A).L,
        ):
            narrow = A.bfloat16().requires_grad_()
            wide = narrow.detach().float().requires_grad_()
            (expected := function(wide)).sum().backward()
            with torch.autocast(device, dtype=torch.bfloat16):
                (result := function(narrow)).sum().backward()
            assert torch.equal(result, expected)
            assert torch.equal(narrow.grad, wide.grad.bfloat16())
            with pytest.raises(RuntimeError):
                function(narrow)

    @pytest.mark.parametrize("name", CASES)
    @pytest.mark.parametrize(("shape", "sides"), [((0, 3), 2), ((2, 0), 2), ((2, 3), 0)])
    def test_empty_inputs(self, device, name, shape, sides):
        inputs = [each.requires_grad_() for each in system(*shape, sides=sides, device=device)]
        ours, torchs = (function(*inputs) for function in CASES[name])
        assert_near(ours, torchs)
        assert torch.autograd.grad(ours.sum(), inputs[0])[0].shape == inputs[0].shape


@pytest.mark.parametrize("name", FUNCTIONS)
def test_meta_tensors(name):
    A, B = system(2, 3, 5)
    result = CASES[name].ours(A.to("meta"), B.to("meta"))
    assert result.is_meta and result.shape == CASES[name].torchs(A, B).shape
