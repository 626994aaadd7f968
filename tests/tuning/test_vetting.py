"""What stands between the tcgen05 kernels and a route, and the table that later runs pick up."""

import itertools
from dataclasses import replace

import pytest
import torch

from fastchol import dispatch
from fastchol.__main__ import main
from fastchol.dispatch import OPERATIONS, Routing, choose_plan
from fastchol.engines.base import Problem
from fastchol.routes.table import TableError, read_table
from fastchol.tuning import trial, tuner, vetting
from fastchol.tuning.worker import Worker, WorkerError
from matrices import B200, B300, H100, dense

SOLVE = Problem(4, 1024, operation="cholesky_solve", right_hand_sides=1024)


def is_issued(plan):
    return any(dict(getattr(each.kernel, "defines", ())).get("TENSOR_MEMORY") for each in plan.launches)


@pytest.mark.parametrize("card", [B200, B300], ids=["B200", "B300"])
def test_no_default_route_has_the_kernels_that_never_ran(card):
    for operation, n, precision in itertools.product(OPERATIONS, (300, 4096, 32768), ("fast", "full")):
        problem = Problem(1, n, precision=precision, operation=operation, right_hand_sides=n)
        route = dispatch.find_route(problem, card, Routing())
        assert route is None or not is_issued(route.plan), problem


def off_once(call):
    """A factorization whose one call of that number gets one bit wrong."""
    calls = itertools.count(1)

    def factor(data):
        result = torch.linalg.cholesky(data)
        result[0, 5, 2] = result[0, 5, 2].nextafter(torch.tensor(9.0)) if next(calls) == call else result[0, 5, 2]
        return result

    return factor


@pytest.mark.parametrize(
    ("own", "delayed", "message"),
    [
        (lambda data: torch.linalg.cholesky(data) * 1.001, torch.linalg.cholesky, "differs by 1.0e-03"),
        (lambda data: data * torch.nan, torch.linalg.cholesky, "differs by nan"),
        (off_once(6), torch.linalg.cholesky, "a race: repeat 4 gave"),
        (torch.linalg.cholesky, off_once(3), "a race: repeat 3 with random delays"),
    ],
)
def test_a_wrong_or_unsteady_kernel_is_refused(own, delayed, message):
    inputs = [[dense(2, 8, seed)] for seed in range(2)]
    vetting.vet(off_once(0), off_once(0), torch.linalg.cholesky, inputs, "full")
    with pytest.raises(ArithmeticError, match=message):
        vetting.vet(own, delayed, torch.linalg.cholesky, inputs, "full")


@pytest.fixture
def scripted(monkeypatch, tmp_path):
    """A B200 on which tcgen05 always wins, but fails for each n in the set that this returns."""
    failing = set()

    class ScriptedWorker(Worker):
        def call(self, function, subject, *rest):
            if function is trial.measure and subject.needs_vetting and subject.problem.n in failing:
                assert failing != {0, subject.problem.n}, "a second candidate was tried after one had failed"
                failing.add(0)
                raise WorkerError("a race")
            return 10.0 if function is trial.measure and subject.needs_vetting else 50.0

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    monkeypatch.setattr(tuner, "Worker", ScriptedWorker)
    monkeypatch.setattr(tuner, "card_at_hand", lambda: B200)
    monkeypatch.setenv("FASTCHOL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("FASTCHOL_ENGINE", "cuda")
    monkeypatch.chdir(tmp_path)
    return failing


def tune(*arguments):
    code = main(["tune", "--no-torch", *arguments])
    dispatch._routing_from.cache_clear()  # as in a later run
    return code


def test_later_runs_on_that_card_take_the_saved_routes(scripted):
    fast, full = Problem(4, 1024, precision="fast"), Problem(4, 1000)
    assert tune("--shapes", "4x1024") == 0
    assert not is_issued(choose_plan(full, B200))
    for precision in ("full", "fast", "fast"):
        assert tune("--shapes", "4x1024", "--precision", precision, "--save") == 0
    assert [choose_plan(each, B200).name for each in (fast, full)] == ["dataflow/tcgen05/fast", "dataflow/tcgen05/full"]
    assert is_issued(choose_plan(SOLVE, B200))
    assert choose_plan(replace(SOLVE, right_hand_sides=1), B200).name == "cholesky_solve/vectors"
    assert not any(is_issued(choose_plan(each, card)) for each in (full, SOLVE) for card in (B300, H100))
    assert not is_issued(choose_plan(replace(full, n=4096), B200))
    assert len(read_table(dispatch.saved_table("sm_100"))) == 2 + 5  # the second fast rule has replaced the first


def test_one_failure_keeps_every_tcgen05_candidate_out_of_the_table(scripted):
    assert tune("--shapes", "4x1024,2x2048", "--save") == 0
    scripted.add(2048)
    assert tune("--shapes", "4x1024,2x2048", "--save") == 112
    assert not any(rule.options.get("tensor_memory") for rule in read_table(dispatch.saved_table("sm_100")))


def test_a_table_that_cannot_be_saved_or_read_is_named(scripted, tmp_path, monkeypatch, capsys):
    assert tune("--shapes", "4x1024", "--save") == 0
    dispatch.saved_table("sm_100").write_text("{")
    with pytest.raises(TableError, match=r"sm_100\.json is not valid JSON"):
        choose_plan(Problem(1, 8), B200)
    monkeypatch.setenv("FASTCHOL_CACHE_DIR", str(tmp_path / "routes.json"))
    assert tune("--shapes", "4x1024", "--save") == 2
    assert "routes.json/routes/sm_100.json" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (Problem(4, 1024, precision="fast"), {"family": "dataflow"}),
        (Problem(4, 1024), {"family": "dataflow"}),
        (SOLVE, {}),
    ],
    ids=["fast", "full", "solve"],
)
def test_the_card_at_hand_passes_the_vetting(problem, options):
    """Only Blackwell heeds the option. Any other card shows that the checks pass a kernel that is right."""
    assert trial.measure(trial.Candidate(problem, "cuda", {**options, "tensor_memory": 1})) > 0
