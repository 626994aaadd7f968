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
from fastchol.engines.cuda.cholesky.dataflow import Dataflow, dataflow_from
from fastchol.runtime.plan import Layout, Plan
from matrices import H100


def tickets(dataflow, panel=None):
    launch = dataflow.launch(panel)
    sources = {**launch.kernel.sources, "tickets.cu": Path(__file__).with_name("tickets.cu").read_text()}
    alike = Dataflow(Problem(1, 1024), H100, fast=True, tall=dataflow.tall, abreast=dataflow.abreast)
    defines = alike.launch((0, 1)).kernel.defines
    kernel = replace(launch.kernel, entry="list_tickets", file="tickets.cu", defines=defines, sources=sources)
    table = (Layout(dataflow.problem.batch * dataflow.tickets(*(panel or (0, dataflow.tiles))), (5,), "float32"),)
    launches = (replace(launch, kernel=kernel, blocks=1, threads=32),)
    listed = emulate(Plan("tickets", launches, table, table, 0, dataflow.control_words), torch.zeros(table[0].batch, 5))
    return [tuple(entry) for entry in listed[listed[:, 0].isfinite()].int().tolist()]


def tiles_of(task):
    matrix, row, column, height, width = task
    return {(matrix, row + h, column + w) for h in range(height) for w in range(width)}


def needs(task, first=0):
    """The tiles that a task waits for. Those wait in turn for the rest of what it reads."""
    waits = set()
    for matrix, row, column in tiles_of(task):
        waits |= {(matrix, column, column), *((matrix, r, column - 1) for r in (row, column) if column > first)}
    return waits - tiles_of(task)


def finishes(order, resident, seed):
    """Blocks act in any order. Each may hold its next ticket while it waits with its current one."""
    rng, waiting, done = random.Random(seed), deque(order), set()
    blocks = [deque() for _ in range(resident)]
    while True:
        able = [b for b in blocks if (waiting and len(b) < 2) or (b and needs(b[0]) <= done)]
        if not able:
            return not waiting and not any(blocks)
        for block in rng.sample(able, (len(able) + 1) // 2):
            if waiting and len(block) < 2:
                block.append(waiting.popleft())
            elif block and needs(block[0]) <= done:
                done |= tiles_of(block.popleft())


@pytest.mark.parametrize(("batch", "n"), [(1, 4096), (640, 512), (60, 1024), (16, 2048), (1, 16384)])
def test_any_number_of_resident_blocks_finishes(batch, n):
    order = tickets(dataflow_from(Problem(batch, n, precision="fast"), H100, {}))
    for resident in (1, 2, 3, 4, 5, 8, 33, 131, 132, 148, 300):
        assert finishes(order, resident, seed=resident)


def test_the_model_can_see_a_deadlock():
    assert not finishes(tickets(Dataflow(Problem(1, 1024), H100))[::-1], 2, seed=0)


@settings(max_examples=90, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 7), st.integers(1, 24), st.integers(1, 8), st.integers(1, 5), st.data())
def test_tickets_name_every_tile_once_and_after_those_it_reads(batch, tiles, group, band, data):
    first = data.draw(st.integers(0, tiles - 1))
    end = data.draw(st.integers(first + 1, tiles))
    pairs = data.draw(st.sampled_from([{}, {"tall": True}, {"tall": True, "abreast": True}]))
    dataflow = Dataflow(Problem(batch, 128 * tiles - 5), H100, fast=True, group=group, band=band, **pairs)
    seen = set()
    for task in tickets(dataflow, (first, end)):
        _, row, column, height, width = task
        assert not tiles_of(task) & seen and needs(task, first) <= seen
        assert height * width == 1 or row > column + width, "a task on the pivot chain has two tiles"
        seen |= tiles_of(task)
    assert seen == {(m, r, c) for m in range(batch) for c in range(first, end) for r in range(c, tiles)}


def test_the_order_holds_at_the_largest_n():
    order = tickets(Dataflow(Problem(1, 1 << 18), H100, fast=True, band=3, tall=True), (0, 7))
    assert sorted(tile for task in order for tile in tiles_of(task)) == [
        (0, r, c) for r in range(2048) for c in range(min(7, r + 1))
    ]


@pytest.mark.parametrize(("abreast", "pair"), [(0, [2, 1]), (1, [1, 2])])
def test_the_last_columns_of_a_large_matrix_have_only_single_tiles(abreast, pair):
    dataflow = dataflow_from(Problem(1, 8192, precision="fast"), H100, {"abreast": abreast})
    order = tickets(dataflow)
    assert sorted(tile for task in order for tile in tiles_of(task)) == [
        (0, row, column) for row in range(64) for column in range(row + 1)
    ]
    assert 40 < max(column for _, _, column, *shape in order if shape == pair) < 56
