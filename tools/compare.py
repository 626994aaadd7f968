"""Time submission.py against an earlier one, in both precisions, with their rounds taking turns.

    git show COMMIT:submission.py > baseline.py && python tools/compare.py baseline.py

A shape's ratio is the median over pairs of neighbouring rounds, so a drift of the clock or of the host cancels.
"""

import argparse
import hashlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "src")]

from eval import HarnessError, load_submission, parse_shapes, select_shapes  # noqa: E402
from fastchol.tuning.outputs import check_outputs  # noqa: E402
from fastchol.tuning.timing import RANKED_SHAPES, dense_inputs, time_round  # noqa: E402
from task import Kernel, Shape  # noqa: E402

PRECISIONS = ("fast", "full")
WARM_PAIRS = 2  # they build the graphs
LEAST_PAIRS, MOST_PAIRS = 6, 100
WANTED_ERROR = 0.003  # of a ratio
SECONDS = 0.4  # for one shape in one precision, if its ratio has not settled before


def load(path: Path, name: str, precision: str) -> Any:
    """A file reads its precision when it is imported, so each precision gets a module of its own."""
    os.environ["FASTCHOL_PRECISION"] = precision
    load_submission(path, name=f"{name}_{precision}")
    return sys.modules[f"{name}_{precision}"]


def compile_side_by_side(modules: Sequence[tuple[Any, str]], shapes: Sequence[Shape]) -> None:
    """Fills the compile cache, for the files that are bundles of this package."""
    kernels = set()
    for module, precision in modules:
        if hasattr(module, "choose_plan"):
            card = module.open_device(torch.cuda.current_device()).card
            plans = (module.choose_plan(module.Problem(*shape, precision=precision), card) for shape in shapes)
            kernels |= {(launch.kernel, card.architecture) for plan in plans for launch in plan.launches}
    with ThreadPoolExecutor() as pool:
        # Only NVRTC is known to allow threads.
        list(pool.map(lambda job: job[0].build(job[1]), [job for job in kernels if hasattr(job[0], "defines")]))


def median_error(values: Sequence[float]) -> float:
    """The standard error of the median, from the quartiles, which a disturbed round does not move."""
    low, _, high = statistics.quantiles(values)
    return 0.93 * (high - low) / float(len(values) ** 0.5)


def race(baseline: Callable[[], float], ours: Callable[[], float]) -> dict[str, float]:
    """Each argument times one round. They swap places after each pair, since going second is not the same."""
    pairs: list[tuple[float, float]] = []
    for _ in range(WARM_PAIRS):
        baseline(), ours()
    deadline = time.perf_counter() + SECONDS
    while True:
        pairs += [(baseline(), ours()), (ours(), baseline())[::-1]]
        ratios = [new / old for old, new in pairs]
        error = median_error(ratios)
        settled = error < WANTED_ERROR and len(pairs) >= 2 * LEAST_PAIRS
        if settled or len(pairs) >= MOST_PAIRS or (len(pairs) >= LEAST_PAIRS and time.perf_counter() > deadline):
            break
    baseline_us, us = (round(statistics.median(column), 2) for column in zip(*pairs, strict=True))
    return {
        "baseline_us": baseline_us,
        "us": us,
        "ratio": round(statistics.median(ratios), 4),
        "error": round(error, 4),
    }


def compare(baseline: Kernel, ours: Kernel, inputs: Sequence[torch.Tensor]) -> dict[str, Any]:
    """The times mean nothing unless the two agree on the factor."""
    expected = baseline(inputs[0])
    agree = bool(ours(inputs[0]).sub_(expected).norm() < 0.01 * expected.norm())
    del expected
    return race(lambda: time_round(baseline, inputs, []), lambda: time_round(ours, inputs, [])) | {"agree": agree}


def run(baseline: Path, submission: Path, shapes: Sequence[Shape]) -> dict[str, Any]:
    modules = {name: (load(baseline, "baseline", name), load(submission, "ours", name)) for name in PRECISIONS}
    compile_side_by_side([(module, name) for name, pair in modules.items() for module in pair], shapes)
    print(f"{'shape':>10}" + "".join(f"{f'{name}: baseline':>18}{'ours':>10}{'change':>16}" for name in PRECISIONS))
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in PRECISIONS}
    for batch, n in shapes:
        inputs, line = dense_inputs(batch, n), f"{f'{batch}x{n}':>10}"
        for name, (old, new) in modules.items():
            rows[name].append(row := {"batch": batch, "n": n} | compare(old.custom_kernel, new.custom_kernel, inputs))
            change = f"{row['ratio'] - 1:+.1%} ± {row['error']:.1%}" if row["agree"] else "factors differ"
            line += f"{row['baseline_us']:>18.1f}{row['us']:>10.1f}{change:>16}"
        print(line, flush=True)
    means = {name: round(statistics.geometric_mean(row["ratio"] for row in rows[name]), 4) for name in PRECISIONS}
    print(f"{'geomean':>10}" + "".join(f"{mean - 1:>+37.1%}{'':>7}" for mean in means.values()))
    return {"passed": all(row["agree"] for each in rows.values() for row in each), **rows, "geomean_ratios": means}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baseline", type=Path, help="the earlier file")
    parser.add_argument("--submission", type=Path, default=ROOT / "submission.py", metavar="FILE")
    parser.add_argument("--shapes", type=parse_shapes, metavar="LIST", help="as for eval.py")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args(argv)
    try:
        check_outputs([args.json] if args.json else [], [args.baseline, args.submission])
    except ValueError as error:
        parser.error(str(error))
    if not torch.cuda.is_available():
        parser.error("needs a GPU")
    try:
        report = run(args.baseline, args.submission, select_shapes(RANKED_SHAPES, args.shapes))
    except HarnessError as error:
        parser.error(str(error))
    if args.json:
        digest = hashlib.sha256(args.baseline.read_bytes()).hexdigest()
        args.json.write_text(json.dumps(report | {"baseline_sha256": digest}), encoding="utf-8")
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
