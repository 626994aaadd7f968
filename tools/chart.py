"""From a record, draw each shape's time against torch's and against its floor, and print the table in Markdown."""

import argparse
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "src"))

from fastchol.tuning.outputs import check_outputs
from layout import number
from record import DEFAULT_RECORD, ROOT, SECTIONS, Record, RecordError, load_record

# Measured on an H100: copy bandwidth, the fp16 product rate, and the bare rsqrt, multiply, FMA recurrence.
BYTES_PER_US = 3.0e6
FLOPS_PER_US = 757e6
US_PER_COLUMN = 0.024


class Row(NamedTuple):
    shape: str
    route: str
    us: float
    torch_us: float
    floor_us: float
    bound: str


def floor(batch: int, n: int) -> tuple[float, str]:
    """The least time in microseconds that an H100 could take, and the limit that sets it."""
    return max(
        (1.5 * 4 * batch * n**2 / BYTES_PER_US, "bytes"),  # half of the input read, all of the output written
        (batch * n**3 / 3 / FLOPS_PER_US, "flops"),
        (n * US_PER_COLUMN, "pivot chain"),
    )


def table_rows(record: Record, section: str) -> list[Row]:
    """One row per shape, then one for the geometric means."""
    if "geomean_torch_us" not in record.get(section, {}) or not record[section]["passed"]:
        raise RecordError(f"the record has no complete, passing section {section!r}")
    rows = [
        Row(f"{row['batch']}×{row['n']}", row["route"], row["us"], row["torch_us"], *floor(row["batch"], row["n"]))
        for row in record[section]["benchmarks"]
    ]
    us, torch_us, floor_us = (
        statistics.geometric_mean(column)
        for column in zip(*((row.us, row.torch_us, row.floor_us) for row in rows), strict=True)
    )
    return [*rows, Row("geometric mean", "", us, torch_us, floor_us, "")]


def markdown_table(rows: Sequence[Row]) -> str:
    lines = [
        "| batch×n | route | µs | torch µs | speed-up | floor µs | time / floor | floor set by |",
        "|---|---|--:|--:|--:|--:|--:|---|",
    ]
    for row in rows:
        against_torch = (number(row.us), number(row.torch_us), f"{row.torch_us / row.us:.1f}×")
        against_floor = (number(row.floor_us), f"{row.us / row.floor_us:.1f}", row.bound)
        lines.append(f"| {' | '.join((row.shape, row.route, *against_torch, *against_floor))} |")
    return "\n".join(lines)


def draw(rows: Sequence[Row], card: str, path: Path) -> None:
    figure = Figure(figsize=(8.5, 1.5 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    places = range(len(rows))
    floors, ours, torch_times = zip(*((row.floor_us, row.us, row.torch_us) for row in rows), strict=True)

    axes.hlines(places, floors, torch_times, color="#d0d4d9", linewidth=2, zorder=1)
    axes.scatter(floors, places, marker="|", s=130, color="#24292f", label="floor")
    axes.scatter(ours, places, marker="o", s=55, color="#0969da", label="fastchol", zorder=3)
    axes.scatter(torch_times, places, marker="s", s=40, color="#d1741f", label="torch")
    axes.axhline(len(rows) - 1.5, color="#8c959f", linewidth=0.6)

    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.set_xlabel("µs per call (lower is better)")
    axes.set_yticks(places, [row.shape for row in rows])
    axes.set_ylabel("batch×n")
    axes.set_ylim(len(rows) - 0.4, -0.6)
    speed_ups = axes.secondary_yaxis("right")
    speed_ups.set_yticks(places, [f"{row.torch_us / row.us:.1f}×" for row in rows])
    speed_ups.set_ylabel("speed-up over torch")
    axes.grid(axis="x", color="#eaeef2")
    axes.set_axisbelow(True)
    axes.set_title(f"Batched float32 Cholesky on {card}", loc="left")
    axes.legend(loc="upper right")

    # A fixed salt and no date: the same record gives the same file.
    with matplotlib.rc_context({"svg.hashsalt": "fastchol", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=Path, default=DEFAULT_RECORD, metavar="FILE")
    parser.add_argument("--section", default="score", choices=[name for name in SECTIONS if name.startswith("score")])
    parser.add_argument("--output", type=Path, default=ROOT / "docs" / "performance.svg", metavar="FILE")
    args = parser.parse_args(argv)
    if args.output.suffix not in (".svg", ".png"):
        parser.error(f"--output must end in .svg or .png, got {args.output}")
    try:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        check_outputs([args.output], [args.record])
        record = load_record(args.record)
        rows = table_rows(record, args.section)
        draw(rows, record["card"], args.output)
    except (RecordError, OSError, ValueError) as error:
        print(f"chart.py: {error}", file=sys.stderr)
        return 1
    print(markdown_table(rows))
    return 0


if __name__ == "__main__":
    sys.exit(main())
