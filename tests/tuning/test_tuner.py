"""The tuner: its subprocess, its checks, and the tables that it writes."""

import itertools
import json
import math
import os
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import eval as harness
from fastchol.__main__ import main
from fastchol.dispatch import ENGINES, Routing, find_route, is_left_to_torch
from fastchol.engines.base import Problem
from fastchol.routes.table import format_table, parse_table, read_table
from fastchol.tuning import timing, trial, tuner
from fastchol.tuning.worker import Worker, WorkerError
from matrices import H100, dense
from task import BENCHMARKS

NO_GPU = "the tuner measures the GPU at hand, and there is none"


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
    spans = [tuner.neighbourhood(size, tuned, reach) for size in tuned]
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
    outcomes = tuner.contest(list(left), lambda name: tuner.Outcome(name, left[name].pop(0)))
    assert [outcome.us for outcome in outcomes] == kept
    assert getattr(tuner.winner(outcomes), "candidate", None) == best
    assert not any(left.values())


class ScriptedWorker(Worker):
    """MathDx's default is the quickest at n = 128 and hangs at 512. The others tie, but for Triton, which is absent."""

    def call(self, function, subject, *rest):
        if function is not trial.measure:
            return 900.0
        if subject.engine == "mathdx" and subject.problem.n == 512:
            raise WorkerError("no answer in 5 s")
        return {"mathdx": 10.0, "triton": None}.get(subject.engine, 50.0)


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(tuner, "Worker", ScriptedWorker)
    monkeypatch.setattr(tuner, "card_at_hand", lambda: H100)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")


def test_a_tuned_table_routes_each_neighbourhood_to_its_winner(scripted, tmp_path, capsys):
    report = tuner.run([(256, 128), (16, 512)], "fast", tmp_path / "t.json", 5, with_torch=True)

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


@pytest.mark.parametrize(("command", "precision"), [(main, "full"), (harness.main, "fast")], ids=["package", "eval"])
def test_each_command_tunes_for_its_own_default_precision(scripted, tmp_path, monkeypatch, command, precision):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FASTCHOL_PRECISION", raising=False)
    assert command(["engines", "--shapes", "128"]) == 0 and not any(tmp_path.iterdir())
    assert command(["tune", "--shapes", "128,3x40", "--json", "trials.json"]) == 0
    assert [rule.precision for rule in read_table(Path("routes.json"))] == [precision] * 2
    trials = json.loads(Path("trials.json").read_text())["trials"]
    assert {(each["batch"], each["n"]) for each in trials} == {(256, 128), (3, 40)}


def test_the_package_knows_the_ranked_shapes_and_their_inputs():
    assert list(timing.RANKED_SHAPES) == [(spec["batch"], spec["n"]) for spec in BENCHMARKS]
    inputs, hard = timing.dense_inputs(2, 256), timing.hard_input(2, 256)
    assert len(inputs) == 50 and not inputs[0].equal(inputs[1])
    assert torch.linalg.eigvalsh(inputs[0][0])[[0, -1]].tolist() == pytest.approx([0.01, 4], rel=0.1)
    assert torch.linalg.eigvalsh(hard[0])[0].item() == pytest.approx(1e-3, rel=0.1)


def test_the_tuner_runs_from_a_wheel_with_no_clone_around(tmp_path):
    root, clone, site = Path(harness.__file__).parent, tmp_path / "clone", tmp_path / "site"
    shutil.copytree(root / "src/fastchol", clone / "src/fastchol", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(root / name, clone)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=clone, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    sources = [path.relative_to(clone / "src") for path in (clone / "src/fastchol").rglob("*.*")]
    assert [path for path in sources if not (site / path).exists()] == []
    environment = os.environ | {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "fastchol", "tune"]
    ended = subprocess.run(command, cwd=site, env=environment, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.splitlines()[-1]) == (2, f"fastchol: {NO_GPU}")


@pytest.mark.gpu
@pytest.mark.starts_python
def test_tune_writes_a_table_for_the_card_at_hand(tmp_path):
    arguments = ["tune", "--engine", "cuda", "--shapes", "64x24,3x200", "--no-torch", "--json", "trials.json"]
    subprocess.run([sys.executable, harness.__file__, *arguments], check=True, cwd=tmp_path)
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability())
    small, large = read_table(tmp_path / "routes.json")
    assert small.covers(architecture, "float32", "fast", 50, 20)
    assert large.covers(architecture, "float32", "fast", 4, 256)
    assert all(each["us"] > 0 for each in json.loads((tmp_path / "trials.json").read_text())["trials"])


def test_where_torch_wins_its_rule_goes_first_and_float64_has_one_precision():
    problems = [Problem(1, n, "float64") for n in (300, 3000)]
    winners = [tuner.Outcome(trial.Candidate(each, "cuda", {}), us=100) for each in problems]
    rules = tuner.make_rules(winners, H100, dict(zip(problems, (99, 90), strict=True)))
    assert [rule.engine for rule in rules] == ["cuda", "torch", "cuda"]
    routing = Routing(parse_table(format_table(rules), "the table"))
    assert [is_left_to_torch(Problem(1, n, "float64", "fast"), H100, routing) for n in (300, 3000)] == [False, True]


def test_a_float64_factor_is_held_to_its_own_accuracy():
    data = dense(2, 40).double()
    factor = torch.linalg.cholesky(data)
    trial.check(data, factor, "full")
    with pytest.raises(ArithmeticError):
        trial.check(data, factor.float().double(), "full")


@pytest.mark.alone
def test_a_float64_candidate_is_checked_and_timed():
    problem = Problem(4096, 24, "float64")
    (candidate,) = tuner.list_candidates(problem, trial.card_at_hand(), Routing(engine="cuda"), every=True)
    assert 0 < trial.measure(candidate) < trial.measure_torch(problem)
