"""The further checks that tcgen05 kernels must pass before a table may name them: they have only run on an emulator."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from fastchol.runtime.compiler import CudaKernel
from fastchol.runtime.plan import Kernel, Plan

DIFFERENCE_LIMITS = {"fast": 5e-3, "full": 1e-4}  # some 30 times what two orders of summation differ by
FEWEST_REPEATS, MOST_REPEATS = 4, 400
REPEAT_SECONDS = 1.0

Function = Callable[..., torch.Tensor]


def with_delays(plan: Plan) -> Plan:
    """The same plan, with warps that stop at random wherever they hand something over."""

    def delayed(kernel: Kernel) -> Kernel:
        if isinstance(kernel, CudaKernel) and "debug.cuh" in kernel.sources:
            return replace(kernel, defines=(*kernel.defines, ("DELAYS", 1)))
        return kernel

    return replace(plan, launches=tuple(replace(each, kernel=delayed(each.kernel)) for each in plan.launches))


def vet(
    own: Function, delayed: Function, trusted: Function, inputs: Sequence[Sequence[torch.Tensor]], precision: str
) -> None:
    """Raises `ArithmeticError` unless `own` agrees with `trusted`, and it and `delayed` give the same bits every time.

    The `inputs` take turns, so that an operand which is read too early is another input's, and shows.
    """
    firsts = [own(*each) for each in inputs]
    for each, first in zip(inputs, firsts, strict=True):
        wanted = trusted(*each)
        difference = float(((first - wanted).norm(dim=(1, 2)) / wanted.norm(dim=(1, 2))).max())
        if not difference <= DIFFERENCE_LIMITS[precision]:
            raise ArithmeticError(f"the result differs by {difference:.1e} from that of the mma.sync products")
    for function, how in ((own, ""), (delayed, " with random delays")):
        deadline = time.monotonic() + REPEAT_SECONDS
        for repeat in range(MOST_REPEATS):
            if not function(*inputs[repeat % len(inputs)]).equal(firsts[repeat % len(inputs)]):
                raise ArithmeticError(f"a race: repeat {repeat + 1}{how} gave other bits than the first run")
            if repeat + 1 >= FEWEST_REPEATS and time.monotonic() > deadline:
                break
