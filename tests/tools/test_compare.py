"""The race against a baseline resolves a small change through drift, noise and disturbances."""

import itertools
import random

import pytest

import compare

ENTRY = (
    "import os\nPRECISION = os.environ['FASTCHOL_PRECISION']\ndef custom_kernel(data):\n    return data.tril() * {}\n"
)


@pytest.mark.parametrize("seed", range(5))
def test_two_percent_shows_on_a_drifting_card_that_favours_the_second_of_a_pair(seed):
    noise, clock = random.Random(seed), itertools.count()

    def time_of(us):
        turn = next(clock)
        disturbance = 3 if noise.random() < 0.05 else 1
        return us * (1 + 0.002 * turn) * (0.995 if turn % 2 else 1) * noise.gauss(1, 0.01) * disturbance

    result = compare.race(lambda: time_of(100), lambda: time_of(102))
    assert result["ratio"] == pytest.approx(1.02, abs=0.01)
    assert 0 < result["error"] < 0.005


@pytest.mark.parametrize(("scale", "passed"), [(1, True), (2, False)])
def test_each_precision_is_raced_and_the_factors_must_agree(tmp_path, monkeypatch, scale, passed):
    monkeypatch.setenv("FASTCHOL_PRECISION", "")
    monkeypatch.setattr(compare.sys, "path", list(compare.sys.path))
    scope = lambda kernel: kernel.__globals__  # noqa: E731
    us = {"baseline_fast": 10, "ours_fast": 9, "baseline_full": 20, "ours_full": 22}
    monkeypatch.setattr(compare, "time_round", lambda kernel, *_: us[scope(kernel)["__name__"]])
    (tmp_path / "old.py").write_text(ENTRY.format(1))
    (tmp_path / "new.py").write_text(ENTRY.format(scale))
    report = compare.run(tmp_path / "old.py", tmp_path / "new.py", [(2, 8)])
    assert (report["passed"], report["geomean_ratios"]) == (passed, {"fast": 0.9, "full": 1.1})
    assert [compare.sys.modules[name].PRECISION for name in us] == ["fast", "fast", "full", "full"]
