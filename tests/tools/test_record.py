"""The record, and the chart and table made from it."""

import hashlib
import json
import time
from dataclasses import replace
from xml.etree import ElementTree

import pytest

import chart
import record
import sections

# Reports the settings that it was started under as its route.
ENTRY = """
import os, torch
def custom_kernel(data):
    return torch.linalg.cholesky(data)
def route_name(batch, n):
    return " ".join(os.environ.get(f"FASTCHOL_{name}", "-") for name in ("PRECISION", "PORTABLE", "CACHE_DIR"))
"""


@pytest.fixture
def output(tmp_path):
    return tmp_path / "record.json"


@pytest.fixture
def arguments(tmp_path, output):
    (tmp_path / "entry.py").write_text(ENTRY)
    return ["--submission", str(tmp_path / "entry.py"), "--output", str(output), "--shapes", "2x8"]


def test_sections_run_under_their_own_settings_and_share_torchs_times(arguments, output, monkeypatch):
    monkeypatch.setenv("FASTCHOL_PRECISION", "from-the-shell")
    monkeypatch.setenv("FASTCHOL_CACHE_DIR", "warm")
    slow = [name for name in record.SECTIONS if name != "cold_start" and not name.startswith("score")]
    assert record.main([*arguments, "--quick", "--skip", *slow]) == 0
    written = record.load_record(output)
    assert written["submission_sha256"] == hashlib.sha256(ENTRY.encode()).hexdigest()
    assert "audit" not in written
    assert written["cold_start"]["wall_seconds"] > 0
    assert not written["cold_start"]["tests"][0]["route"].endswith(("warm", " -"))
    rows = [written[name]["benchmarks"][0] for name in ("score", "score_full_precision", "score_portable")]
    assert [row["route"].split()[:2] for row in rows] == [["-", "-"], ["full", "-"], ["-", "1"]]
    assert len({row["torch_us"] for row in rows}) == 1


@pytest.fixture
def fake(monkeypatch, tmp_path):
    """Replaces the sections by ones that run no command. `ran` lists their names as they start."""
    ran, table = [], {}
    monkeypatch.setattr(record, "SECTIONS", table)
    monkeypatch.setattr(sections, "ROOT", tmp_path)

    def add(name, command="{submission}", result=lambda: {"passed": True}, **fields):
        def measure(job):
            ran.append(name)
            return result()

        table[name] = sections.Section(command, measure=measure, warm=False, **fields)

    add.ran = ran
    return add


def test_only_sections_that_are_stale_or_failed_run_again(arguments, fake, tmp_path):
    def ran(*flags):
        fake.ran.clear()
        record.main([*arguments, *flags])
        return fake.ran

    (tmp_path / "code.py").write_text("1")
    fake("entry")
    fake("package", "", reads=["co*.py"])
    fake("failing", result=lambda: {"passed": False})
    fake("baseline", "{baseline}")
    assert ran() == ["entry", "package", "failing"]
    assert ran() == ["failing"]
    assert ran("--only", "package") == ["package"]
    assert ran("--all", "--skip", "failing") == ["entry", "package"]
    (tmp_path / "code.py").write_text("2")
    assert ran("--status") == []
    assert ran() == ["package", "failing"]
    (tmp_path / "entry.py").write_text(ENTRY + "# changed\n")
    assert ran() == ["entry", "failing"]
    assert ran("--baseline", str(tmp_path / "code.py")) == ["failing", "baseline"]


def test_an_interrupted_run_keeps_its_sections_for_the_same_submission_only(arguments, output, tmp_path, fake):
    def interrupt():
        raise KeyboardInterrupt

    fake("first")
    fake("second", result=interrupt)
    fake("third", result=lambda: {"passed": False})
    with pytest.raises(KeyboardInterrupt):
        record.main(arguments)
    assert record.main([*arguments, "--only", "third"]) == 1
    assert record.load_record(output).keys() & record.SECTIONS == {"first", "third"}
    (tmp_path / "entry.py").write_text(ENTRY + "# changed\n")
    record.main([*arguments, "--only", "third"])
    assert record.load_record(output).keys() & record.SECTIONS == {"third"}


