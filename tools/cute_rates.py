"""Time the CuTe engine's candidates on one large matrix, and its updates against Triton's and cuBLAS.

All three do the same panels. A rate counts only the useful flops, those of the lower trapezoids. cuBLAS multiplies
whole rectangles, and is spared reading the input.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "src"))

from fastchol.engines.base import Problem
from fastchol.engines.cute.engine import CuteEngine, CuteKernel
from fastchol.engines.panels import Update
from fastchol.engines.triton.update import update_launch, update_scratch_bytes
from fastchol.runtime.device import Device, open_device
from fastchol.runtime.executor import Executor
from fastchol.runtime.plan import Address, Launch, Plan

EVENT: Any = torch.cuda.Event  # untyped


def microseconds(work: Callable[[], object]) -> float:
    """The median of three runs after two warm-ups. A pause before each keeps the card from its power limit."""
    times = []
    for _ in range(5):
        start, end = (EVENT(enable_timing=True) for _ in range(2))
        time.sleep(0.03)
        torch.empty(1 << 32, dtype=torch.uint8, device="cuda").zero_()  # flushes L2, and lets the host get ahead
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    return float(statistics.median(times[2:]))


def dense_matrix(n: int) -> torch.Tensor:
    """Like the leaderboard's input, from a quicker product."""
    x = torch.randn(n, n, device="cuda", dtype=torch.float16, generator=torch.Generator("cuda").manual_seed(n))
    data = torch.mm(x, x.T, out_dtype=torch.float32).div_(n)
    data.diagonal().add_(0.01)
    return data[None]


def measure(device: Device, plan: Plan, data: torch.Tensor) -> str:
    """One row of the table."""
    n, parts, card = data.shape[-1], 2 if plan.name.endswith("full") else 1, device.card
    output = torch.empty_like(data)
    workspace = data.new_empty(plan.workspace_bytes + update_scratch_bytes(card), dtype=torch.uint8)

    def time_of(launches: Sequence[Launch]) -> float:
        executor = Executor(device, replace(plan, launches=tuple(launches)))
        return microseconds(lambda: executor.run(data, output, workspace))

    updates = [step for step in plan.launches if isinstance(step.kernel, CuteKernel)]
    panels = [[word for word in update.arguments.values() if isinstance(word, int)][2:4] for update in updates]
    operands = updates[0].arguments["operands"]
    assert isinstance(operands, Address)
    total = time_of(plan.launches)  # leaves the operands in the workspace
    times = {
        "CuTe": time_of(updates),
        "Triton": time_of([update_launch(Update(1, n, a, b, n, parts, operands, True), card) for a, b in panels]),
    }
    if parts == 1:
        p = workspace[operands.offset :][: 2 * n * n].view(torch.float16).view(n, n)
        times["cuBLAS"] = microseconds(
            lambda: [torch.mm(p[a:, :a], p[a:b, :a].T, out_dtype=torch.float32) for a, b in panels]
        )
    flops = sum(first * (end - first) * (2 * n - first - end + 1) for first, end in panels)
    rates = ", ".join(f"{name} {flops / us / 1e6:4.0f}" for name, us in times.items())
    return f"{total:8.0f} us, updates {times['CuTe']:8.0f} us; TFLOP/s: {rates}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[8192, 16384, 32768], help="multiples of 256")
    parser.add_argument("--precision", choices=("fast", "full"), default="fast")
    args = parser.parse_args(argv)
    if any(n <= 0 or n % 256 for n in args.sizes):
        parser.error("sizes must be positive multiples of 256")
    engine = CuteEngine()
    if not torch.cuda.is_available() or not engine.candidates(Problem(1, 256), open_device(0).card):
        parser.error("needs a Hopper or Blackwell GPU")
    device = open_device(0)
    print(torch.cuda.get_device_name(0))
    for n in args.sizes:
        problem, data = Problem(1, n, precision=args.precision), dense_matrix(n)
        for options in engine.candidates(problem, device.card):
            label = f"n {n:5}, {'fitted up to' if options.get('fitted') else 'even':>12} {options['width']:4}"
            print(f"{label}: {measure(device, engine.plan(problem, device.card, options), data)}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
