"""A kernel family's choices, typed, and their translation to and from a rule's options."""

from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self, TypeVar

from fastchol.engines.base import Options


@dataclass(frozen=True)
class Configuration:
    """Each field is an option: a `bool`, which a rule gives as 0 or 1, or an `Annotated[int, range(...)]`."""

    family: ClassVar[str]

    def options(self) -> Options:
        """As a route table stores it."""
        return {"family": self.family, **{each.name: int(getattr(self, each.name)) for each in fields(self)}}

    def changed_by(self, options: Options) -> Self:
        """A copy with these options. The `ValueError` for one that is unknown or out of range names its key."""
        kinds: dict[str, Any] = {each.name: each.type for each in fields(self)}
        changes: dict[str, Any] = {}
        for key, value in options.items():
            if key == "family":
                continue
            if key not in kinds:
                raise ValueError(f"unknown option {key!r}: the family {self.family} has {', '.join(kinds) or 'none'}")
            allowed = range(2) if kinds[key] is bool else kinds[key].__metadata__[0]
            if not isinstance(value, int) or value not in allowed:
                kind = f"a multiple of {allowed.step}" if allowed.step > 1 else "an integer"
                raise ValueError(f"option {key!r} must be {kind} from {allowed[0]} to {allowed[-1]}, got {value!r}")
            changes[key] = bool(value) if kinds[key] is bool else value
        return replace(self, **changes)


_Chosen = TypeVar("_Chosen", bound=Configuration)


def configure(options: Options, *defaults: _Chosen) -> _Chosen:
    """The configuration that a rule asks for, given the default one of each family that can serve the problem."""
    for default in defaults:
        if default.family == options.get("family"):
            return default.changed_by(options)
    families = " or ".join(default.family for default in defaults)
    raise ValueError(f"option 'family' must be {families} for this problem and card, got {options.get('family')!r}")
