"""Join the leaderboard's entry module and everything it imports into submission.py.

The modules keep their text, comments included, and share one namespace. docs/harness.md lists the conventions that
make this safe; the bundler refuses a package that breaks one.
"""

import argparse
import ast
import builtins
import re
import runpy
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = "fastchol"
ENTRY_MODULE = "fastchol.leaderboard"
SOURCES_MODULE = "fastchol.engines.cuda.sources"
SOURCES_NAME = "CUDA_SOURCES"
OPERATIONS_MODULE = "fastchol.engines.operations"
KERNELS_FOLDER = "cholesky"  # beside the sources module; it is carried with all that it includes
TABLES_MODULE = "fastchol.routes.shipped"

# The leaderboard's server refuses a larger file, and one that holds this word in any letter case.
MAX_BYTES = 1_000_000
BANNED_WORD = "stream"

HEADER = '''\
#!POPCORN leaderboard cholesky
#!POPCORN gpu B200
"""fastchol: batched Cholesky factorization for GPU MODE's `cholesky` leaderboard.

Generated from src/fastchol by tools/bundle.py. Edit those sources, not this file.
"""'''
RULE = "# " + "=" * 118


class BundleError(Exception):
    """The package breaks one of the bundler's conventions, or the server would refuse the result."""


class Import(NamedTuple):
    """One name imported from outside the package: `import module` when `name` is empty."""

    module: str
    name: str
    alias: str

    @property
    def binding(self) -> str:
        return self.alias or self.name or self.module.partition(".")[0]

    @property
    def target(self) -> str:
        """What `binding` refers to. `import a` and `import a.b` agree on it."""
        if self.name:
            return f"{self.module}.{self.name}"
        return self.module if self.alias else self.binding


@dataclass
class Module:
    """A module, taken apart into what is hoisted and what stays."""

    name: str
    path: Path
    summary: str = ""
    body: str = ""
    defined: set[str] = field(default_factory=set)
    external: set[Import] = field(default_factory=set)
    internal: dict[str, set[str]] = field(default_factory=dict)  # module -> the names taken from it


def imports_of(node: ast.Import | ast.ImportFrom) -> list[Import]:
    if isinstance(node, ast.Import):
        return [Import(alias.name, "", alias.asname or "") for alias in node.names]
    return [Import(node.module or "", alias.name, alias.asname or "") for alias in node.names]


def is_internal(entry: Import) -> bool:
    return entry.module.partition(".")[0] == PACKAGE


def check_import(node: ast.Import | ast.ImportFrom, at_top_level: bool, where: str) -> None:
    form = f"`from {PACKAGE}.module import name`"
    if isinstance(node, ast.ImportFrom) and node.level:
        raise BundleError(f"{where}: relative import; write {form}")
    for entry in imports_of(node):
        if entry.name == "*":
            raise BundleError(f"{where}: star import; name what is needed")
        if not is_internal(entry):
            continue
        if not entry.name:
            raise BundleError(f"{where}: the bundle has no module objects; write {form}")
        if entry.alias:
            raise BundleError(f"{where}: {entry.name} is imported under an alias; use its own name")
        if not at_top_level:
            raise BundleError(f"{where}: imports from {PACKAGE} must stand at the top level")


def module_scope(node: ast.AST) -> Iterator[ast.AST]:
    """`node` and the nodes under it that run in the same scope."""
    yield node
    scopes = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.comprehension)
    if not isinstance(node, scopes):
        for child in ast.iter_child_nodes(node):
            yield from module_scope(child)


def names_bound_by(statement: ast.stmt) -> set[str]:
    names = {name for node in ast.walk(statement) if isinstance(node, ast.Global) for name in node.names}
    for node in module_scope(statement):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names.update(entry.binding for entry in imports_of(node))
    return names


def line_numbers(statement: ast.stmt) -> range:
    return range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)


def refuse_banned_word(path: Path, numbered_lines: Iterable[tuple[int, str]]) -> None:
    for number, line in numbered_lines:
        if BANNED_WORD in line.lower():
            raise BundleError(f"{path}:{number}: the server refuses the word {BANNED_WORD!r}: {line.strip()}")


