"""Rewrite the figures in the README and the docs, and the chart, from the record.

A page asks for a passage with two lines, `<!-- record: NAME -->` and `<!-- /record -->`. NAME is a function of
figures.py, and whatever stands between the two lines is replaced.
"""

import argparse
import hashlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import chart
from figures import FIGURES
from record import DEFAULT_RECORD, ROOT, Record, RecordError, load_record

EARLIER = "\n\n*Measured on an earlier `submission.py`.*"
OPENING = "<!-- record:"
PASSAGE = re.compile(rf"^({OPENING} (\w+) -->\n)(?:(?!{OPENING}).)*?^(<!-- /record -->)$", re.DOTALL | re.MULTILINE)


def pages(root: Path) -> list[Path]:
    return sorted([*root.glob("*.md"), *root.glob("docs/*.md")])


def passage(name: str, record: Record) -> str:
    if name not in FIGURES:
        raise RecordError(f"there is no passage called {name!r}: expected one of {', '.join(FIGURES)}")
    current = hashlib.sha256((ROOT / "submission.py").read_bytes()).hexdigest()
    try:
        return FIGURES[name](record) + ("" if record.get("submission_sha256", current) == current else EARLIER)
    except KeyError as error:  # a section that was skipped, crashed, or is older than the passage
        print(f"tables.py: the record has no {error} for the passage {name}", file=sys.stderr)
        return "*The record does not hold these figures.*"


def refreshed(page: Path, record: Record) -> str:
    old = page.read_text(encoding="utf-8")
    new, count = PASSAGE.subn(lambda match: f"{match[1]}{passage(match[2], record)}\n{match[3]}", old)
    if count != sum(line.startswith(OPENING) for line in old.splitlines()):
        raise RecordError(f"{page} has a `{OPENING} NAME -->` line that is misspelt or never closed")
    return new


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=Path, default=DEFAULT_RECORD, metavar="FILE")
    parser.add_argument("--check", action="store_true", help="write nothing; fail if a page is out of date")
    args = parser.parse_args(argv)
    try:
        record = load_record(args.record)
        rows = chart.table_rows(record, "score")
        texts = {page: refreshed(page, record) for page in pages(ROOT)}
        changed = [page for page, text in texts.items() if text != page.read_text(encoding="utf-8")]
        if not args.check:
            for page in changed:
                page.write_text(texts[page], encoding="utf-8")
            chart.draw(rows, record["card"], ROOT / "docs" / "performance.svg")
    except (RecordError, OSError) as error:
        print(f"tables.py: {error}", file=sys.stderr)
        return 2
    for page in changed:
        print(f"{page.relative_to(ROOT)} is {'out of date: run python tools/tables.py' if args.check else 'rewritten'}")
    return 1 if args.check and changed else 0


if __name__ == "__main__":
    sys.exit(main())
