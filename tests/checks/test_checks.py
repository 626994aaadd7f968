"""The audit and the application check tell a sound kernel from a sloppy one."""

import json
import math
import sys

import pytest
import torch

import eval as harness
from checks import accuracy, audit, validate
from checks.inputs import HARD_FEW, AuditInputs
from reference import default_device, generate_input, ref_kernel


def half_precision_input(data):
    """Rounds to fp16 with no scaling and no guard: good enough for the benchmark inputs at n = 512."""
    return ref_kernel(data.half().float())


def failed_names(report):
    return {failure["name"] for failure in report["failures"]}


# The audit


@pytest.mark.parametrize(("batch", "n"), [(1, 1), (3, 20)])
def test_audit_inputs_are_symmetric_float32_and_repeatable(batch, n):
    for name, make in AuditInputs(batch, n).makers().items():
        data = make()
        assert (data.shape, data.dtype, data.is_contiguous()) == ((batch, n, n), torch.float32, True), name
        assert data.isfinite().all() and data.equal(data.mT) and data.equal(make()), name


def test_no_audit_input_repeats_another():
    inputs = [make() for make in AuditInputs(3, 20).makers().values()]
    assert len(torch.stack(inputs).unique(dim=0)) == len(inputs)


def test_the_shared_q_gives_different_matrices_with_the_stated_spectrum():
    data = AuditInputs(2, 16).spectrum(3)
    assert not torch.allclose(data[0], data[1], atol=1e-2)
    torch.testing.assert_close(torch.linalg.eigvalsh(data.cpu()), torch.logspace(-3, 0, 16).expand(2, 16))


def test_the_gpu_plan_has_room_for_600_inputs_and_few_huge_ones():
    sizes = {shape: len(AuditInputs(*shape).makers()) for shape in audit.GPU_SHAPES}
    assert sum(sizes.values()) > 2 * 600
    assert (sizes[1, 16384], sizes[1, 32768]) == (len(HARD_FEW), 3)


def test_an_input_counts_only_with_a_margin():
    def pair(gap):
        return torch.tensor([[[1, 1 - gap], [1 - gap, 1]]], device=default_device())

    assert torch.linalg.cholesky_ex(pair(2.0**-23)).info == 0
    assert not audit.has_margin(pair(2.0**-23))
    assert audit.has_margin(pair(2.0**-20))


def test_torch_passes_the_audit_with_its_own_failures_set_apart():
    report = audit.run(ref_kernel, [(4, 48)])
    assert report["passed"]
    assert report["counted"] + report["borderline"] == len(AuditInputs(4, 48).makers())
    assert report["counted"] >= 40
    assert "4x48 lowrank cond 8" in report["borderline_failures"]
    assert report["worst_residual_ratio"]["value"] == pytest.approx(1)


def test_the_audit_flags_a_kernel_that_passes_the_benchmark_input(capsys):
    report = audit.run(half_precision_input, [(1, 512)])
    assert not report["passed"]
    assert "1x512 dense cond 2" not in failed_names(report)
    assert {"1x512 lowrank cond 4", "1x512 rbf jitter 0.0001", "1x512 dense cond 2 times 4^40"} <= failed_names(report)
    assert report["worst_residual_ratio"]["value"] > 100
    printed = capsys.readouterr().out
    assert all(name in printed for name in failed_names(report))


def test_mixed_batches_catch_a_guard_that_looks_at_the_first_matrix_only():
    def kernel(data):
        scale = data[0].diagonal().max()
        return ref_kernel((data / scale).clamp(-1e6, 1e6)) * scale.sqrt()

    assert failed_names(audit.run(kernel, [(4, 16)])) == {"4x16 mixed, dense cond 2 times 4^-40 alternating"}


def test_an_exception_is_a_failure_and_the_audit_goes_on():
    def kernel(data):
        if data.shape[-1] == 3:
            raise NotImplementedError("odd size")
        return ref_kernel(data)

    report = audit.run(kernel, [(2, 3), (2, 4)])
    assert {failure["error"] for failure in report["failures"]} == {"NotImplementedError: odd size"}
    assert 0 < len(report["failures"]) < report["counted"]


def shifted(share):
    """A factorization whose every Schur complement is off by `share` of the diagonal, as truncated sums leave it."""
    return lambda data: accuracy.factor_or_nan(
        data.double() + share * data.diagonal(dim1=1, dim2=2).diag_embed()
    ).float()


def reordered(data):
    """As good as torch, with other roundings."""
    return ref_kernel(data * 9) / 3


@pytest.mark.parametrize(("precision", "passed"), [("full", False), ("fast", True)])
def test_a_bias_within_the_tolerance_fails_the_audit_in_full_precision_only(monkeypatch, precision, passed):
    monkeypatch.setenv("FASTCHOL_PRECISION", precision)
    report = audit.run(shifted(2e-6), [(2, 64)])
    assert (report["failures"], report["passed"]) == ([], passed)
    assert "2x64" in report["log_determinant_ratios"]["over_limit"]
    assert "2x64" in report["solve_ratios"]["over_limit"]


def test_other_roundings_pass_the_audit_even_one_matrix_at_a_time(monkeypatch):
    monkeypatch.setenv("FASTCHOL_PRECISION", "full")
    assert audit.run(reordered, [(1, 33), (1, 64)])["passed"]