def read_python_module(name: str, path: Path) -> Module:
    text = path.read_text(encoding="utf-8")
    lines = list(enumerate(text.split("\n"), start=1))
    refuse_banned_word(path, lines)
    try:
        tree = ast.parse(text)
    except SyntaxError as error:
        raise BundleError(f"{path}:{error.lineno}: {error.msg}") from error
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            check_import(node, node in tree.body, f"{path}:{node.lineno}")
        elif isinstance(node, ast.Name) and node.id == "__file__":
            raise BundleError(f"{path}:{node.lineno}: __file__ would point elsewhere in the bundle")

    docstring = ast.get_docstring(tree)
    module = Module(name, path, summary=docstring or "")
    dropped: set[int] = set()
    kept: set[int] = set()
    for index, statement in enumerate(tree.body):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for entry in imports_of(statement):
                if is_internal(entry):
                    module.internal.setdefault(entry.module, set()).add(entry.name)
                else:
                    module.external.add(entry)
            dropped.update(line_numbers(statement))
        elif (index == 0 and docstring is not None) or names_bound_by(statement) == {"__all__"}:
            dropped.update(line_numbers(statement))
        else:
            module.defined |= names_bound_by(statement)
            kept.update(line_numbers(statement))
    if shared := dropped & kept:
        raise BundleError(f"{path}:{min(shared)}: an import or docstring shares its line with another statement")
    module.body = "\n".join(line for number, line in lines if number not in dropped).strip("\n")
    return module


def raw_string(path: Path, text: str) -> str:
    """A raw string literal whose value is `text`, which came from `path`."""
    refuse_banned_word(path, enumerate(text.split("\n"), start=1))
    if not text.endswith("\n"):
        raise BundleError(f"{path}: the file must end with a newline")
    for quotes in ('"""', "'''"):
        if quotes not in text:
            return f"r{quotes}{text}{quotes}"
    raise BundleError(f"{path}: a file with both kinds of triple quotes fits in no raw string")


def inline_cuda_sources(name: str, path: Path) -> Module:
    """Stands in for the module that reads the CUDA files, with those that the factorization's kernels include."""
    engine = ROOT / "src" / PACKAGE / "engines" / "cuda"  # importing the package needs torch
    cuda_files = runpy.run_path(str(engine / "sources.py"))["cuda_files"]
    with_includes = runpy.run_path(str(engine / "includes.py"))["with_includes"]
    carried: dict[str, str] = {}
    try:
        files: dict[str, Path] = cuda_files(path.parent)
        sources = {key: file.read_text(encoding="utf-8") for key, file in files.items()}
        for key in sources:
            if key.startswith(f"{KERNELS_FOLDER}/"):
                carried |= with_includes(key, sources)
    except (LookupError, ValueError) as error:
        raise BundleError(f"{path.parent}: {error}") from error
    entries = "".join(f'    "{key}": {raw_string(files[key], carried[key])},\n' for key in sorted(carried))
    body = f"{SOURCES_NAME}: dict[str, str] = {{\n{entries}}}"
    return Module(name, path, "The CUDA source files, by name.", body, {SOURCES_NAME})


def inline_route_tables(name: str, path: Path, routes: Path | None) -> Module:
    """Stands in for the module that reads the shipped route tables, and adds the user's."""
    read_table = runpy.run_path(str(path.with_name("table.py")))["read_table"]  # importing the package needs torch

    def literal(table: Path) -> str:
        try:
            read_table(table)
        except ValueError as error:
            raise BundleError(str(error)) from error
        return raw_string(table, table.read_text(encoding="utf-8-sig").rstrip() + "\n")

    entries = "".join(f'    "{table.name}": {literal(table)},\n' for table in sorted(path.parent.glob("*.json")))
    chosen = literal(routes) if routes else "None"
    body = f"SHIPPED_TABLES: dict[str, str] = {{\n{entries}}}\nBUNDLED_TABLE: str | None = {chosen}"
    summary = "The route tables: those that come with the package, and one that goes before them."
    return Module(name, path, summary, body, {"SHIPPED_TABLES", "BUNDLED_TABLE"})


def collect_modules(source_root: Path, routes: Path | None = None) -> list[Module]:
    """The entry module and all it imports, each after its own imports."""
    ordered: dict[str, Module] = {}

    def read(name: str, path: Path) -> Module:
        if name == TABLES_MODULE:
            return inline_route_tables(name, path, routes)
        if name == OPERATIONS_MODULE:
            body = "OTHER_OPERATIONS: dict[str, dict[str, Engine]] = {}"
            summary = "The package's other operations are left out."
            return Module(
                name, path, summary, body, {"OTHER_OPERATIONS"}, internal={"fastchol.engines.base": {"Engine"}}
            )
        return inline_cuda_sources(name, path) if name == SOURCES_MODULE else read_python_module(name, path)

    def visit(name: str, importers: tuple[str, ...]) -> Module:
        if name in importers:
            raise BundleError(f"import cycle: {' -> '.join((*importers[importers.index(name) :], name))}")
        if name in ordered:
            return ordered[name]
        location = source_root.joinpath(*name.split("."))
        path = location.with_suffix(".py")
        if not path.is_file():
            reason = "is a package, and __init__.py is not bundled" if location.is_dir() else f"is not at {path}"
            raise BundleError(f"{importers[-1]} imports from {name}, which {reason}" if importers else f"no {path}")
        module = read(name, path)
        for dependency, names in module.internal.items():
            if missing := names - visit(dependency, (*importers, name)).defined:
                raise BundleError(f"{path}: the bundled {dependency} does not define {', '.join(sorted(missing))}")
        ordered[name] = module
        return module

    if "custom_kernel" not in visit(ENTRY_MODULE, ()).defined:
        raise BundleError(f"{ENTRY_MODULE} does not define custom_kernel")
    return list(ordered.values())


