"""The tuner: its subprocess, its checks, and the tables that it writes."""

import itertools
import json
import math
import os
import subprocess
import sys
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import eval as harness
from checks import trial, tune
from checks.worker import Worker, WorkerError
from fastchol.dispatch import ENGINES, Routing, find_route
from fastchol.engines.base import Problem
from fastchol.routes.table import read_table
from matrices import H100, dense


def test_the_worker_is_kept_until_a_call_fails():
    worker = Worker(seconds=60)
    try:
        first = worker.call(os.getpid)
        assert first == worker.call(os.getpid) != os.getpid()
        with pytest.raises(WorkerError, match="ValueError"):
            worker.call(math.sqrt, -1)
        assert worker.call(os.getpid) != first
        with pytest.raises(WorkerError, match="exit code 7"):
            worker.call(os._exit, 7)
        last = worker.call(os.getpid)
        worker.seconds = 0.1
        with pytest.raises(WorkerError, match=r"no answer in 0\.1 s"):
            worker.call(time.sleep, 60)
        with pytest.raises(ProcessLookupError):
            os.kill(last, 0)
    finally:
        worker.close()


@pytest.mark.parametrize(("place", "change"), [((40, 3), 0.01), ((3, 40), 1e-9), ((63, 0), math.nan), ((63, 63), -9)])
def test_the_probes_alone_see_one_wrong_entry(monkeypatch, place, change):
    monkeypatch.setattr(trial, "JUDGED_UP_TO", 0)
    data = dense(3, 64)
    factor = torch.linalg.cholesky(data)
    trial.check(data, factor, "full")
    factor[2][place] += change
    with pytest.raises(ArithmeticError):
        trial.check(data, factor, "full")


@settings(derandomize=True, deadline=None)
@given(st.sets(st.integers(1, 5000), min_size=1, max_size=6).map(sorted), st.sampled_from([math.sqrt(2), 4]))
def test_neighbourhoods_hold_their_points_and_never_overlap(tuned, reach):
    spans = [tune.neighbourhood(size, tuned, reach) for size in tuned]
    assert all(
        size / reach <= low <= size <= high <= size * reach for size, (low, high) in zip(tuned, spans, strict=True)
    )
    assert all(high < low for (_, high), (low, _) in itertools.pairwise(spans))


@pytest.mark.parametrize(
    ("readings", "kept", "best"),
    [
        ({"a": [40, 34], "b": [35]}, [34, 35], "a"),  # the default's first trial was disturbed
        ({"a": [40, 45], "b": [None], "c": [35], "d": [36]}, [40, None, 35, 36], "c"),
        ({"a": [40, None], "b": [35]}, [None, 35], "b"),
        ({"a": [35], "b": [34.9], "c": [40]}, [35, 34.9, 40], "a"),
        ({"a": [None]}, [None], None),
    ],
)
def test_only_a_displaced_candidate_is_tried_again(readings, kept, best):
    left = {name: list(times) for name, times in readings.items()}
    outcomes = tune.contest(list(left), lambda name: tune.Outcome(name, left[name].pop(0)))
    assert [outcome.us for outcome in outcomes] == kept
    assert getattr(tune.winner(outcomes), "candidate", None) == best
    assert not any(left.values())


class ScriptedWorker(Worker):
    """MathDx's default is the quickest at n = 128 and hangs at 512. The others tie, but for Triton, which is absent."""

    def call(self, function, subject, *rest):
        if function is not trial.measure:
            return 900.0
        if subject.engine == "mathdx" and subject.problem.n == 512:
            raise WorkerError("no answer in 5 s")
        return {"mathdx": 10.0, "triton": None}.get(subject.engine, 50.0)


def test_a_tuned_table_routes_each_neighbourhood_to_its_winner(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(tune, "Worker", ScriptedWorker)
    monkeypatch.setattr(tune, "card_at_hand", lambda: H100)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    report = tune.run([(256, 128), (16, 512)], tmp_path / "t.json", 5, with_torch=True)

    assert not report["passed"]
    tried = [each for each in report["trials"] if each["n"] == 512]
    assert len(tried) == sum(len(e.candidates(Problem(16, 512, precision="fast"), H100)) for e in ENGINES.values())
    rules = read_table(tmp_path / "t.json")
    assert [(rule.engine, rule.options) for rule in rules] == [("mathdx", {}), ("cuda", {})]
    for batch, n, engine in ((256, 128, "mathdx"), (100, 101, "mathdx"), (700, 170, "mathdx"), (2, 128, "cuda")):
        assert find_route(Problem(batch, n, precision="fast"), H100, Routing(rules)).engine == engine
    printed = capsys.readouterr().out
    assert "| 256×128 | 50.0 | not installed | **10.0** | - | 900 |" in printed
    assert "| 16×512 | **50.0** | not installed | failed |" in printed


@pytest.mark.gpu
def test_tune_writes_a_table_for_the_card_at_hand(tmp_path):
    arguments = ["tune", "--engine", "cuda", "--shapes", "64x24,3x200", "--no-torch", "--json", "trials.json"]
    subprocess.run([sys.executable, harness.__file__, *arguments], check=True, cwd=tmp_path)
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability())
    small, large = read_table(tmp_path / "routes.json")
    assert small.covers(architecture, "float32", "fast", 50, 20)
    assert large.covers(architecture, "float32", "fast", 4, 256)
    assert all(each["us"] > 0 for each in json.loads((tmp_path / "trials.json").read_text())["trials"])
