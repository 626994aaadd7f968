"""Runs a plan. All that can be prepared is, so that a call is an allocation or two and one driver call.

The host sets the pace of the smallest shapes, and a first call finds the CPU's caches cold: there, every call into
torch or the driver costs microseconds.
"""

from collections.abc import Callable, Sequence

import torch

from fastchol.runtime.device import Device
from fastchol.runtime.launch import BoundStep, Buffers, pointer_argument
from fastchol.runtime.plan import INPUT, OUTPUT, Address, Plan

Allocation = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # sizes and strides, as plain tuples

# What torch.compile's own code allocates with: the caching allocator of the current GPU, without torch's dispatcher.
_allocate: Callable[..., torch.Tensor] = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


class Executor:
    """A plan bound to one GPU. Inputs must have the plan's layouts.

    `queue` is where the work goes, 0 being CUDA's default. `captured` says that the caller is recording it into a
    graph of their own, which may then run at any time.
    """

    def __init__(self, device: Device, plan: Plan) -> None:
        self.device = device
        self.plan = plan
        self._steps = tuple(BoundStep(plan, s, device.function(s.kernel, s.shared_bytes)) for s in plan.launches)
        self._graphed = len(plan.launches) > 1
        self._workspace = ((plan.workspace_bytes,), (1,), torch.uint8) if plan.workspace_bytes else None
        self._allocations: dict[tuple[int, ...] | None, list[Allocation]] = {}

    def __call__(self, *inputs: torch.Tensor) -> torch.Tensor:
        """The plan's first output, in a new tensor."""
        return self.produce([tensor.data_ptr() for tensor in inputs])[0]

    def _outputs(self, batch_shape: tuple[int, ...] | None) -> list[Allocation]:
        made = [(*each.sizes_and_strides(batch_shape), getattr(torch, each.dtype)) for each in self.plan.outputs]
        return self._allocations.setdefault(batch_shape, made)

    def produce(
        self, sources: Sequence[int], batch_shape: tuple[int, ...] | None = None, queue: int = 0, captured: bool = False
    ) -> list[torch.Tensor]:
        """Every output, for the inputs at the addresses `sources`, which the caller keeps alive."""
        with self.device.lock:
            if self.device.is_current():
                outputs, addresses = [], [*sources]
                for allocation in self._allocations.get(batch_shape) or self._outputs(batch_shape):
                    outputs.append(output := _allocate(*allocation))
                    addresses.append(output.data_ptr())
                if self._workspace is None:
                    self._launch((*addresses, 0), queue, captured)
                else:
                    workspace = _allocate(*self._workspace)
                    self._launch((*addresses, workspace.data_ptr()), queue, captured)
                return outputs
        with self.device.current():
            return self.produce(sources, batch_shape, queue, captured)

    def producer(self) -> Callable[[int], torch.Tensor]:
        """`produce` for one input and one output on CUDA's default queue, with a shorter path for a lone launch."""
        first, *others = self.plan.launches
        places = [(i, word) for i, word in enumerate(first.arguments.values()) if isinstance(word, Address)]
        if others or places != [(0, INPUT), (1, OUTPUT)]:
            return lambda source: self.produce((source,))[0]
        bound = BoundStep(self.plan, first, self._steps[0].function)  # its own, so the queue stays the default
        arguments, (allocation,) = bound.point_at((0, 0, 0, 0)), self._outputs(None)
        index, lock, launch = self.device.index, self.device.lock, self.device.launch_kernel
        current_index = torch._C._cuda_getDevice

        def produce(source: int) -> torch.Tensor:
            if current_index() == index:
                output, words = _allocate(*allocation), bound.words
                with lock:
                    words[0], words[1] = source, output.data_ptr()
                    if not launch(*arguments):
                        return output
                del output
            # The driver refuses a kernel whose context is not the thread's. This sets it, or raises any other error.
            return self.produce((source,))[0]

        return produce

    def run(self, *tensors: torch.Tensor | None, queue: int = 0, captured: bool = False) -> None:
        """Launches the plan on memory that the caller provides: its inputs, its outputs, then its workspace or None."""
        with self.device.lock:
            if self.device.is_current():
                self._launch(tuple(0 if tensor is None else tensor.data_ptr() for tensor in tensors), queue, captured)
                return
        with self.device.current():
            self.run(*tensors, queue=queue, captured=captured)

    def _launch(self, addresses: Buffers, queue: int, captured: bool) -> None:
        device, words, control_at = self.device, self.plan.control_words, 0
        if words and captured:
            control = torch.zeros(words, dtype=torch.int32, device=device.place)
            control_at = control.data_ptr()
        elif words:
            control_at = device.control(queue, words)
        buffers = (*addresses, control_at)
        if self._graphed and not captured and (graph := device.graphs.find(self._steps, buffers)) is not None:
            if status := device.launch_graph(graph, pointer_argument(queue) if queue else None):
                device.fail(status)
            return
        try:
            for bound in self._steps:
                if status := device.launch_kernel(*bound.point_at(buffers, queue)):
                    device.fail(status)
        except BaseException:
            device.release()  # a plan cut short leaves its control words dirty
            raise
