"""Runs a plan. All that can be prepared is, so that a call is an allocation or two and one driver call."""

import torch

from fastchol.runtime.device import Device
from fastchol.runtime.launch import BoundStep, driver_result
from fastchol.runtime.plan import Plan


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
        self._context = int(device.context)

    def __call__(self, data: torch.Tensor, handle: int = 0, captured: bool = False) -> torch.Tensor:
        """The plan's result for contiguous `data`, in a new tensor."""
        output = torch.empty_like(data)
        size = self.plan.workspace_bytes
        self.run(data, output, data.new_empty(size, dtype=torch.uint8) if size else None, handle, captured)
        return output

    def run(
        self,
        data: torch.Tensor,
        output: torch.Tensor,
        workspace: torch.Tensor | None,
        handle: int = 0,
        captured: bool = False,
    ) -> None:
        """Launches the plan on memory that the caller provides."""
        device, words = self.device, self.plan.control_words
        driver = device.driver
        if int(driver.cuCtxGetCurrent()[1]) != self._context:
            with device.current():
                self.run(data, output, workspace, handle, captured)
            return
        with device.lock:
            control = None
            if words:
                control = data.new_zeros(words, dtype=torch.int32) if captured else device.control(handle, words)
            buffers = (
                data.data_ptr(),
                output.data_ptr(),
                0 if workspace is None else workspace.data_ptr(),
                0 if control is None else control.data_ptr(),
            )
            if self._graphed and not captured and (graph := device.graphs.find(self._steps, buffers)) is not None:
                driver_result(driver.cuGraphLaunch(graph, handle))
                return
            try:
                for bound in self._steps:
                    bound.point_at(buffers)
                    driver_result(driver.cuLaunchKernel(*bound.shape, handle, bound.parameters, 0))
            except BaseException:
                device.release()  # a plan cut short leaves its control words dirty
                raise
