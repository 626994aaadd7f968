"""The bundler, on small packages."""

import ast
import runpy
import textwrap

import pytest

import bundle

ENTRY = "def custom_kernel(data):\n    return data\n"
USES_SOURCES = f"from fastchol.engines.cuda.sources import CUDA_SOURCES\n{ENTRY}"


@pytest.fixture
def package(tmp_path):
    """Writes {path under fastchol/: text}, and returns the source root."""

    def write(files):
        for name, text in files.items():
            path = tmp_path / "src" / "fastchol" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text), encoding="utf-8")
        return tmp_path / "src"

    return write


def execute(text, folder):
    (folder / "bundled.py").write_text(text, encoding="utf-8")
    return runpy.run_path(str(folder / "bundled.py"))


def with_cuda(files):
    cuda = {f"engines/cuda/{name}": text for name, text in files.items()}
    return {"leaderboard.py": USES_SOURCES, "engines/cuda/sources.py": "CUDA_SOURCES = read(__file__)\n", **cuda}


def test_modules_are_joined_once_each_in_import_order(package, tmp_path):
    files = {
        "__init__.py": "raise SystemExit('not bundled')\n",
        "unused.py": "UNUSED = 1\n",
        "deep/base.py": '"""The base.\n\nSecond paragraph.\n"""\n\nBASE = 20  # a kept comment\n',
        "middle.py": "from fastchol.deep.base import BASE\n\n__all__ = ['MIDDLE']\nMIDDLE = BASE + 1\n",
        "leaderboard.py": """
            from fastchol.middle import (
                MIDDLE,
            )
            from fastchol.deep.base import BASE

            __all__ = ["custom_kernel"]

            def custom_kernel(data):
                return data + MIDDLE + BASE
        """,
    }
    text = bundle.bundle(package(files))
    assert execute(text, tmp_path)["custom_kernel"](1) == 42
    assert text.startswith("#!POPCORN leaderboard cholesky\n#!POPCORN gpu B200\n")
    assert text.count("BASE = 20  # a kept comment") == 1
    assert "# The base.\n#\n# Second paragraph.\n" in text
    assert not any(word in text for word in ("UNUSED", "SystemExit", "from fastchol", "__all__"))


def test_top_level_imports_are_merged_and_local_ones_stay(package):
    files = {
        "a.py": "import os.path\nfrom math import sqrt\nimport numpy as np\n\ndef later():\n    import triton\n",
        "leaderboard.py": "from __future__ import annotations\nimport os\nimport numpy as np\n"
        f"from math import pi, sqrt\nfrom fastchol.a import later\n{ENTRY}",
    }
    text = bundle.bundle(package(files))
    hoisted = [ast.unparse(node) for node in ast.parse(text).body if isinstance(node, ast.Import | ast.ImportFrom)]
    assert hoisted == [
        "from __future__ import annotations",
        "import os",
        "import os.path",
        "from math import pi, sqrt",
        "import numpy as np",
    ]
    assert "def later():\n    import triton\n" in text


def test_local_names_may_repeat(package, tmp_path):
    body = "{0} = [i for i in range(3)]\n\ndef get_{0}():\n    local = 1\n\nclass Has_{0}:\n    field = 1\n"
    files = {"a.py": body.format("A"), "leaderboard.py": f"from fastchol.a import A\n{body.format('B')}{ENTRY}"}
    namespace = execute(bundle.bundle(package(files)), tmp_path)
    assert namespace["A"] == namespace["B"] == [0, 1, 2]


