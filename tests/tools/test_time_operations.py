"""The race against torch, with the CPU in place of a GPU."""

import itertools

import pytest
import torch

import time_operations
from figures import of_operations


@pytest.fixture(autouse=True)
def a_made_up_clock(monkeypatch):
    """Each round takes longer than the one before it."""
    ticks = itertools.count(1000, 10)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(time_operations, "time_round", lambda calls: (next(ticks), calls[0]()))


@pytest.mark.parametrize("name", time_operations.CONTESTS)
def test_every_way_computes_the_same(name):
    contest, tensors = time_operations.CONTESTS[name], time_operations.make_inputs(20, 5, torch.float32)
    for label, way in contest.torchs.items():
        row = time_operations.race(contest._replace(torchs={label: way}), tensors)
        assert row["agrees"] and row["torch_way"] == label and row["us"] < row["torch_us"]


def test_a_small_batch_also_races_loops_and_a_wrong_result_shows():
    contest, tensors = time_operations.CONTESTS["inverse"], time_operations.make_inputs(2, 5, torch.float32)
    row = time_operations.race(contest._replace(ours=time_operations.direct(torch.clone)), tensors)
    assert row["torch_way"].endswith("in a loop") and not row["agrees"]


def test_a_way_that_is_slower_on_a_part_never_gets_the_whole_batch(monkeypatch):
    seen = []
    monkeypatch.setattr(time_operations, "time_round", lambda calls: (100 + 10 * sum(seen), calls[0]()))
    contest = time_operations.CONTESTS["inverse"]
    ways = {"quick": contest.ours, "slow": lambda L: seen.append(len(L)) or L.clone}
    row = time_operations.race(contest._replace(torchs=ways), time_operations.make_inputs(5000, 2, torch.float32))
    assert seen == [128] and row["torch_way"] == "quick" and row["agrees"]


def test_the_table_pools_the_speed_ups():
    rows = [
        {"batch": 1, "n": n} | {name: {"us": 10, "torch_us": 10 * n} for name in time_operations.CONTESTS}
        for n in (2, 8)
    ]
    *_, last, mean, least = of_operations(rows).splitlines()
    assert "10.0 (8.0×)" in last and mean.count("4.0×") == least.count("2.0×") == 5


def test_every_layout_gives_the_same_factor():
    layouts = time_operations.time_layouts(time_operations.make_inputs(3, 5, torch.float32))
    assert [each["agrees"] for each in layouts.values()] == [True] * 4


def test_a_second_turn_keeps_each_librarys_best_time():
    first, second = (time_operations.race_all(3, 5, torch.float32) for _ in range(2))
    second["inverse"].update(torch_us=1, torch_way="quick", agrees=False)
    second["layouts"]["column-major in"]["us"], before = 2, first["inverse"]["us"]
    time_operations.keep_best(first, second)
    assert first["inverse"] == {"us": before, "torch_us": 1, "torch_way": "quick", "agrees": False}
    assert first["layouts"]["column-major in"] == {"us": 2, "agrees": True}