def test_nothing_is_kept_from_another_compiler(arguments, output, fake):
    fake("only")
    record.main(arguments)
    stored = record.load_record(output)
    stored["versions"]["triton"] = "0.1"
    record.save_record(stored, output)
    record.main(arguments)
    assert fake.ran == ["only", "only"]


def test_lanes_overlap_each_other_and_never_a_timed_section(arguments, fake):
    def busy():
        time.sleep(0.3)
        fake.ran.append("end")
        return {"passed": True}

    for name, lane in (("a1", "a"), ("a2", "a"), ("b", "b"), ("timed", None), ("timed too", None)):
        fake(name, result=busy, lane=lane)
    assert record.main(arguments) == 0
    assert set(fake.ran[:2]) == {"a1", "b"}
    assert fake.ran[5:] == ["end", "timed", "end", "timed too", "end"]


def test_a_key_follows_the_code_that_its_section_runs():
    def reads(name, path):
        return record.ROOT / path in record.SECTIONS[name].files()

    assert reads("audit", "checks/inputs.py") and not reads("score", "checks/inputs.py")
    assert reads("api", "src/fastchol/api/cholesky.py") and not reads("score", "src/fastchol/api/cholesky.py")
    assert reads("sweeps", "tools/sweeps.py") and reads("gpu_tests", "tests/conftest.py")
    run, score = sections.Run(record.ROOT / "submission.py"), record.SECTIONS["score"]
    assert len({score.key(each) for each in (run, replace(run, quick=True), replace(run, shapes="8"))}) == 3


def test_the_submission_has_a_guard_to_switch_off():
    assert sections.GUARD_VERDICT.search((record.ROOT / "submission.py").read_text())


def test_a_file_that_is_not_a_record_is_not_replaced(arguments, output, capsys):
    output.write_text("my notes")
    assert record.main(arguments) == 2
    assert "cannot read the record" in capsys.readouterr().err
    assert output.read_text() == "my notes"


def test_a_crashed_section_is_recorded_as_failed(arguments, output, tmp_path):
    (tmp_path / "entry.py").write_text("import os\nos._exit(9)\n")
    assert record.main([*arguments, "--only", "audit", "audit_full_precision"]) == 1
    assert all("exit code 9" in record.load_record(output)[name]["error"] for name in ("audit", "audit_full_precision"))


def test_one_run_audits_each_precision_apart(arguments, output, tmp_path):
    wrong_if_fast = "SCALE = 1 + (os.environ['FASTCHOL_PRECISION'] == 'fast')\n"
    (tmp_path / "entry.py").write_text(ENTRY.replace("cholesky(data)", "cholesky(data) * SCALE") + wrong_if_fast)
    assert record.main([*arguments, "--only", "audit", "audit_full_precision"]) == 1
    fast, full = (record.load_record(output)[name] for name in ("audit", "audit_full_precision"))
    assert len(fast["failures"]) == fast["counted"] == full["counted"] > 40
    assert (full["passed"], full["errors_judged"], fast["errors_judged"]) == (True, True, False)


def test_a_hung_section_fails_and_the_next_one_runs(arguments, output, tmp_path, fake):
    (tmp_path / "hang.py").write_text("import time\ntime.sleep(60)\n")
    (tmp_path / "test_it.py").write_text("def test_quick(): pass\ndef test_hung(): import hang\n")
    record.SECTIONS["hung"] = sections.Section("hang.py", seconds=0.1, warm=False)
    record.SECTIONS["tests"] = sections.Section("-m pytest", measure=sections.pytest_report, seconds=3, warm=False)
    fake("next")
    assert record.main([*arguments, "--patience", "2"]) == 1
    stored = record.load_record(output)
    assert "stopped after 0.2 s" in stored["hung"]["error"] and "stopped after 6 s" in stored["tests"]["error"]
    assert (stored["tests"]["passed"], stored["tests"]["passes"], stored["next"]["passed"]) == (False, 1, True)
    assert stored["last_run"]["sections"] == ["hung", "tests", "next"]


