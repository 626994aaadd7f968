"""Times `fastchol.cholesky_ex` against torch's on the ranked shapes and on one 32x32 matrix, and prints Markdown."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "src")]

import fastchol  # noqa: E402
from eval import Budget, benchmark_inputs, time_kernel  # noqa: E402
from reference import generate_input  # noqa: E402
from task import BENCHMARKS  # noqa: E402

Factor = Callable[[torch.Tensor], Any]
BUDGET = Budget(rounds=200, summed_seconds=10, wall_seconds=0.1)


def ranked_shapes() -> None:
    """The leaderboard's timing, cut short."""
    functions: list[Factor] = [torch.linalg.cholesky_ex, fastchol.cholesky_ex]
    functions.append(partial(fastchol.cholesky_ex, precision="fast"))
    print("| shape | torch, µs | full, µs | fast, µs |\n|---|--:|--:|--:|")
    rows = []
    for spec in reversed(BENCHMARKS):
        inputs = benchmark_inputs(spec)
        if any(function(inputs[0]).info.any() for function in functions[1:]):
            raise RuntimeError(f"a factorization failed on {spec}")
        rows.append([time_kernel(function, inputs, BUDGET).mean / 1e3 for function in functions])
        print(f"| {spec['batch']}×{spec['n']} |", *(f"{us:.0f} |" for us in rows[-1]))
    print("| geometric mean |", *(f"{statistics.geometric_mean(column):.0f} |" for column in zip(*rows, strict=True)))


def wall_us(function: Factor, data: torch.Tensor, calls: int) -> float:
    """The time for each of `calls` calls in a row, until the GPU has finished them."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(calls):
        function(data)
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - began) / calls


def one_small_matrix() -> None:
    """Medians of rounds in which the two libraries take turns."""
    data = generate_input(1, 32, 2, 0)[0]
    print("\n| one 32×32 matrix | torch, µs | fastchol, µs |\n|---|--:|--:|")
    for label, name, argument, calls in [
        ("`cholesky_ex`, then waiting for it", "cholesky_ex", data, 1),
        ("`cholesky_ex`, 50 in a row", "cholesky_ex", data, 50),
        ("`cholesky`", "cholesky", data, 50),
        ("`cholesky_ex` with `requires_grad`, 50 in a row", "cholesky_ex", data.clone().requires_grad_(), 50),
    ]:
        pair = [getattr(library, name) for library in (torch.linalg, fastchol)]
        rounds = [[wall_us(function, argument, calls) for function in pair] for _ in range(1000 // calls)]
        print(f"| {label} |", *(f"{statistics.median(column):.0f} |" for column in zip(*rounds, strict=True)))


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("time_api.py needs an NVIDIA GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    ranked_shapes()
    one_small_matrix()
