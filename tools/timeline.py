"""Draw one launch of the dataflow kernel: what each block did when, from a debug build that stamps every tile."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "src")]

from fastchol.engines.base import Problem  # noqa: E402
from fastchol.engines.cuda.cholesky.dataflow import STAMP_WORDS, dataflow_from  # noqa: E402
from fastchol.runtime.device import open_device  # noqa: E402
from fastchol.runtime.executor import Executor  # noqa: E402
from fastchol.tuning.outputs import check_outputs  # noqa: E402
from reference import generate_input  # noqa: E402

# Columns of a tile's stamps, as `Stamp` in dataflow.cu.
WHERE, STARTED, LOADED, ACCUMULATED, LAST_STEP, FINISHED = 0, 1, 2, 3, 11, 13
PHASES = (
    ("load", STARTED, LOADED, "#8fb8de"),
    ("update, or wait for operands", LOADED, ACCUMULATED, "#dddddd"),
    ("solve, behind the diagonal tile", ACCUMULATED, LAST_STEP, "#f2b134"),
    ("publish and store", LAST_STEP, FINISHED, "#5aa469"),
)
FACTOR_COLOUR = "#c0392b"


def record_stamps(batch: int, n: int, precision: str) -> torch.Tensor:
    """One row for each task, from the third of three launches."""
    device = open_device(torch.cuda.current_device())
    dataflow = replace(dataflow_from(Problem(batch, n, precision=precision), device.card, {}), stamps=True)
    executor, data = Executor(device, dataflow.plan()), generate_input(batch, n, 2, n)
    workspace = data.new_zeros(executor.plan.workspace_bytes, dtype=torch.uint8)
    for _ in range(3):
        executor.run(data, torch.empty_like(data), workspace)
    stamps = workspace[dataflow.workspace_bytes :].view(torch.int64).view(-1, STAMP_WORDS).cpu()
    return stamps[stamps[:, STARTED] > 0]  # blank tickets have none


def draw(stamps: torch.Tensor, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    where = stamps[:, WHERE]
    blocks, diagonal = where >> 32 & 0xFFFF, (where >> 16 & 0xFFFF) == (where & 0xFFFF)
    stamps = stamps.clone()
    # A ragged last tile has fewer steps, and its last warp leaves early.
    stamps[:, LAST_STEP] = stamps[:, ACCUMULATED : LAST_STEP + 1].amax(1)
    stamps[:, FINISHED] = stamps[:, LAST_STEP:].amax(1)
    times = (stamps - stamps[:, STARTED].min()) / 1000
    figure = Figure(figsize=(11, 6), layout="constrained")
    axes = figure.subplots()

    def bars(label: str, begin: int, end: int, colour: str, which: torch.Tensor) -> None:
        left, right = times[which, begin], times[which, end]
        axes.barh(blocks[which].tolist(), (right - left).tolist(), 1, left.tolist(), color=colour, label=label)

    for phase in PHASES:
        bars(*phase, torch.ones_like(diagonal))
    bars("factor a diagonal tile", ACCUMULATED, LAST_STEP, FACTOR_COLOUR, diagonal)
    axes.set(title=title, xlabel="µs", ylabel="block")
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("batch", type=int)
    parser.add_argument("n", type=int)
    parser.add_argument("--precision", choices=("fast", "full"), default="fast")
    parser.add_argument("--output", type=Path, default=Path("timeline.png"), metavar="FILE")
    args = parser.parse_args()
    if args.batch < 1 or args.n < 1:
        parser.error("expected a batch and an n of at least 1")
    try:
        check_outputs([args.output], [])
    except ValueError as error:
        parser.error(str(error))
    if not torch.cuda.is_available():
        parser.error("needs a GPU")
    title = f"{args.batch}×{args.n}, {args.precision} precision, {torch.cuda.get_device_name()}"
    draw(record_stamps(args.batch, args.n, args.precision), title, args.output)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
