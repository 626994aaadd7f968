"""Imports point one way, and the environment and torch's private names each have their one place."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = sorted((ROOT / "src/fastchol").rglob("*.py"))
LAYERS = ("runtime", "routes", "engines", "dispatch", "core", "leaderboard", "api", "tuning", "__main__")


def imports_by_module():
    """Also those inside functions. The scripts in tools/ import each other by their bare names."""
    paths = {".".join(path.relative_to(ROOT / "src").with_suffix("").parts): path for path in PACKAGE}
    paths |= {f"checks.{path.stem}": path for path in ROOT.glob("checks/*.py")}
    paths |= {path.stem: path for path in (*ROOT.glob("*.py"), *ROOT.glob("tools/*.py"))}
    found = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                found[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                found[name] |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return {name: imported & paths.keys() for name, imported in found.items()}


def test_no_modules_import_each_other_and_none_a_later_layer():
    imports = imports_by_module()
    assert "fastchol.core" in imports["fastchol.leaderboard"]
    graphlib.TopologicalSorter(imports).prepare()
    for name in (name for name in imports if name.startswith("fastchol.") and name != "fastchol.__init__"):
        earlier = LAYERS[: LAYERS.index(name.split(".")[1]) + 1]
        assert all(other.startswith(tuple(f"fastchol.{each}" for each in earlier)) for other in imports[name]), name


def files_with(pattern):
    found = (path for path in PACKAGE if re.search(pattern, path.read_text(encoding="utf-8")))
    return {path.relative_to(ROOT / "src/fastchol").as_posix() for path in found}


def test_one_module_reads_the_environment():
    assert files_with(r"getenv|os\.environ(?!\[.*\] = )") == {"runtime/settings.py"}


def test_two_modules_hold_torchs_private_names():
    private = r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]"
    assert files_with(private) == {"api/internals.py", "runtime/internals.py"}
