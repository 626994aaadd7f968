"""The CUDA sources by name. The bundler replaces this module with the text of those that the factorization needs."""

from pathlib import Path


def cuda_files(folder: Path) -> dict[str, Path]:
    """Each source under its name: its path from `folder`, without a leading `include/`."""
    files: dict[str, Path] = {}
    for path in sorted(path for path in folder.rglob("*") if path.suffix in (".cu", ".cuh")):
        name = path.relative_to(folder).as_posix().removeprefix("include/")
        if files.setdefault(name, path) != path:
            raise ValueError(f"{files[name]} and {path} are both named {name}")
    return files


CUDA_SOURCES = {name: path.read_text(encoding="utf-8") for name, path in cuda_files(Path(__file__).parent).items()}
