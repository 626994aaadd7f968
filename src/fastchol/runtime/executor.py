"""Runs a plan. All that can be prepared is, so that a call is an allocation or two and one driver call.

The host sets the pace of the smallest shapes, and a first call finds the CPU's caches cold: there, every call into
torch or the driver costs microseconds.
"""

from collections.abc import Callable

import torch

from fastchol.runtime.device import Device
from fastchol.runtime.launch import BoundStep, pointer_argument
from fastchol.runtime.plan import Address, Buffer, Plan

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # sizes and strides, as plain tuples

# What torch.compile's own code allocates with: the caching allocator of the current GPU, without torch's dispatcher.
_allocate: Callable[..., torch.Tensor] = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


class Executor:
    """A plan bound to one GPU.

    `handle` is where the work is queued, 0 being CUDA's default. `captured` says that the caller is recording it into
    a graph of their own, which may then run at any time.
    """

    def __init__(self, device: Device, plan: Plan) -> None:
        self.device = device
        self.plan = plan
        self._steps = tuple(BoundStep(step, device.function(step.kernel, step.shared_bytes)) for step in plan.launches)
        self._graphed = len(plan.launches) > 1
        self._workspace = ((plan.workspace_bytes,), (1,), torch.uint8) if plan.workspace_bytes else None

    def __call__(self, data: torch.Tensor, handle: int = 0, captured: bool = False) -> torch.Tensor:
        """The plan's result for contiguous `data`, in a new tensor."""
        return self.produce(data.data_ptr(), (tuple(data.shape), data.stride(), data.dtype), handle, captured)

    def produce(self, source: int, layout: Layout, handle: int = 0, captured: bool = False) -> torch.Tensor:
        """The same for the input at the address `source`, which the caller keeps alive."""
        with self.device.lock:
            if self.device.is_current():
                output = _allocate(*layout)
                if self._workspace is None:
                    self._launch(source, output.data_ptr(), 0, handle, captured)
                else:
                    workspace = _allocate(*self._workspace)
                    self._launch(source, output.data_ptr(), workspace.data_ptr(), handle, captured)
                return output
        with self.device.current():
            return self.produce(source, layout, handle, captured)

    def producer(self, layout: Layout) -> Callable[[int], torch.Tensor]:
        """`produce` for one layout on CUDA's default handle, with a shorter path for a launch from input to output."""
        first, *others = self.plan.launches
        places = [(i, word) for i, word in enumerate(first.arguments) if isinstance(word, Address)]
        if others or places != [(0, Address(Buffer.INPUT)), (1, Address(Buffer.OUTPUT))]:
            return lambda source: self.produce(source, layout)
        bound = BoundStep(first, self._steps[0].function)  # its own, so the handle stays the default
        arguments = bound.point_at((0, 0, 0, 0))
        index, lock, launch = self.device.index, self.device.lock, self.device.launch_kernel
        current_index = torch._C._cuda_getDevice

        def produce(source: int) -> torch.Tensor:
            if current_index() == index:
                output, words = _allocate(*layout), bound.words
                with lock:
                    words[0], words[1] = source, output.data_ptr()
                    if not launch(*arguments):
                        return output
                del output
            # The driver refuses a kernel whose context is not the thread's. This sets it, or raises any other error.
            return self.produce(source, layout)

        return produce

    def run(
        self,
        data: torch.Tensor,
        output: torch.Tensor,
        workspace: torch.Tensor | None,
        handle: int = 0,
        captured: bool = False,
    ) -> None:
        """Launches the plan on memory that the caller provides."""
        with self.device.lock:
            if self.device.is_current():
                scratch = 0 if workspace is None else workspace.data_ptr()
                self._launch(data.data_ptr(), output.data_ptr(), scratch, handle, captured)
                return
        with self.device.current():
            self.run(data, output, workspace, handle, captured)

    def _launch(self, source: int, target: int, scratch: int, handle: int, captured: bool) -> None:
        device, words, control_at = self.device, self.plan.control_words, 0
        if words and captured:
            control = torch.zeros(words, dtype=torch.int32, device=device.place)
            control_at = control.data_ptr()
        elif words:
            control_at = device.control(handle, words)
        buffers = (source, target, scratch, control_at)
        if self._graphed and not captured and (graph := device.graphs.find(self._steps, buffers)) is not None:
            if status := device.launch_graph(graph, pointer_argument(handle) if handle else None):
                device.fail(status)
            return
        try:
            for bound in self._steps:
                if status := device.launch_kernel(*bound.point_at(buffers, handle)):
                    device.fail(status)
        except BaseException:
            device.release()  # a plan cut short leaves its control words dirty
            raise