def check_unique_names(modules: Sequence[Module]) -> None:
    """In one namespace, a name can mean only one thing."""
    meanings: defaultdict[str, set[str]] = defaultdict(set)
    for module in modules:
        for name in module.defined:
            meanings[name].add(f"{module.name}.{name}")
        for entry in module.external:
            meanings[entry.binding].add(entry.target)
    for name, targets in meanings.items():
        if name in vars(builtins) and not name.startswith("_"):
            targets.add(f"builtins.{name}")
    clashes = [f"{name} is {' and '.join(sorted(targets))}" for name, targets in meanings.items() if len(targets) > 1]
    if clashes:
        raise BundleError(f"top-level names must be unique across the bundled modules: {'; '.join(sorted(clashes))}")


def check_kernels_are_carried(modules: Sequence[Module]) -> None:
    """A plan that names a kernel of another operation would fail only when it is first used."""
    for module in modules:
        for file in re.findall(r'"([\w/]+\.cu)"', module.body):
            if module.name != SOURCES_MODULE and not file.startswith(f"{KERNELS_FOLDER}/"):
                raise BundleError(f"{module.path} names {file}, but only the kernels in {KERNELS_FOLDER}/ are bundled")


def import_block(imports: set[Import]) -> str:
    """`__future__`, the standard library and the rest, each merged and sorted."""
    groups: defaultdict[int, dict[str, list[str]]] = defaultdict(dict)
    for module, name, alias in sorted(imports, key=lambda entry: (bool(entry.name), entry)):
        rank = 0 if module == "__future__" else 1 if module.partition(".")[0] in sys.stdlib_module_names else 2
        suffix = f" as {alias}" if alias else ""
        if name:
            groups[rank].setdefault(f"from {module} import ", []).append(name + suffix)
        else:
            groups[rank][f"import {module}{suffix}"] = []
    return "\n\n".join(
        "\n".join(start + ", ".join(names) for start, names in groups[rank].items()) for rank in sorted(groups)
    )


def section(module: Module) -> str:
    lines = [module.name, "", *module.summary.split("\n")] if module.summary else [module.name]
    banner = "\n".join(f"# {line}".rstrip() for line in lines)
    return f"{RULE}\n{banner}\n{RULE}\n\n{module.body}"


def bundle(source_root: Path, routes: Path | None = None, precision: str | None = None) -> str:
    """The text of submission.py for the package under `source_root`, with `routes` and `precision` built in."""
    modules = collect_modules(source_root, routes)
    if precision:
        entry = modules[-1]
        entry.body, found = re.subn(r'(?m)^(DEFAULT_PRECISION = )"\w+"', rf'\1"{precision}"', entry.body)
        if not found:
            raise BundleError(f"{entry.path} has no DEFAULT_PRECISION to set")
    check_unique_names(modules)
    check_kernels_are_carried(modules)
    imports = import_block({entry for module in modules for entry in module.external})
    text = "\n\n\n".join([f"{HEADER}\n\n{imports}".rstrip(), *map(section, modules)]) + "\n"
    if BANNED_WORD in text.lower():
        raise BundleError(f"the server refuses the word {BANNED_WORD!r}, which is in the name of a bundled file")
    if (size := len(text.encode())) > MAX_BYTES:
        raise BundleError(f"the bundle has {size:,} bytes, and the server takes at most {MAX_BYTES:,}")
    return text


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if the file is out of date")
    parser.add_argument("--source", type=Path, default=ROOT / "src", help=f"the folder that holds {PACKAGE}/")
    parser.add_argument("--output", type=Path, default=ROOT / "submission.py", help="the generated file")
    parser.add_argument("--routes", type=Path, metavar="FILE", help="a route table that goes before the shipped ones")
    parser.add_argument(
        "--precision", choices=("fast", "full", "loose"), help="unless FASTCHOL_PRECISION is set (fast)"
    )
    args = parser.parse_args(argv)
    try:
        if args.routes and args.output.exists() and args.output.samefile(args.routes):
            raise BundleError(f"--output would overwrite the route table {args.routes}")
        content = bundle(args.source, args.routes, args.precision).encode()
        if not args.check:
            args.output.write_bytes(content)
        elif not args.output.is_file() or args.output.read_bytes() != content:
            raise BundleError(f"{args.output} is out of date: run python tools/bundle.py")
    except (BundleError, OSError) as error:
        print(f"bundle.py: {error}", file=sys.stderr)
        return 1
    print(f"{args.output.name} is {'up to date' if args.check else 'written'}: {len(content):,} bytes")
    return 0


if __name__ == "__main__":
    sys.exit(main())
