"""The files that a command writes: checked before the work starts, and replaced in one step."""

import tempfile
from collections.abc import Sequence
from pathlib import Path


def check_outputs(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Raises `ValueError` for a file that cannot be written, or that is, under any name, an input or another output."""
    for index, output in enumerate(outputs):
        try:
            target = output.resolve()
            if output.is_dir() or not output.parent.is_dir():
                raise ValueError(f"expected a file name in an existing folder, got {output}")
            for other in (*inputs, *outputs[:index]):
                if target == other.resolve() or (output.exists() and other.exists() and output.samefile(other)):
                    raise ValueError(f"writing {output} would overwrite {other}, which this run uses")
            if not output.exists():
                target.touch()
                target.unlink()
            elif output.is_file():
                output.open("a").close()
                tempfile.TemporaryFile(dir=target.parent).close()  # `replace_text` needs the folder too
        except (OSError, RuntimeError) as error:  # RuntimeError is a loop of links
            raise ValueError(f"cannot write {output}: {error}") from error


def replace_text(path: Path, text: str) -> None:
    """A run that is cut short leaves the old file or the new one, never half of one."""
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder) / target.name
        draft.write_text(text, encoding="utf-8")
        draft.replace(target)
