"""Follows `#include` lines. It imports only the standard library, so that the bundler can load it without torch."""

import re
from collections.abc import Mapping


def with_includes(name: str, sources: Mapping[str, str]) -> dict[str, str]:
    """That source and all that it includes, directly or not, and under any `#if`."""
    found = {name: sources[name]}
    pending = [name]
    for includer in pending:
        for quoted, other in re.findall(r'^[ \t]*#[ \t]*include\b[ \t]*(?:"(.*?)"|(.*))', found[includer], re.M):
            if quoted not in sources:
                raise LookupError(f"{includer} includes {quoted or other}: expected a source's full name, in quotes")
            if quoted not in found:
                found[quoted] = sources[quoted]
                pending.append(quoted)
    return found
