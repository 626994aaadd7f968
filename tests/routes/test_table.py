"""The route table's format, and tables in the bundle."""

import json
import runpy
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bundle
from fastchol.dispatch import ENGINES, is_installed
from fastchol.engines.base import Problem
from fastchol.routes.table import ENGINE_NAMES, Rule, TableError, format_table, parse_table, read_table
from fastchol.runtime.device import open_device

# Every later release must read this text to these rules. Add cases; never change this one.
VERSION_1 = """{"format_version": 1, "note": "every key", "rules": [
 {"architecture": "sm_100", "dtype": "float32", "precision": "fast", "batch": [1, 4], "n": [8192, null],
  "engine": "cute", "options": {"width": 2048, "update": "blackwell"}, "note": "by hand"},
 {"engine": "triton"}]}
"""
VERSION_1_RULES = (
    Rule("cute", {"width": 2048, "update": "blackwell"}, "sm_100", "float32", "fast", (1, 4), (8192, None), "by hand"),
    Rule("triton"),
)

spans = st.integers(1, 9999).flatmap(lambda low: st.tuples(st.just(low), st.none() | st.integers(low, 10**10)))
rules = st.builds(
    Rule,
    st.sampled_from(ENGINE_NAMES),
    st.dictionaries(st.text(max_size=5), st.integers(-9, 9) | st.text(max_size=5), max_size=3),
    st.sampled_from([None, "sm_80", "sm_100"]),
    st.sampled_from([None, "float32", "float64"]),
    st.sampled_from([None, "fast", "full"]),
    spans,
    spans,
    st.text(max_size=9),
)


def table_of(*entries):
    return json.dumps({"format_version": 1, "rules": entries})


@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_version_1_opens_whole(tmp_path, mark, newline):
    (tmp_path / "t.json").write_bytes((mark + VERSION_1.replace("\n", newline)).encode())
    assert read_table(tmp_path / "t.json") == VERSION_1_RULES


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(rules, max_size=3), st.text(max_size=9))
def test_what_is_written_is_read_back(written, note):
    assert parse_table(format_table(written, note), "t") == tuple(written)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "not valid JSON"),
        (VERSION_1[:-9], "not valid JSON"),
        ("[]", "not a route table"),
        ('{"format_version": true, "rules": []}', "not a route table"),
        ('{"format_version": 2, "future": 1}', "version 2.*upgrade"),
        ('{"format_version": 1}', 'list under "rules"'),
        ('{"format_version": 1, "rules": [], "rule": []}', "unknown key 'rule'"),
        ('{"format_version": 1, "rules": [], "rules": []}', "'rules' is given twice"),
        (table_of({"engine": "cuda"}, {"n": [1, 2]}), 'rule 2: expected an object with an "engine"'),
        (table_of("cuda"), "rule 1: expected an object"),
        (table_of({"engine": "cublas"}), "one of cuda, triton, mathdx, cute"),
        (table_of({"engine": "cuda", "size": 3}), "unknown key 'size'"),
        (table_of({"engine": "cuda", "architecture": "sm_90a"}), "no suffix"),
        (table_of({"engine": "cuda", "dtype": ["float32"]}), "dtype must be"),
        (table_of({"engine": "cuda", "options": {"band": 1.5}}), "integers and strings"),
        *((table_of({"engine": "cuda", "n": n}), "n must be") for n in (512, [0, 4], [5, 4], [1], [None, 4], [1, 2.0])),
    ],
)
def test_a_bad_table_is_refused_by_name(text, complaint):
    with pytest.raises(TableError, match=rf"^mine\.json.*{complaint}"):
        parse_table(text, "mine.json")


def test_an_unreadable_file_is_refused(tmp_path):
    (tmp_path / "wide.json").write_text(VERSION_1, encoding="utf-16")
    for path in (tmp_path / "wide.json", tmp_path / "absent.json", tmp_path):
        with pytest.raises(TableError, match="cannot read the route table"):
            read_table(path)


@pytest.mark.parametrize(("engine", "n"), [("mathdx", 64), ("mathdx", 1024), ("triton", 512), ("cute", 16384)])
def test_a_table_selects_any_engine_in_the_bundle(tmp_path, engine, n):
    table, output = tmp_path / "t.json", tmp_path / "entry.py"
    table.write_bytes(b"\xef\xbb\xbf" + table_of({"engine": engine, "n": [n, n + 9]}).encode() + b"\r\n")
    assert bundle.main(["--routes", str(table), "--output", str(output)]) == 0
    entry = runpy.run_path(str(output))
    for card in (entry["Card"]((9, 0), 132, 232448), entry["Card"]((10, 0), 148, 232448)):
        assert entry["find_route"](entry["Problem"](1, n), card).engine == engine
        assert entry["find_route"](entry["Problem"](1, 8), card).engine == "cuda"


@pytest.mark.gpu
@pytest.mark.starts_python
@pytest.mark.parametrize(("engine", "n"), [("mathdx", 64), ("mathdx", 512), ("triton", 512), ("cute", 512)])
def test_a_bundle_factors_with_the_engine_of_its_table(tmp_path, engine, n):
    if not ENGINES[engine].candidates(Problem(4, n), open_device(0).card):
        pytest.skip(f"{engine} does not serve this card")
    table, output, report = tmp_path / "t.json", tmp_path / "entry.py", tmp_path / "report.json"
    table.write_text(table_of({"engine": engine}))
    assert bundle.main(["--routes", str(table), "--output", str(output)]) == 0
    arguments = ["test", "--submission", output, "--shapes", str(n), "--json", report]
    subprocess.run([sys.executable, bundle.ROOT / "eval.py", *arguments])
    rows = json.loads(report.read_text())["tests"]
    if not is_installed(engine) and f"fastchol[{engine}]" in rows[0].get("error", ""):
        pytest.skip(f"needs fastchol[{engine}]")
    assert all(row["passed"] and row["route"].startswith(engine) for row in rows), rows


@pytest.mark.parametrize(
    ("text", "complaint"), [("{", "not valid JSON"), (table_of({"engine": "cuda", "note": "upstream"}), "the word")]
)
def test_the_bundler_refuses_a_bad_table(tmp_path, capsys, text, complaint):
    (tmp_path / "t.json").write_text(text)
    assert bundle.main(["--routes", str(tmp_path / "t.json"), "--output", str(tmp_path / "entry.py")]) == 1
    assert complaint in capsys.readouterr().err
    assert not (tmp_path / "entry.py").exists()


def test_the_bundler_needs_only_the_standard_library(tmp_path):
    (tmp_path / "t.json").write_text(VERSION_1)
    arguments = ["--routes", "t.json", "--output", "entry.py"]
    subprocess.run([sys.executable, "-I", "-S", bundle.__file__, *arguments], check=True, cwd=tmp_path)
    assert '"by hand"' in (tmp_path / "entry.py").read_text(encoding="utf-8")


def test_the_bundler_does_not_overwrite_its_table(tmp_path, capsys):
    (tmp_path / "t.json").write_text(VERSION_1)
    assert bundle.main(["--routes", str(tmp_path / "t.json"), "--output", f"{tmp_path}/../{tmp_path.name}/t.json"]) == 1
    assert "would overwrite" in capsys.readouterr().err and (tmp_path / "t.json").read_text() == VERSION_1
