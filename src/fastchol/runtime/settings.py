"""The `FASTCHOL_*` variables. Nothing else reads the environment."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    """What the environment asks for. A variable that is empty counts as not set."""

    precision: str | None  # FASTCHOL_PRECISION: the leaderboard entry's, and the tuner's
    engine: str | None  # FASTCHOL_ENGINE: use no other
    routes: Path | None  # FASTCHOL_ROUTES: a table that goes before the shipped ones
    portable: bool  # FASTCHOL_PORTABLE=1: keep a Hopper card to the routes that other cards take
    cache_directory: Path | None  # FASTCHOL_CACHE_DIR, or one in the user's cache folder; None without a home
    keep_directory: Path | None  # FASTCHOL_KEEP_DIR: compile with line info, and leave cubins and SASS here


def _path_from(text: str | None) -> Path | None:
    """None also where `~` stands for a home that does not exist."""
    try:
        return Path(text).expanduser() if text else None
    except RuntimeError:
        return None


def read_settings() -> Settings:
    """The variables as they are now. They are read when a plan is made or a kernel built, never in a warm call."""
    get = os.environ.get
    routes = get("FASTCHOL_ROUTES")
    return Settings(
        precision=get("FASTCHOL_PRECISION") or None,
        engine=get("FASTCHOL_ENGINE", "").strip().lower() or None,
        routes=(_path_from(routes) or Path(routes)) if routes else None,
        portable=get("FASTCHOL_PORTABLE") == "1",
        cache_directory=_path_from(get("FASTCHOL_CACHE_DIR") or f"{get('XDG_CACHE_HOME') or '~/.cache'}/fastchol"),
        keep_directory=_path_from(get("FASTCHOL_KEEP_DIR")),
    )
