"""Numbers and Markdown tables, as the tools print them."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any


def number(value: float | None) -> str:
    """Three figures or more."""
    if value is None:
        return "-"
    return f"{value:.1f}" if value < 100 else f"{value:,.0f}"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """The columns after the first `text_columns` hold figures, and are aligned to the right."""
    rule = "|" + "---|" * text_columns + "--:|" * (len(header) - text_columns)
    first, *others = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([first, rule, *others])


def job_gains(rows: Sequence[dict[str, Any]]) -> list[float]:
    """Of the large jobs that ran."""
    return [row["torch_ms"] / row["ms"] for row in rows if row["large"] and "ms" in row]


def jobs_table(rows: Sequence[dict[str, Any]]) -> str:
    """The results of time_jobs.py."""

    def cells(row: dict[str, Any]) -> list[str]:
        if "skipped" in row:
            return [f"{row['job']} (skipped: {row['skipped']})", "-", "-", "-", "-"]
        gain, difference = row["torch_ms"] / row["ms"], f"{row['difference']:.0e}" + " (too large)" * (not row["equal"])
        return [row["job"], number(row["torch_ms"]), number(row["ms"]), f"{gain:.2f}×", difference]

    mean = ["geometric mean, without the small fit", "", "", f"{statistics.geometric_mean(job_gains(rows)):.2f}×", ""]
    return markdown(["job", "torch, ms", "patched, ms", "gain", "relative difference"], [*map(cells, rows), mean])
