"""Time submission.py away from the ranked inputs: other sizes, ill-conditioned batches and new pointers.

It also times torch in a Python loop, which beats its batched call on a few large matrices.

Times are medians of rounds that are timed the leaderboard's way. The exit code says whether every limit was kept.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "src")]

from eval import benchmark_inputs, load_submission, time_round  # noqa: E402
from fastchol.engines.cuda.cholesky.dataflow import FAST_FROM  # noqa: E402
from fastchol.tuning.outputs import check_outputs  # noqa: E402
from fastchol.tuning.timing import RANKED_SHAPES, dense_inputs  # noqa: E402
from reference import ref_kernel  # noqa: E402
from task import Kernel, TestSpec  # noqa: E402

SIZES = (8, 24, 33, 48, 100, 127, 200, 384, 1001, 1500, 2047, 3000, 6000)
GRAPHED_SHAPES = ((32, 1024), (8, 2048), (1, 8192), (1, 32768))
LONGEST_LOOP = 16  # on larger batches the batched call is far ahead

Row = dict[str, Any]


def median_us(kernel: Kernel, inputs: Sequence[torch.Tensor], rounds: int = 9, unreported: int = 3) -> float:
    times = [time_round(kernel, inputs, []) for _ in range(unreported + rounds)]
    return round(statistics.median(times[unreported:]) / 1000, 1)


def in_full_precision(batch: int, n: int) -> Kernel:
    facts = (torch.cuda.current_device(), batch, n, torch.float32, "full", True)
    executor: Kernel = sys.modules["submission"].executor_for(*facts)
    return executor


def size_row(kernel: Kernel, batch: int, n: int) -> Row:
    """As fast as torch, and at most 15% slower than the next power of two, or 30% for odd n.

    A size too small for fast precision is compared with that power in full precision too.
    """
    inputs = dense_inputs(batch, n)
    us, torch_us = median_us(kernel, inputs), median_us(ref_kernel, inputs, 3, 1)
    power = 1 << (n - 1).bit_length()
    of_power = in_full_precision(batch, power) if n < FAST_FROM <= power else kernel
    power_us = median_us(of_power, dense_inputs(batch, power)) if power > n else us
    passed = us <= torch_us and us <= power_us * (1.3 if n % 2 else 1.15)
    return {"batch": batch, "n": n, "us": us, "next_power_us": power_us, "torch_us": torch_us, "passed": passed}


def hard_row(kernel: Kernel, batch: int, n: int) -> Row:
    """Faster than torch although the guard has every matrix redone. Full precision alone is timed beside it."""
    inputs = benchmark_inputs(TestSpec(batch=batch, n=n, cond=3, seed=n, case="lowrank"))
    us, torch_us = median_us(kernel, inputs, 3), median_us(ref_kernel, inputs, 1, 1)
    passed = us < torch_us and bool(kernel(inputs[0]).isfinite().all())
    full_us = median_us(in_full_precision(batch, n), inputs, 3)
    return {"batch": batch, "n": n, "us": us, "full_us": full_us, "torch_us": torch_us, "passed": passed}


def pointer_row(kernel: Kernel, batch: int, n: int) -> Row:
    """A round of new pointers costs at most 10% more than one of cached graphs."""
    graphs = sys.modules["submission"].open_device(torch.cuda.current_device()).queue(0).graphs
    inputs = dense_inputs(batch, n)
    median_us(kernel, inputs, 1)
    sightings = []
    for _ in range(15):  # the host bounds the smallest shape, and its times scatter
        graphs.clear()
        sightings.append([time_round(kernel, inputs, []) for _ in range(3)])
    new, building, cached = (round(statistics.median(times) / 1000, 1) for times in zip(*sightings, strict=True))
    return {
        "batch": batch,
        "n": n,
        "new_us": new,
        "building_us": building,
        "cached_us": cached,
        "passed": new <= 1.1 * cached,
    }


def loop_row(batch: int, n: int) -> Row:
    """Torch on one matrix at a time. It is spared stacking the factors."""

    def loop(data: torch.Tensor) -> Any:
        return [torch.linalg.cholesky_ex(matrix) for matrix in data]

    return {"batch": batch, "n": n, "torch_us": median_us(loop, dense_inputs(batch, n), 3, 1), "passed": True}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--submission", type=Path, default=ROOT / "submission.py", metavar="FILE")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args()
    try:
        check_outputs([args.json] if args.json else [], [args.submission])
    except ValueError as error:
        parser.error(str(error))
    if not torch.cuda.is_available():
        parser.error("needs a GPU")
    kernel = load_submission(args.submission).kernel
    sizes = dict.fromkeys((batch, n) for n in SIZES for batch in (1, max(1, (4 << 20) // n**2)))
    sweeps = (
        ("sizes", partial(size_row, kernel), list(sizes)),
        ("hard_batches", partial(hard_row, kernel), list(RANKED_SHAPES)),
        ("new_pointers", partial(pointer_row, kernel), list(GRAPHED_SHAPES)),
        ("torch_loops", loop_row, [shape for shape in RANKED_SHAPES if 1 < shape[0] <= LONGEST_LOOP]),
    )
    report: dict[str, list[Row]] = {}
    for name, measure, shapes in sweeps:
        print(f"\n{name}")
        for shape in shapes:
            row = measure(*shape)
            report.setdefault(name, []).append(row)
            print("  ".join(f"{key} {value}" for key, value in row.items()), flush=True)
    passed = all(row["passed"] for rows in report.values() for row in rows)
    if args.json:
        args.json.write_text(json.dumps({"passed": passed, **report}), encoding="utf-8")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
