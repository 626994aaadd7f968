"""Numbers and Markdown tables, as the tools print them."""

from collections.abc import Iterable, Sequence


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
