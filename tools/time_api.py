"""Times `fastchol.cholesky_ex` against torch's on the ranked shapes and on one 32x32 matrix, and prints Markdown."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "src")]

import fastchol  # noqa: E402
from eval import Budget, time_kernel  # noqa: E402
from fastchol.tuning.outputs import check_outputs  # noqa: E402
from fastchol.tuning.timing import RANKED_SHAPES, dense_inputs  # noqa: E402
from layout import markdown, number  # noqa: E402

Factor = Callable[[torch.Tensor], Any]
Row = dict[str, Any]
BUDGET = Budget(rounds=200, summed_seconds=10, wall_seconds=0.1)


def ranked_row(batch: int, n: int, with_torch: bool) -> Row:
    """The leaderboard's timing, cut short and with no check between the rounds."""
    functions: dict[str, Factor] = {"torch_us": torch.linalg.cholesky_ex} if with_torch else {}
    functions |= {f"{name}_us": partial(fastchol.cholesky_ex, precision=name) for name in ("full", "fast")}
    functions["upper_us"] = partial(fastchol.cholesky_ex, upper=True)
    inputs, row = dense_inputs(batch, n), {}
    for key, function in functions.items():
        if function(inputs[0]).info.any():
            raise RuntimeError(f"a factorization failed at {batch}x{n}")
        row[key] = round(time_kernel(function, inputs, BUDGET).mean / 1e3, 1)
    return {"batch": batch, "n": n} | row


def wall_us(function: Factor, data: torch.Tensor, calls: int) -> float:
    """The time for each of `calls` calls in a row, until the GPU has finished them."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(calls):
        function(data)
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - began) / calls


def compared(
    label: str, pair: Sequence[Factor], data: torch.Tensor, calls: int, around_ours: Callable[[], Any] = nullcontext
) -> Row:
    """Medians of rounds in which torch's function and ours take turns."""
    theirs, ours = [], []
    for _ in range(1000 // calls):
        theirs.append(wall_us(pair[0], data, calls))
        with around_ours():
            ours.append(wall_us(pair[1], data, calls))
    return {"call": label, "torch_us": round(statistics.median(theirs), 1), "us": round(statistics.median(ours), 1)}


def small_call_rows() -> list[Row]:
    data, rows = dense_inputs(1, 32)[0][0], []
    for label, name, argument, calls in [
        ("`cholesky_ex`, then waiting for it", "cholesky_ex", data, 1),
        ("`cholesky_ex`, 50 in a row", "cholesky_ex", data, 50),
        ("`cholesky`", "cholesky", data, 50),
        ("`cholesky_ex` with `requires_grad`, 50 in a row", "cholesky_ex", data.clone().requires_grad_(), 50),
    ]:
        pair = [getattr(library, name) for library in (torch.linalg, fastchol)]
        rows.append(compared(label, pair, argument, calls))
    with torch.device("cuda"):
        pair = [torch.linalg.cholesky_ex, fastchol.cholesky_ex]
        rows.append(compared("`cholesky_ex` with a default device, 50 in a row", pair, data, 50))
    pair = [torch.linalg.cholesky_ex] * 2
    return [*rows, compared("torch's `cholesky_ex` under `patch()`, 50 in a row", pair, data, 50, fastchol.patch)]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-torch", action="store_true", help="do not time torch on the ranked shapes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args(argv)
    try:
        check_outputs([args.json] if args.json else [], [])
    except ValueError as error:
        parser.error(str(error))
    if not torch.cuda.is_available():
        sys.exit("time_api.py needs an NVIDIA GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    ranked = [ranked_row(batch, n, not args.no_torch) for batch, n in reversed(RANKED_SHAPES)][::-1]
    keys = [key for key in ranked[0] if key.endswith("_us")]
    rows = [[f"{row['batch']}×{row['n']}", *(number(row[key]) for key in keys)] for row in ranked]
    rows.append(["geometric mean", *(number(statistics.geometric_mean(row[key] for row in ranked)) for key in keys)])
    print(markdown(["shape", *(key.replace("_us", ", µs") for key in keys)], rows), end="\n\n")
    small = small_call_rows()
    rows = [[row["call"], number(row["torch_us"]), number(row["us"])] for row in small]
    print(markdown(["one 32×32 matrix", "torch, µs", "fastchol, µs"], rows))
    if args.json:
        args.json.write_text(json.dumps({"passed": True, "ranked": ranked, "small_calls": small}), encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