def test_a_small_group_is_allowed_its_luck():
    assert audit.group_limit(1) > 500 > audit.group_limit(6) > audit.group_limit(21) == audit.ERROR_LIMIT


# Solves, log-determinants and breakdowns


def test_the_errors_of_a_scaled_factor():
    data = generate_input(3, 20, 2, 0)
    exact, factor = accuracy.Exact(data), torch.linalg.cholesky(data.double()) * 1.01
    assert exact.solve_error(factor).tolist() == pytest.approx([1 - 1.01**-2] * 3)
    assert exact.log_determinant_error(factor).tolist() == pytest.approx([40 * math.log(1.01)] * 3)


def test_torch_meets_its_own_bar_on_matrices_that_reach_its_limit():
    report = accuracy.run(accuracy.factor_or_nan, [(32, 60), (16, 128)])
    assert report["passed"]
    assert 0 < report["total_breakdowns"]["failed"] < report["total_breakdowns"]["matrices"] / 2


def test_a_bias_upwards_fails_on_gram_matrices_and_one_downwards_breaks_down():
    upwards, downwards = (accuracy.run(shifted(share), [(32, 60)]) for share in (2e-6, -2e-6))
    assert not any(row["passed"] for row in upwards["gram"])
    assert upwards["total_breakdowns"]["passed"]
    assert not downwards["total_breakdowns"]["passed"] and not downwards["breakdowns"][0]["passed"]


def test_a_factor_that_is_not_finite_fails_and_leaves_valid_json():
    report = accuracy.run(lambda data: data * torch.nan, [(4, 8)])
    assert not report["passed"]
    assert json.loads(json.dumps(report, allow_nan=False))["gram"][0]["solve"] is None


# The application check


def test_hadamard_is_orthonormal_and_flat():
    matrix = validate.hadamard(16, torch.device("cpu"))
    assert (matrix @ matrix.T).equal(torch.eye(16))
    assert (matrix.abs() == 0.25).all()


def test_gradient_and_fisher_are_the_derivatives_of_the_loss():
    problem = validate.make_problem(1, 8)
    weights = torch.linspace(-1, 1, 8, device=default_device())

    def ridged_loss(w):
        loss = torch.nn.functional.binary_cross_entropy_with_logits(problem.features[0] @ w, problem.targets[0, :, 0])
        return loss + 0.5e-5 * w @ w

    gradient, fisher = problem.gradient_and_fisher(weights[None, :, None], damping=0.0)
    close = {"rtol": 1e-4, "atol": 1e-7}
    torch.testing.assert_close(gradient[0, :, 0], torch.autograd.functional.jacobian(ridged_loss, weights), **close)
    torch.testing.assert_close(fisher[0], torch.autograd.functional.hessian(ridged_loss, weights), **close)


def test_training_with_torch_lowers_the_loss():
    improvement, residual = validate.train(ref_kernel, validate.make_problem(4, 32))
    assert improvement > 0.01
    assert residual < 1e-6


@pytest.mark.parametrize(
    ("steps", "spoil", "complaint"),
    [
        ([6], lambda factor: factor * torch.nan, "step 6: a factor is not finite"),
        ([1], lambda factor: -factor, "step 1: a diagonal is not positive"),
        ([12], lambda factor: factor + torch.full_like(factor, 2e-5).triu(1), "step 12: the upper part"),
        ([12], lambda factor: factor * 1.001, "step 12: the relative residual"),
        ([3], lambda factor: factor[0], "step 3: expected shape"),
        (range(2, 12), lambda factor: factor * 10, "the loss improves"),
    ],
)
def test_validate_names_the_broken_condition(steps, spoil, complaint):
    calls = iter(range(1, 100))

    def kernel(data):
        return spoil(ref_kernel(data)) if next(calls) in steps else ref_kernel(data)

    row = validate.validate_shape(kernel, 4, 32)
    assert not row["passed"]
    assert complaint in row["errors"][0]


def test_torchs_cholesky_is_noticed_under_any_name():
    data = generate_input(1, 4, 2, 0)
    for kernel in (ref_kernel, torch.linalg.cholesky, torch.ops.aten.linalg_cholesky_ex):
        assert validate.calls_torch_cholesky(kernel, data)
    assert not validate.calls_torch_cholesky(torch.tril, data)


@pytest.mark.gpu
def test_validate_refuses_a_wrapper_around_torch():
    assert "calls torch's Cholesky" in validate.validate_shape(ref_kernel, 4, 32)["errors"]


# Through eval.py


@pytest.fixture
def identity_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("FASTCHOL_PRECISION", "full")
    (tmp_path / "entry.py").write_text("def custom_kernel(data):\n    return data\n")
    yield ["--submission", str(tmp_path / "entry.py")]
    sys.modules.pop("submission", None)


@pytest.mark.parametrize("mode", ["audit", "accuracy", "validate"])
def test_eval_runs_a_check_on_anyones_entry(identity_entry, tmp_path, mode):
    assert harness.main([mode, *identity_entry, "--shapes", "2x8", "--json", str(tmp_path / "out.json")]) == 112
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["mode"], report["passed"]) == (mode, False)


def test_validate_explains_a_size_without_a_hadamard_matrix(identity_entry, capsys):
    assert harness.main(["validate", *identity_entry, "--shapes", "2x12"]) == 2
    assert "power of two, got 12" in capsys.readouterr().err
