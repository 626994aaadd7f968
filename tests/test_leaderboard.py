"""`custom_kernel` without a GPU, and the limits that its plans keep."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fastchol.dispatch import choose_plan
from fastchol.engines.base import Problem
from fastchol.leaderboard import custom_kernel
from matrices import B200, H100, dense, residual


def test_cpu_tensors_are_factored_and_failures_are_not_finite():
    data = dense(3, 9)
    data[1] *= -1
    factor = custom_kernel(data)
    assert residual(data[::2], factor[::2]) < 1e-6
    assert factor[1].isnan().all()


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (torch.eye(2, dtype=torch.float64)[None], TypeError, "float32 tensor, got torch.float64"),
        ([[1.0]], TypeError, "float32 tensor, got list"),
        (torch.eye(2), ValueError, r"\(batch, n, n\), got \(2, 2\)"),
        (torch.ones(1, 2, 3), ValueError, "square"),
    ],
)
def test_bad_input_is_told_what_was_expected(data, error, message):
    with pytest.raises(error, match=message):
        custom_kernel(data)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    batch=st.integers(1, 5) | st.integers(1, 100_000),
    n=st.integers(1, 700) | st.integers(1, 50_000),
    precision=st.sampled_from(["fast", "full"]),
    card=st.sampled_from([H100, B200]),
)
@example(batch=100_000, n=129, precision="fast", card=H100)
def test_workspace_is_bounded_and_small_matrices_stay_in_full_precision(batch, n, precision, card):
    plan = choose_plan(Problem(batch, n, precision=precision), card)
    fast = plan.name.endswith("/fast")
    assert plan.workspace_bytes <= (1 if fast else 1.7) * 4 * batch * n * n + (64 << 20)
    assert not fast or (precision == "fast" and n >= 512)
