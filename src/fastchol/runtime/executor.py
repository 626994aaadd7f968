"""Runs a plan. All that can be prepared is, so that a call is an allocation or two and the launches."""

import ctypes

import torch

from fastchol.runtime.device import Device, driver_result
from fastchol.runtime.plan import Address, Launch, Plan


class BoundLaunch:
    """A launch with its kernel loaded and its argument words in place."""

    def __init__(self, device: Device, launch: Launch) -> None:
        count = len(launch.arguments)
        self.words = (ctypes.c_uint64 * count)(*(0 if isinstance(a, Address) else a for a in launch.arguments))
        self.addresses = [(i, a.buffer.value, a.offset) for i, a in enumerate(launch.arguments) if isinstance(a, Address)]
        # A kernel that takes the words as one struct reads only the first of these pointers.
        self._pointers = (ctypes.c_void_p * count)(*(ctypes.addressof(self.words) + 8 * i for i in range(count)))
        self.parameters = ctypes.addressof(self._pointers)
        function = device.function(launch.kernel, launch.shared_bytes)
        self.shape = (function, launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes)


class Executor:
    """A plan bound to one GPU."""

    def __init__(self, device: Device, plan: Plan) -> None:
        self.device = device
        self.plan = plan
        self._launches = [BoundLaunch(device, launch) for launch in plan.launches]
        self._table = torch.tensor(plan.table, dtype=torch.int32, device=device.place) if plan.table else None
        self._context = int(device.context)

    def __call__(self, data: torch.Tensor, handle: int = 0) -> torch.Tensor:
        """The plan's result for contiguous `data`, in a new tensor. `handle` is where to launch; 0 is CUDA's default."""
        output = torch.empty_like(data)
        size = self.plan.workspace_bytes
        workspace = torch.empty(size, dtype=torch.uint8, device=self.device.place) if size else None
        self.run(data, output, workspace, handle)
        return output

    def run(self, data: torch.Tensor, output: torch.Tensor, workspace: torch.Tensor | None, handle: int = 0) -> None:
        """Launches the plan on memory that the caller provides."""
        device = self.device
        if int(device.driver.cuCtxGetCurrent()[1]) != self._context:
            with device.current():
                return self.run(data, output, workspace, handle)
        words = self.plan.control_words
        with device.lock:
            buffers = (
                data.data_ptr(),
                output.data_ptr(),
                0 if workspace is None else workspace.data_ptr(),
                device.control(handle, words).data_ptr() if words else 0,
                0 if self._table is None else self._table.data_ptr(),
            )
            for launch in self._launches:
                for index, buffer, offset in launch.addresses:
                    launch.words[index] = buffers[buffer] + offset
                driver_result(device.driver.cuLaunchKernel(*launch.shape, handle, launch.parameters, 0))
        return None
