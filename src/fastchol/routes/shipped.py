"""The route tables beside this file, as text. The bundler replaces this module."""

from pathlib import Path

SHIPPED_TABLES = {path.name: path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.glob("*.json"))}
BUNDLED_TABLE: str | None = None  # the table given to `tools/bundle.py --routes`
