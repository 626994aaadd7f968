"""The dataflow schedule: the kernel's own ticket order, and a model of blocks working through it."""

import random
from collections import deque
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from emulator import emulate
from fastchol.engines.base import Problem
from fastchol.engines.cuda.engine import dataflow_from
from fastchol.engines.cuda.plans import Dataflow
from fastchol.runtime.plan import Plan
from matrices import H100


def tickets(dataflow, panel=None):
    launch = dataflow.launch(panel)
    sources = {**launch.kernel.sources, "tickets.cu": Path(__file__).with_name("tickets.cu").read_text()}
    defines = (("REDO", 0), ("PANELS", 1), ("EXPRESS", 0))
    kernel = replace(launch.kernel, entry="list_tickets", file="tickets.cu", defines=defines, sources=sources)
    plan = Plan("tickets", (replace(launch, kernel=kernel, blocks=1, threads=32),), 0, dataflow.control_words)
    listed = emulate(plan, torch.zeros(dataflow.tickets(*(panel or (0, dataflow.tiles))), 3))
    return [tuple(entry) for entry in listed.int().tolist()]


def needs(task, first=0):
    """The tiles that a tile waits for. Those wait in turn for the rest of what it reads."""
    matrix, row, column = task
    left = {(matrix, row, column - 1), (matrix, column, column - 1)} if column > first else set()
    return left | {(matrix, column, column)} - {task}


def finishes(order, resident, seed):
    """Blocks act in any order. Each may hold its next ticket while it waits with its current one."""
    rng, waiting, done = random.Random(seed), deque(order), set()
    blocks = [deque() for _ in range(resident)]
    while True:
        able = [b for b in blocks if (waiting and len(b) < 2) or (b and needs(b[0]) <= done)]
        if not able:
            return len(done) == len(order)
        for block in rng.sample(able, (len(able) + 1) // 2):
            if waiting and len(block) < 2:
                block.append(waiting.popleft())
            elif block and needs(block[0]) <= done:
                done.add(block.popleft())


@pytest.mark.parametrize(("batch", "n"), [(1, 4096), (640, 512), (60, 1024), (1, 16384)])
def test_any_number_of_resident_blocks_finishes(batch, n):
    order = tickets(dataflow_from(Problem(batch, n), H100, {}))
    for resident in (1, 2, 3, 4, 5, 8, 33, 131, 132, 148, 300):
        assert finishes(order, resident, seed=resident)


def test_the_model_can_see_a_deadlock():
    assert not finishes(tickets(Dataflow(Problem(1, 1024), H100))[::-1], 2, seed=0)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 7), st.integers(1, 24), st.integers(1, 8), st.integers(1, 5), st.data())
def test_tickets_name_every_tile_once_and_after_those_it_reads(batch, tiles, group, band, data):
    first = data.draw(st.integers(0, tiles - 1))
    end = data.draw(st.integers(first + 1, tiles))
    seen = set()
    for task in tickets(Dataflow(Problem(batch, 128 * tiles - 5), H100, group=group, band=band), (first, end)):
        assert task not in seen and needs(task, first) <= seen
        seen.add(task)
    assert seen == {(m, r, c) for m in range(batch) for c in range(first, end) for r in range(c, tiles)}


def test_the_order_holds_at_the_largest_n():
    order = tickets(Dataflow(Problem(1, 1 << 18), H100, band=3), (0, 7))
    assert sorted(order) == [(0, r, c) for r in range(2048) for c in range(min(7, r + 1))]
