"""The route table's format. It imports only the standard library, so that the bundler can load it without torch."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

TABLE_VERSION = 1
ENGINE_NAMES = ("cuda", "triton", "mathdx", "cute")
TORCH = "torch"  # in place of an engine: the API leaves such problems to torch
FACTORIZATION = "cholesky"  # the operation of a problem, or of a rule, that names none

Span = tuple[int, int | None]  # both ends included; None leaves the top open


class TableError(ValueError):
    """A route table that cannot be used. The message names the file and the rule."""


@dataclass(frozen=True)
class Rule:
    """An engine and its options, for the problems that meet every condition. One that is left out always holds."""

    engine: str
    options: Mapping[str, int | str] = field(default_factory=dict)  # empty: the engine's default
    architecture: str | None = None
    dtype: str | None = None
    precision: str | None = None
    batch: Span = (1, None)
    n: Span = (1, None)
    note: str = ""
    operation: str = FACTORIZATION

    def covers(self, architecture: str, dtype: str, precision: str, batch: int, n: int) -> bool:
        """Whether such a problem of the rule's operation meets the conditions."""
        labels = ((self.architecture, architecture), (self.dtype, dtype), (self.precision, precision))
        return all(wanted in (None, actual) for wanted, actual in labels) and all(
            low <= size <= (high or size) for (low, high), size in ((self.batch, batch), (self.n, n))
        )


def _is_span(value: Any) -> bool:
    if not isinstance(value, list) or len(value) != 2:
        return False
    low, high = value
    return type(low) is int and low >= 1 and (high is None or (type(high) is int and high >= low))


_SPAN_FORM = "[lowest, highest] with 1 <= lowest <= highest, or [lowest, null]"
_RULE_KEYS: dict[str, tuple[Any, str]] = {  # a test for each key's value, and what it expects
    "operation": (lambda value: isinstance(value, str) and value.isidentifier(), 'a name, such as "cholesky"'),
    "architecture": (
        lambda value: isinstance(value, str) and re.fullmatch(r"sm_[0-9]{2,3}", value),
        'a compute capability with no suffix, such as "sm_90" or "sm_100"',
    ),
    "dtype": (lambda value: value in ("float32", "float64"), '"float32" or "float64"'),
    "precision": (lambda value: value in ("fast", "full"), '"fast" or "full"'),
    "batch": (_is_span, _SPAN_FORM),
    "n": (_is_span, _SPAN_FORM),
    "engine": (lambda value: value in (*ENGINE_NAMES, TORCH), f"one of {', '.join(ENGINE_NAMES)}, {TORCH}"),
    "options": (
        lambda value: isinstance(value, dict) and all(type(each) in (int, str) for each in value.values()),
        "an object of integers and strings",
    ),
    "note": (lambda value: isinstance(value, str), "a string"),
}


def _parse_rule(entry: Any, where: str) -> Rule:
    if not isinstance(entry, dict) or "engine" not in entry:
        raise TableError(f'{where}: expected an object with an "engine", got {json.dumps(entry)}')
    for key, value in entry.items():
        if key not in _RULE_KEYS:
            raise TableError(f"{where}: unknown key {key!r}: expected one of {', '.join(_RULE_KEYS)}")
        accepts, expected = _RULE_KEYS[key]
        if not accepts(value):
            raise TableError(f"{where}: {key} must be {expected}, got {json.dumps(value)}")
    if entry["engine"] == TORCH and entry.get("options"):
        raise TableError(f"{where}: {TORCH} has no options")
    entry.update({key: tuple(entry[key]) for key in ("batch", "n") if key in entry})
    return Rule(**entry)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise ValueError(f"the key {max(keys, key=keys.count)!r} is given twice")
    return dict(pairs)


def parse_table(text: str, origin: str) -> tuple[Rule, ...]:
    """The rules of a table, in order. One bad rule refuses the whole table; `origin` names it in the error."""
    try:
        table = json.loads(text.removeprefix("\ufeff"), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise TableError(f"{origin} is not valid JSON: {error}") from error
    if not isinstance(table, dict) or type(table.get("format_version")) is not int:
        raise TableError(f'{origin} is not a route table: expected an object with an integer "format_version"')
    if table["format_version"] != TABLE_VERSION:
        raise TableError(
            f"{origin} has format version {table['format_version']}, and this release reads version {TABLE_VERSION}: "
            "upgrade fastchol, or tune again"
        )
    if unknown := sorted(table.keys() - {"format_version", "note", "rules"}):
        raise TableError(f"{origin}: unknown key {unknown[0]!r}: expected format_version, note or rules")
    if not isinstance(table.get("rules"), list):
        raise TableError(f'{origin}: expected a list under "rules"')
    return tuple(_parse_rule(entry, f"{origin}, rule {number}") for number, entry in enumerate(table["rules"], 1))


def read_table(path: Path) -> tuple[Rule, ...]:
    """The rules in a file."""
    try:
        text = path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise TableError(f"cannot read the route table {path} as UTF-8 text: {error}") from error
    return parse_table(text, str(path))


def format_table(rules: Sequence[Rule], note: str = "") -> str:
    """The text of a table, one rule a line."""
    blank = vars(Rule(""))
    entries = ({key: vars(rule)[key] for key in _RULE_KEYS if vars(rule)[key] != blank[key]} for rule in rules)
    lines = ",".join(f"\n  {json.dumps(entry)}" for entry in entries)
    return f'{{\n "format_version": {TABLE_VERSION},\n "note": {json.dumps(note)},\n "rules": [{lines}\n ]\n}}\n'
