"""The solves' plans keep their bounds, and their kernels compile."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastchol.runtime.plan import Card
from matrices import B200, H100
from solve_cases import FLAGS_READ, Case

SMALL_CARD = Card((8, 9), 128, 101376)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    operation=st.sampled_from(sorted(FLAGS_READ)),
    batch=st.sampled_from([1, 3, 700, 100_000]),
    n=st.integers(1, 400) | st.sampled_from([129, 4097, 70_000]),
    lines=st.integers(1, 140) | st.just(3_000_000),
    dtype=st.sampled_from(["float32", "float64"]),
    card=st.sampled_from([SMALL_CARD, H100]),
)
def test_workspace_and_shared_memory_are_bounded(operation, batch, n, lines, dtype, card):
    if operation == "spd_solve":
        n, lines = min(n, 128 if dtype == "float32" else 16), min(lines, 32)
    lines = {"triangular_inverse": 0, "cholesky_inverse": 0, "cholesky_backward": n}.get(operation, lines)
    each = n * (n + lines) * (4 if dtype == "float32" else 8)
    batch = min(batch, max(1, (64 << 30) // each))
    plan = Case(operation, batch, n, lines, dtype=dtype).plan(card)
    assert plan.workspace_bytes <= 2 * batch * each + (64 << 20)
    assert len(plan.launches) <= 32
    assert all(launch.shared_bytes <= card.shared_bytes and 0 < launch.blocks < 1 << 31 for launch in plan.launches)


@pytest.mark.parametrize(
    ("card", "dtype", "shapes"),
    [
        (H100, "float32", [(300, 4), (128, 128), (300, 300)]),
        (H100, "float64", [(300, 300)]),
        (B200, "float32", [(300, 300)]),
    ],
    ids=lambda each: getattr(each, "architecture", None),
)
def test_the_large_kernels_hardly_spill(card, dtype, shapes):
    plans = [Case("cholesky_solve", 1, n, lines, dtype=dtype).plan(card) for n, lines in shapes]
    for kernel in {launch.kernel for plan in plans for launch in plan.launches}:
        cubin, log = kernel.compile_with_log(card.architecture, "--ptxas-options=-v")
        assert cubin.startswith(b"\x7fELF") and "Performance Loss" not in log, (kernel, log)
        aside = 256 * (card is B200 and kernel.entry == "solve_tiles")  # see laps.cuh
        assert int(re.findall(r"(\d+) bytes stack", log)[0]) <= 48 + aside, (kernel, log)
        # With fewer at launch, the workers would wait for ever for the registers that they ask for.
        assert kernel.entry != "solve_tiles" or "Used 168 registers" in log
