"""Time a submission on the ranked shapes in a few seconds: medians of rounds, with one check for each shape.

The results have the form of `eval.py benchmark`, which checks every round and takes the mean.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "src")]

from eval import HarnessError, Submission, load_submission, parse_shapes, select_shapes, time_round  # noqa: E402
from fastchol.tuning.outputs import check_outputs  # noqa: E402
from fastchol.tuning.timing import RANKED_SHAPES, dense_inputs, rest_after  # noqa: E402
from reference import judge, ref_kernel  # noqa: E402
from task import Kernel  # noqa: E402

WARM_ROUNDS = 3  # they allocate the outputs and build the graphs
LEAST_ROUNDS, MOST_ROUNDS = 3, 25
ENOUGH_US = 100_000


def median_us(kernel: Kernel, inputs: Sequence[torch.Tensor], outputs: list[torch.Tensor]) -> float:
    def one_round() -> float:
        us = time_round(kernel, inputs, outputs) / 1000
        if inputs[0].is_cuda:
            rest_after(us)
        return us

    times = [one_round() for _ in range(WARM_ROUNDS + LEAST_ROUNDS)][WARM_ROUNDS:]
    while len(times) < MOST_ROUNDS and sum(times) * len(inputs) < ENOUGH_US:
        times.append(one_round())
    return round(statistics.median(times), 3)


def measure(submission: Submission, batch: int, n: int, with_torch: bool) -> dict[str, Any]:
    inputs = dense_inputs(batch, n)
    outputs: list[torch.Tensor] = []
    us = median_us(submission.kernel, inputs, outputs)
    verdict = judge(inputs[-1], outputs[-1])
    row = {"batch": batch, "n": n, "route": submission.route_name(batch, n), "us": us, "passed": verdict.passed}
    row |= {"tolerance_share": verdict.share} if verdict.passed else {"error": verdict.message}
    if with_torch:
        row["torch_us"] = median_us(ref_kernel, inputs, outputs)
    print("  ".join(f"{key} {value}" for key, value in row.items()), flush=True)
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--submission", type=Path, default=ROOT / "submission.py", metavar="FILE")
    parser.add_argument("--shapes", type=parse_shapes, metavar="LIST", help="as for eval.py")
    parser.add_argument("--no-torch", action="store_true", help="do not time torch")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args()
    try:
        check_outputs([args.json] if args.json else [], [args.submission])
        submission = load_submission(args.submission)
    except (ValueError, HarnessError) as error:
        parser.error(str(error))
    rows = [measure(submission, *shape, not args.no_torch) for shape in select_shapes(RANKED_SHAPES, args.shapes)]
    report: dict[str, Any] = {"passed": all(row["passed"] for row in rows), "benchmarks": rows}
    for key in ("us",) if args.no_torch else ("us", "torch_us"):
        report[f"geomean_{key}"] = round(statistics.geometric_mean(row[key] for row in rows), 3)
    if args.json:
        args.json.write_text(json.dumps(report), encoding="utf-8")
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
