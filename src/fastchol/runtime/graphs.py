"""CUDA graphs for plans of several launches, cached by the addresses that they hold."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from fastchol.runtime.launch import BoundStep, Buffers, driver_result

GRAPH_LIMIT = 256


class GraphCache:
    """The most recently used graphs of one GPU. It holds addresses, never tensors."""

    def __init__(self, driver: Any) -> None:
        self._driver = driver
        self._graphs: OrderedDict[tuple[Sequence[BoundStep], Buffers], Any] = OrderedDict()

    def __len__(self) -> int:
        return sum(graph is not None for graph in self._graphs.values())

    def find(self, steps: tuple[BoundStep, ...], buffers: Buffers) -> Any:
        """The graph of `steps` on `buffers`, or None the first time: addresses that never return cost no graph."""
        key = (steps, buffers)
        if key not in self._graphs:
            self._graphs[key] = None
            self._trim(GRAPH_LIMIT)
            return None
        self._graphs.move_to_end(key)
        if self._graphs[key] is None:
            self._graphs[key] = self._build(steps, buffers)
        return self._graphs[key]

    def clear(self) -> None:
        """Destroys every graph. The driver lets one that is running finish."""
        self._trim(0)

    def _trim(self, limit: int) -> None:
        while len(self._graphs) > limit:
            _, graph = self._graphs.popitem(last=False)
            if graph is not None:
                driver_result(self._driver.cuGraphExecDestroy(graph))

    def _build(self, steps: Sequence[BoundStep], buffers: Buffers) -> Any:
        """A linear chain, built node by node, since work on CUDA's default handle cannot be captured."""
        driver = self._driver
        graph = driver_result(driver.cuGraphCreate(0))
        try:
            previous: list[Any] = []
            for bound in steps:
                bound.point_at(buffers)
                node = driver.CUDA_KERNEL_NODE_PARAMS()
                node.func, node.gridDimX, node.gridDimY, node.gridDimZ = bound.shape[:4]
                node.blockDimX, node.blockDimY, node.blockDimZ, node.sharedMemBytes = bound.shape[4:]
                node.kernelParams = bound.parameters
                previous = [driver_result(driver.cuGraphAddKernelNode(graph, previous, len(previous), node))]
            return driver_result(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver_result(driver.cuGraphDestroy(graph))