def test_a_partial_run_cannot_replace_the_committed_record(arguments, output, monkeypatch, capsys):
    monkeypatch.setattr(record, "DEFAULT_RECORD", output.resolve())
    assert record.main(arguments) == 2
    assert "--output" in capsys.readouterr().err
    assert not output.exists()


@pytest.mark.parametrize(
    ("bodies", "expected"),
    [
        (["", "<skipped/>"], {"passed": True, "passes": 1, "skips": 1, "failures": []}),
        (["<skipped/>"], {"passed": False, "passes": 0, "skips": 1, "failures": []}),
        (["", "<failure/>", "<error/>"], {"passed": False, "passes": 1, "skips": 0, "failures": ["m::t1", "m::t2"]}),
    ],
)
def test_gpu_tests_pass_only_if_some_ran_and_none_failed(tmp_path, bodies, expected):
    cases = "".join(f'<testcase classname="m" name="t{i}">{body}</testcase>' for i, body in enumerate(bodies))
    (tmp_path / "junit.xml").write_text(f"<testsuites><testsuite>{cases}</testsuite></testsuites>")
    assert sections.read_junit(tmp_path / "junit.xml") == expected


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("{", "cannot read"), ("[]", "not a record"), ('{"format_version": 99}', "format version 99")],
)
def test_the_loader_refuses_what_it_cannot_read(output, text, complaint):
    output.write_text(text)
    with pytest.raises(record.RecordError, match=complaint):
        record.load_record(output)


@pytest.mark.parametrize(
    ("batch", "n", "us", "bound"),
    [(640, 512, 336, "bytes"), (1, 32768, 15493, "flops"), (1, 4096, 98, "pivot chain")],
)
def test_the_floor_is_the_largest_of_three_limits(batch, n, us, bound):
    assert chart.floor(batch, n) == (pytest.approx(us, abs=0.5), bound)


def test_the_chart_and_the_table_follow_the_record(output, tmp_path, capsys):
    rows = [
        {"batch": 4096, "n": 32, "route": "registers", "us": 16.0, "torch_us": 128.0},
        {"batch": 1, "n": 4096, "route": "dataflow", "us": 900.0, "torch_us": 1800.0},
    ]
    score = {"passed": True, "benchmarks": rows, "geomean_us": 120.0, "geomean_torch_us": 480.0}
    output.write_text(json.dumps({"format_version": record.FORMAT_VERSION, "card": "Some card", "score": score}))
    pictures = [tmp_path / "first.svg", tmp_path / "second.svg"]
    for picture in pictures:
        assert chart.main(["--record", str(output), "--output", str(picture)]) == 0

    table = capsys.readouterr().out
    assert "| 1×4096 | dataflow | 900 | 1,800 | 2.0× | 98.3 | 9.2 | pivot chain |" in table
    assert "| geometric mean |  | 120 | 480 | 4.0× |" in table
    labels = "".join(ElementTree.parse(pictures[0]).getroot().itertext())
    assert all(text in labels for text in ("Some card", "4096×32", "8.0×"))
    assert pictures[0].read_bytes() == pictures[1].read_bytes()

    assert chart.main(["--record", str(output), "--output", str(pictures[0]), "--section", "score_portable"]) == 1
    assert "no complete, passing section 'score_portable'" in capsys.readouterr().err


def test_the_committed_record_opens_whole():
    stored = record.load_record(record.DEFAULT_RECORD)
    assert stored.keys() >= {"submission_sha256", "card", "versions"}
    assert len(stored["score"]["benchmarks"]) == 15
