"""`python -m fastchol COMMAND`. Torch is imported only once the arguments are known to be good."""

import argparse
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from fastchol.runtime.settings import read_settings
from fastchol.tuning.outputs import check_outputs

EXIT_FAILED_BUILD = 1
EXIT_USAGE = 2
EXIT_FAILED_TRIAL = 112  # as eval.py's


def parse_shapes(text: str) -> list[tuple[int | None, int]]:
    """Reads `500x48,512`. A batch of None stands for the ranked batches of that n."""
    shapes = []
    for part in text.split(","):
        match = re.fullmatch(r"(?:([1-9][0-9]*)[x\u00d7])?([1-9][0-9]*)", part.strip().lower())
        if not match:
            raise argparse.ArgumentTypeError(f"expected positive sizes as BATCHxN or N, got {part!r}")
        shapes.append((int(match[1]) if match[1] else None, int(match[2])))
    return shapes


def add_tuner_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shapes", type=parse_shapes, metavar="LIST", help="such as 500x48,8x3000 (the leaderboard's 15)")
    add("--precision", choices=("fast", "full"), help="the precision to tune for (FASTCHOL_PRECISION, or full)")
    add("--dtype", choices=("float32", "float64"), default="float32", help="(float32)")
    add("--engine", metavar="NAME", help="try only cuda, triton, mathdx or cute")
    add("--time-limit", type=float, default=300, metavar="SECONDS", help="for each candidate (300)")
    add("--no-torch", action="store_true", help="do not time torch")
    add("--json", type=Path, metavar="FILE", help="also write each candidate's result to FILE")
    parser.set_defaults(run=run_tuner, output=None, save=False)


def run_tuner(args: argparse.Namespace) -> int:
    if not 0 < args.time_limit <= 86400:
        raise ValueError(f"--time-limit must be between 0 and 86400 seconds, got {args.time_limit:g}")
    settings = read_settings()
    check_outputs([path for path in (args.json, args.output) if path], [settings.routes] if settings.routes else [])
    if args.engine:
        os.environ["FASTCHOL_ENGINE"] = args.engine

    from fastchol.tuning import tuner
    from fastchol.tuning.timing import RANKED_SHAPES

    shapes: list[tuple[int, int]] = []
    for batch, n in args.shapes or [shape for shape in RANKED_SHAPES if args.dtype == "float32" or shape[1] <= 16384]:
        shapes += [(batch, n)] if batch else [shape for shape in RANKED_SHAPES if shape[1] == n] or [(1, n)]
    precision = (args.precision or settings.precision or "full") if args.dtype == "float32" else "full"
    report = tuner.run(shapes, precision, args.output, args.time_limit, not args.no_torch, args.save, args.dtype)
    if args.json:
        args.json.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    return 0 if report["passed"] else EXIT_FAILED_TRIAL


def run_warm(args: argparse.Namespace) -> int:
    from fastchol.tuning import warm

    shapes = [(batch or 1, n) for batch, n in args.shapes] if args.shapes else warm.ORDINARY_SHAPES
    return 0 if warm.run(shapes, args.dtype, args.precision) else EXIT_FAILED_BUILD


def run_info(_: argparse.Namespace) -> int:
    from fastchol.tuning.report import installation

    print("\n".join(f"{label + ':':<20}{text}" for label, text in installation()))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m fastchol")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text)

    tune = command("tune", "time every candidate of every engine on this GPU, and write a route table of the winners")
    add_tuner_arguments(tune)
    tune.add_argument("--output", type=Path, default=Path("routes.json"), metavar="FILE", help="(routes.json)")
    tune.add_argument("--save", action="store_true", help="also keep the rules where later runs on this card read them")
    add_tuner_arguments(command("engines", "time the route that each engine would take, and write no table"))
    warm = command("warm", "compile ahead of time the kernels that calls on this GPU would wait for")
    warm.add_argument("--shapes", type=parse_shapes, metavar="LIST", help="such as 500x48,3000 (sizes of every kind)")
    warm.add_argument("--dtype", choices=("float32", "float64"), default="float32", help="(float32)")
    warm.add_argument("--precision", choices=("fast", "full"), default="full", help="of the factorization (full)")
    warm.set_defaults(run=run_warm)
    command("info", "print the card, versions, engines and cache, for a bug report").set_defaults(run=run_info)

    args = parser.parse_args(argv)
    try:
        exit_code: int = args.run(args)
    except ValueError as error:
        print(f"fastchol: {error}", file=sys.stderr)
        return EXIT_USAGE
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
