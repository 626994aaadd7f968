"""The CUDA sources by file name. The bundler replaces this module with their text."""

from pathlib import Path

CUDA_SOURCES: dict[str, str] = {
    path.name: path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.glob("*.cu*"))
}
