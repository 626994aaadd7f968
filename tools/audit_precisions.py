"""Audit a submission in fast and in full precision at once: most of an audit is its inputs and torch's results."""

import argparse
import json
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "src")]

from checks import audit  # noqa: E402
from compare import PRECISIONS, load  # noqa: E402
from eval import HarnessError, parse_shapes, select_shapes  # noqa: E402
from fastchol.tuning.outputs import check_outputs  # noqa: E402


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--submission", type=Path, default=ROOT / "submission.py", metavar="FILE")
    parser.add_argument("--shapes", type=parse_shapes, metavar="LIST", help="as for eval.py")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write each precision's results here")
    args = parser.parse_args()
    try:
        check_outputs([args.json] if args.json else [], [args.submission])
        kernels = {precision: load(args.submission, "ours", precision).custom_kernel for precision in PRECISIONS}
    except (ValueError, HarnessError) as error:
        parser.error(str(error))
    shapes = select_shapes(audit.GPU_SHAPES if torch.cuda.is_available() else audit.CPU_SHAPES, args.shapes)
    # The largest go first. In the record they then have the card's memory while the GPU tests are still starting.
    reports = audit.run_each(kernels, sorted(shapes, key=lambda shape: -shape[0] * shape[1] ** 2))
    if args.json:
        args.json.write_text(json.dumps(reports), encoding="utf-8")
    return 0 if all(report["passed"] for report in reports.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
