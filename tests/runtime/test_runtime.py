"""The graph cache and the short launch path, which need no GPU to go wrong."""

import ctypes
import itertools
from types import SimpleNamespace

import pytest
import torch

from fastchol.runtime import executor
from fastchol.runtime.graphs import GRAPH_LIMIT, GraphCache
from fastchol.runtime.launch import BoundStep
from fastchol.runtime.plan import INPUT, OUTPUT, Address, Buffer, Launch, Layout, Plan

FOUR = (Layout(4, (), "float32"),)


class RecordingDriver:
    """Stands in for the driver's graph calls, and keeps the words that each live graph holds."""

    CUDA_KERNEL_NODE_PARAMS = SimpleNamespace

    def __init__(self, steps):
        self.steps, self.live, self.numbers = steps, {}, itertools.count(1)
        self.cuGraphCreate = lambda flags: (0, [])
        self.cuGraphDestroy = lambda graph: (0,)
        self.cuGraphExecDestroy = lambda number: (0, self.live.pop(number))

    def cuGraphAddKernelNode(self, graph, before, count, node):
        assert before == ([len(graph)] if graph else [])
        graph.append(list(self.steps[len(graph)].words))
        return 0, len(graph)

    def cuGraphInstantiate(self, graph, flags):
        self.live[number := next(self.numbers)] = graph
        return 0, number


@pytest.fixture
def graphs():
    launches = [Launch(None, 1, 32, 0, {"at": Address(buffer, 8), "n": 7}) for buffer in (Buffer.INPUT, Buffer.OUTPUT)]
    driver = RecordingDriver(tuple(BoundStep(Plan("two", (), FOUR, FOUR), launch, 1) for launch in launches))
    return driver, GraphCache(driver)


def test_a_graph_is_built_when_its_addresses_return(graphs):
    driver, cache = graphs
    assert cache.find(driver.steps, (100, 200, 0, 0)) is None
    graph = cache.find(driver.steps, (100, 200, 0, 0))
    assert graph is not None and driver.live == {1: [[108, 7], [208, 7]]}
    assert cache.find(driver.steps, (100, 200, 0, 0)) is graph
    assert cache.find(driver.steps, (100, 300, 0, 0)) is None


def test_the_graph_cache_is_bounded_and_can_be_emptied(graphs):
    driver, cache = graphs
    for address in range(6 * GRAPH_LIMIT):
        cache.find(driver.steps, (address // 2, 0, 0, 0))
    assert len(driver.live) == len(cache) == GRAPH_LIMIT
    cache.clear()
    assert not driver.live


@pytest.mark.parametrize(
    ("current", "status", "third", "short"),
    [(0, 0, 7, True), (1, 0, 7, False), (0, 400, 7, False), (0, 0, Address(Buffer.CONTROL), False)],
    ids=["plain", "another GPU is current", "the driver refuses", "more addresses"],
)
def test_the_short_path_launches_or_hands_over(monkeypatch, current, status, third, short):
    launched = []

    def launch(configuration, function, parameters, extra):
        words = ctypes.cast(parameters, ctypes.POINTER(ctypes.POINTER(ctypes.c_uint64)))
        launched.append([words[i][0] for i in range(3)])
        return status

    monkeypatch.setattr(executor, "current_gpu", lambda: current)
    monkeypatch.setattr(executor, "allocate_strided", lambda sizes, strides, dtype: torch.empty(sizes, dtype=dtype))
    monkeypatch.setattr(executor.Executor, "produce", lambda self, sources: sources)
    device = SimpleNamespace(index=0, launch_kernel=launch, function=lambda *_: 1)
    plan = Plan("one", (Launch(None, 1, 32, 0, {"input": INPUT, "output": OUTPUT, "third": third}),), FOUR, FOUR)
    produce = executor.Executor(device, plan).producer()
    first, second = produce(100), produce(200)
    if short:
        assert launched == [[100, first.data_ptr(), 7], [200, second.data_ptr(), 7]]
        assert first.data_ptr() != second.data_ptr()
    else:
        assert (first, second) == (100, 200)
