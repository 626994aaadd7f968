"""The input families and the checker."""

import pytest
import torch

import reference
from reference import EPS, FAMILIES, check_implementation, default_device, generate_input, judge, ref_kernel
from task import BENCHMARKS, TESTS


def draws(seed):
    return {"generator": torch.Generator(default_device()).manual_seed(seed), "device": default_device()}


def eye(n):
    return torch.eye(n, device=default_device())


def logspace(end, n):
    return torch.logspace(0, end, n, device=default_device())


def test_the_contract_has_17_tests_and_15_benchmarks():
    assert (len(TESTS), len(BENCHMARKS)) == (17, 15)
    assert {spec.get("case", "dense") for spec in TESTS} == set(FAMILIES)


@pytest.mark.parametrize("n", [1, 2, 33])
@pytest.mark.parametrize("case", FAMILIES)
def test_inputs_are_repeatable_symmetric_and_positive_definite(case, n):
    data = generate_input(3, n, 4, 7, case)
    assert (data.shape, data.dtype, data.is_contiguous()) == ((3, n, n), torch.float32, True)
    assert data.equal(data.mT)
    assert data.equal(generate_input(3, n, 4, 7, case))
    assert torch.linalg.eigvalsh(data.double()).min() > 0
    assert check_implementation(data, ref_kernel(data))[0]


@pytest.mark.parametrize(
    ("case", "n", "rank", "cond", "shift"),
    [
        ("dense", 24, 24, 1, 1e-2),
        ("dense", 24, 24, 3, 1e-3),
        ("lowrank", 7, 1, 1, 1e-3),
        ("lowrank", 24, 3, 4, 1e-4),
        ("lowrank", 528, 64, 3, 1e-3),
    ],
)
def test_gram_families_follow_their_formula(case, n, rank, cond, shift):
    x = torch.randn(2, n, rank, **draws(5))
    torch.testing.assert_close(generate_input(2, n, cond, 5, case), x @ x.mT / rank + shift * eye(n))


def test_diagonal_and_spectrum_have_the_stated_eigenvalues():
    values = logspace(-3, 16)
    assert generate_input(2, 16, 3, 5, "diagonal").equal(values.diag().expand(2, 16, 16))
    q = torch.linalg.qr(torch.randn(2, 16, 16, **draws(5))).Q
    torch.testing.assert_close(generate_input(2, 16, 3, 5, "spectrum"), q @ values.diag() @ q.mT)


def test_rowscale_follows_its_formula():
    x, s = torch.randn(2, 16, 16, **draws(5)), logspace(-2.5, 16).diag()
    expected = s @ (x @ x.mT / 16 + 1e-3 * eye(16)) @ s + 1e-6 * eye(16)
    torch.testing.assert_close(generate_input(2, 16, 5, 5, "rowscale"), expected, rtol=1e-3, atol=1e-9)


def test_tridiagonal_draws_the_diagonal_first():
    generator = draws(5)["generator"]
    main = torch.empty(2, 9, device=default_device()).uniform_(1.5, 2.5, generator=generator)
    side = torch.empty(2, 8, device=default_device()).uniform_(-0.25, 0.25, generator=generator)
    assert generate_input(2, 9, 1, 5, "tridiagonal").equal(main.diag_embed() + side.diag_embed(1) + side.diag_embed(-1))


def test_bad_specifications_are_refused():
    with pytest.raises(ValueError, match="unknown case 'banded': expected one of dense"):
        generate_input(1, 4, 2, 0, "banded")
    with pytest.raises(ValueError, match="at least 1"):
        generate_input(1, 0, 2, 0)


@pytest.mark.parametrize(
    ("row", "column", "value", "complaint"),
    [
        (9, 3, torch.nan, "not finite"),
        (3, 9, torch.inf, "not finite"),
        (5, 5, 0.0, "not positive"),
        (3, 9, 0.01, "upper part"),
        (9, 3, 2.0, "residual"),
        (9, 3, 1e30, "residual"),
    ],
)
def test_one_wrong_entry_is_rejected_and_its_matrix_named(row, column, value, complaint):
    data = generate_input(4, 16, 2, 1)
    factor = ref_kernel(data)
    factor[2, row, column] = value
    passed, message = check_implementation(data, factor)
    assert not passed
    assert message.startswith("matrix 2 (1 of 4")
    assert complaint in message


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda factor: -factor, "not positive"),
        (lambda factor: factor.mT, "upper part"),
        (lambda factor: factor.flip(0), "residual"),
        (lambda factor: factor.bfloat16().float(), "residual"),
        (lambda factor: factor[:1], "expected shape"),
        (lambda factor: factor.double(), "expected dtype"),
        (lambda factor: factor.to("meta"), "expected device"),
        (lambda factor: None, "expected a tensor"),
    ],
)
def test_wrong_factors_are_rejected(spoil, complaint):
    data = generate_input(4, 16, 2, 1)
    passed, message = check_implementation(data, spoil(ref_kernel(data)))
    assert not passed
    assert complaint in message


@pytest.mark.parametrize("share", [0.9, 1.1])
def test_tolerances_are_8_and_20_times_n_eps(share):
    n = 64
    data = eye(n)[None]
    upper, lower = data.clone(), data.clone()
    upper[0, :2, 9] = share * 8 * n * EPS / 2  # two entries of a column: the 1-norm adds them
    lower[0, 9, 0] = share * 20 * n * EPS
    assert judge(data, upper).passed == judge(data, lower).passed == (share < 1)
    assert judge(data, lower).share == pytest.approx(share, rel=1e-3)


def test_each_matrix_is_held_to_its_own_norm():
    data = generate_input(2, 16, 2, 1)
    data[1] *= 4.0**-40
    factor = ref_kernel(data)
    assert judge(data, factor).passed
    factor[1] *= 1.01
    assert not judge(data, factor).passed


def test_the_check_neither_uses_nor_changes_a_submissions_tf32_setting():
    data = generate_input(2, 256, 2, 1)
    factor = ref_kernel(data)
    expected = judge(data, factor)
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert judge(data, factor) == expected
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize("above", [0, 1e-3])
def test_the_product_by_panels_is_the_whole_product(monkeypatch, above):
    monkeypatch.setattr(reference, "PANEL", 8)
    factor = torch.randn(2, 37, 37, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).tril()
    factor[1, 0, 36] = above
    torch.testing.assert_close(reference.times_transpose(factor), factor @ factor.mT)