def test_the_factorizations_sources_become_readable_strings_and_no_others(package, tmp_path):
    carried = {
        "cholesky/kernel.cu": '#include "tile/strip.cuh"\n#define TWICE(x) \\\n    x x\nasm("mov;\\n\\t");  // L·Lᵀ\n',
        "include/tile/strip.cuh": '#if X\n#  include "solve/shared.cuh"\n#endif\n// three quotes: """\n',
        "solve/shared.cuh": '#include "tile/strip.cuh"\n// #include "unused.cuh"\n',
    }
    others = {"solve/kernel.cu": "// a stream\n", "include/unused.cuh": "\n", "notes.txt": "left out\n"}
    text = bundle.bundle(package(with_cuda(carried | others)))
    assert execute(text, tmp_path)["CUDA_SOURCES"] == {k.removeprefix("include/"): v for k, v in carried.items()}
    assert all(source in text for source in carried.values())


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("from fastchol.a import A as B\n", r"leaderboard.py:1: A is imported under an alias"),
        ("import fastchol.a\n", "no module objects"),
        ("from .a import A\n", "relative import"),
        ("from fastchol.a import *\n", "star import"),
        ("def f():\n    from fastchol.a import A\n", r"leaderboard.py:2: .* at the top level"),
        ("from fastchol import a\n", "__init__.py is not bundled"),
        ("from fastchol.absent import A\n", "fastchol.absent, which is not at"),
        ("from fastchol.a import B\n", "does not define B"),
        ("from fastchol.loop import LOOP\n", "cycle: fastchol.leaderboard -> fastchol.loop -> fastchol.leaderboard"),
        ("from fastchol.a import A\ndef helper(): ...\n", "helper is fastchol.a.helper and fastchol.leaderboard"),
        ("from fastchol.a import A\nif A:\n    x, helper = 1, 2\n", "helper is"),
        ("from fastchol.a import A\nfrom cmath import sqrt\n", "sqrt is cmath.sqrt and math.sqrt"),
        ("def compile(): ...\n", "builtins.compile"),
        ("import os; X = 1\n", "shares its line"),
        ('FILE = "solve/k.cu"\n', "names solve/k.cu, but only the kernels in cholesky/"),
        ("HERE = __file__\n", "__file__"),
        ("def broken(:\n", "leaderboard.py:1: "),
        ("X = 1\n# UpStReAm\n", "leaderboard.py:2: the server refuses the word"),
    ],
)
def test_a_broken_convention_is_named(package, entry, message):
    files = {
        "a.py": "from math import sqrt\nA = 1\ndef helper(): ...\n",
        "loop.py": "from fastchol.leaderboard import custom_kernel\nLOOP = 1\n",
        "leaderboard.py": entry + ENTRY,
    }
    with pytest.raises(bundle.BundleError, match=message):
        bundle.bundle(package(files))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("cholesky/k.cu", "// fine\ncudaStream_t s;\n", "k.cu:2: the server refuses the word"),
        ("cholesky/streaming.cu", "// fine\n", "the name of a bundled file"),
        ("cholesky/k.cu", "// \"\"\" and '''\n", "both kinds of triple quotes"),
        ("cholesky/k.cu", "// fine", "end with a newline"),
        ("cholesky/k.cu", "// " + "é" * 500_000 + "\n", "at most 1,000,000"),
        ("cholesky/k.cu", '#include "tile.h"\n', "cholesky/k.cu includes tile.h"),
        ("cholesky/k.cu", "#include HEADER\n", "cholesky/k.cu includes HEADER"),
        ("include/tile.cuh", "\n", "both named tile.cuh"),
    ],
    ids=["banned word", "banned name", "quotes", "newline", "size in bytes", "absent", "computed", "same name"],
)
def test_an_unfit_cuda_file_is_refused(package, name, text, message):
    with pytest.raises(bundle.BundleError, match=message):
        bundle.bundle(package(with_cuda({name: text, "tile.cuh": "\n"})))


def test_the_entry_must_define_custom_kernel(package):
    with pytest.raises(bundle.BundleError, match="does not define custom_kernel"):
        bundle.bundle(package({"leaderboard.py": "X = 1\n"}))


def test_check_tells_fresh_from_stale_and_writes_nothing(package, tmp_path, capsys):
    output = tmp_path / "submission.py"
    arguments = ["--source", str(package({"leaderboard.py": ENTRY})), "--output", str(output)]
    assert bundle.main([*arguments, "--check"]) == 1
    assert bundle.main(arguments) == 0
    assert bundle.main([*arguments, "--check"]) == 0
    before = output.read_bytes()
    package({"leaderboard.py": f"# changed\n{ENTRY}"})
    capsys.readouterr()
    assert bundle.main([*arguments, "--check"]) == 1
    assert "out of date" in capsys.readouterr().err
    assert output.read_bytes() == before
