"""eval.py: cases files, the timing rules, the ordinary report and the runner's protocol."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import eval as harness
from reference import generate_input, ref_kernel

ROOT = Path(harness.__file__).parent
LINES = ["batch: 2; n: 8; cond: 2; seed: 11", "batch: 3; n: 16; cond: 4; seed: 12; case: lowrank"]
RIGHT = "import torch\ndef custom_kernel(data):\n    return torch.linalg.cholesky(data)\n"
WRONG_AT_16 = RIGHT.replace("(data)\n", "(data) * (2 if data.shape[-1] == 16 else 1)\n")


@pytest.fixture(autouse=True)
def small_and_isolated(monkeypatch):
    monkeypatch.setattr(harness, "MAX_INPUTS", 3)
    for name in ("QUICK_BUDGET", "BENCHMARK_BUDGET", "RANKED_BUDGET"):
        monkeypatch.setattr(harness, name, harness.Budget(rounds=4, summed_seconds=10, wall_seconds=10))
    for name in ("POPCORN_FD", "POPCORN_SEED"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("submission", None)


@pytest.fixture
def cases_file(tmp_path):
    path = tmp_path / "cases.txt"
    path.write_text("\n".join(LINES))
    return path


@pytest.fixture
def run(tmp_path):
    """Runs eval.py on a submission with the given source, and returns the exit code."""

    def run_source(source, *arguments):
        (tmp_path / "entry.py").write_text(source)
        return harness.main([*map(str, arguments), "--submission", str(tmp_path / "entry.py")])

    return run_source


@pytest.fixture
def run_protocol(run, cases_file, tmp_path, monkeypatch):
    def run_mode(source, mode):
        with (tmp_path / "log").open("w") as sink:
            monkeypatch.setenv("POPCORN_FD", str(sink.fileno()))
            code = run(source, mode, cases_file)
        return code, dict(line.split(": ", 1) for line in (tmp_path / "log").read_text().splitlines())

    return run_mode


# Cases


@pytest.mark.parametrize(
    "text",
    [
        "\r\n".join(LINES) + "\r\n",
        "\ufeff" + "\n".join(LINES),
        "\n \n" + "\n\t\n".join(LINES) + "\n\n",
        "\n".join(LINES).upper(),
        ";\n".join(LINES).replace(" ", ""),
    ],
    ids=["CRLF", "BOM", "blank lines", "letter case", "spacing"],
)
def test_an_untidy_cases_file_reads_like_a_clean_one(cases_file, text):
    cases_file.write_bytes(text.encode())
    cases = harness.read_cases(cases_file)
    assert [case.line for case in cases] == LINES
    assert cases[1].spec == {"batch": 3, "n": 16, "cond": 4, "seed": 12, "case": "lowrank"}


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("batch 2; n: 8; cond: 2; seed: 1", "expected 'key: value'"),
        ("batch: 2; n: 8; cond: 2", "seed is missing"),
        ("batch: 2; n: 8.5; cond: 2; seed: 1", "n must be an integer"),
        ("batch: 0; n: 8; cond: 2; seed: 1", "batch must be an integer of at least 1"),
        ("batch: 2; n: 8; n: 9; cond: 2; seed: 1", "n is given twice"),
        ("batch: 2; size: 8; cond: 2; seed: 1", "unknown key 'size'"),
        ("batch: 2; n: 8; cond: 2; seed: 1; case: banded", "unknown case 'banded'"),
    ],
)
def test_a_bad_line_is_named(run_protocol, cases_file, capsys, line, complaint):
    cases_file.write_text(f"{LINES[0]}\n\n{line}\n")
    assert run_protocol(RIGHT, "test") == (113, {})
    error = capsys.readouterr().err
    assert f"line 3 ({line!r})" in error
    assert complaint in error


@pytest.mark.parametrize("content", [None, b"\n\n", b"\xff\xfe\x00"], ids=["missing", "empty", "binary"])
def test_an_unusable_cases_file_exits_with_113(run_protocol, cases_file, content):
    if content is None:
        cases_file.unlink()
    else:
        cases_file.write_bytes(content)
    assert run_protocol(RIGHT, "test") == (113, {})


def test_the_secret_seed_changes_the_input_but_not_the_reported_line(cases_file, monkeypatch):
    monkeypatch.setenv("POPCORN_SEED", "100")
    case = harness.mix_secret_seed(harness.read_cases(cases_file))[0]
    assert (case.spec["seed"], case.line) == (11 + 111 * 112 // 2, LINES[0])


@pytest.mark.parametrize(
    ("text", "shapes"),
    [("512", [(16, 512), (640, 512)]), ("640X512, 4×32,32", [(640, 512), (4, 32)]), ("3x100,7", [(3, 100), (1, 7)])],
)
def test_the_shape_filter(text, shapes):
    assert harness.select_shapes([(4, 32), (16, 512), (640, 512)], harness.parse_shapes(text)) == shapes


# Timing


@pytest.mark.parametrize(("batch", "count"), [(1, 50), (4, 16), (100, 1)])
def test_inputs_fill_the_byte_budget_with_seeds_42_apart(monkeypatch, batch, count):
    monkeypatch.setattr(harness, "MAX_INPUTS", 50)
    monkeypatch.setattr(harness, "INPUT_BYTES", 64 * 8 * 8 * 4)
    inputs = harness.benchmark_inputs({"batch": batch, "n": 8, "cond": 2, "seed": 5})
    assert len(inputs) == count
    assert inputs[-1].equal(generate_input(batch, 8, 2, 5 + 42 * (count - 1)))


@pytest.mark.parametrize(
    ("times_ns", "wall_seconds", "spent"),
    [
        ([100, 100], 500, False),
        ([100, 100, 100], 0.05, False),
        ([100, 100, 100], 0.2, True),
        ([100, 200, 300], 0.2, False),
        ([100, 200] * 100, 0.05, True),
        ([3e9, 4e9, 5e9], 13, True),
        ([100, 200, 300], 121, True),
    ],
)
def test_the_stopping_rule(times_ns, wall_seconds, spent):
    assert harness.Budget(200, 10, 120).is_spent(times_ns, wall_seconds) == spent


def test_timing_statistics():
    assert harness.Timing.of([1, 3, 5]) == harness.Timing(3, 3, 2, pytest.approx(2 / 3**0.5), 1, 5)


def test_the_warm_up_sees_clones_and_the_rounds_see_the_inputs():
    inputs = [generate_input(1, 4, 2, seed) for seed in range(2)]
    seen = []
    timing = harness.time_kernel(seen.append, inputs, harness.Budget(3, 10, 10))
    originals = [any(data is original for original in inputs) for data in seen]
    assert (timing.runs, originals) == (3, [False] * 2 + [True] * 6)


def benchmark(kernel):
    case = harness.make_case({"batch": 2, "n": 8, "cond": 2, "seed": 1})
    submission = harness.Submission(kernel, lambda batch, n: "-")
    return harness.run_benchmark(submission, case, harness.Budget(3, 10, 10), with_torch=False)


def test_a_wrong_output_in_the_last_round_is_caught():
    scales = iter([1] * 11 + [2])  # three inputs, in the warm-up and three rounds
    result = benchmark(lambda data: ref_kernel(data) * next(scales))
    assert not result.passed
    assert "residual" in result.message


def test_reusing_one_output_buffer_is_caught():
    buffer = generate_input(2, 8, 2, 0)
    assert not benchmark(lambda data: buffer.copy_(ref_kernel(data))).passed


def test_overwriting_the_input_is_caught():
    assert not benchmark(lambda data: data.copy_(ref_kernel(data))).passed


# The ordinary report


def test_no_mode_tests_then_benchmarks(run, tmp_path, capsys):
    source = RIGHT + "def route_name(batch, n):\n    return f'route-{batch}-{n}'\n"
    assert run(source, "--shapes", "16x32,2x5", "--json", tmp_path / "out.json") == 0
    report = json.loads((tmp_path / "out.json").read_text())
    first, second = report["benchmarks"]
    assert [row["seed"] for row in report["tests"]] == [53124, 5]
    assert (first["route"], second["route"]) == ("route-16-32", "route-2-5")
    assert 0 < first["tolerance_share"] < 1
    assert report["geomean_us"] == pytest.approx((first["us"] * second["us"]) ** 0.5, abs=1e-3)
    assert report["geomean_torch_us"] == pytest.approx((first["torch_us"] * second["torch_us"]) ** 0.5, abs=1e-3)
    printed = capsys.readouterr().out
    assert printed.index("2 of 2 tests passed") < printed.index("route-16-32") < printed.index("geomean")
    assert ("NOT the GPU kernels" in printed) == (not torch.cuda.is_available())


@pytest.mark.parametrize("mode", ["test", "benchmark"])
def test_a_wrong_result_fails_the_report_and_gets_no_score(run, cases_file, capsys, mode):
    assert run(WRONG_AT_16, mode, "--cases", cases_file) == 112
    printed = capsys.readouterr().out
    assert printed.count("FAIL") == 1
    assert "geomean" not in printed


@pytest.mark.parametrize(
    ("source", "complaint"),
    [("x = 1\n", "defines no function custom_kernel"), ("import absent_module\n", "No module named 'absent_module'")],
)
def test_an_unusable_submission_is_explained(run, capsys, source, complaint):
    assert run(source, "test") == 2
    assert complaint in capsys.readouterr().err


def test_a_missing_submission_is_explained(tmp_path, capsys):
    assert harness.main(["--submission", str(tmp_path / "absent.py")]) == 2
    assert "no submission at" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["race"], "invalid choice"),
        (["--shapes", "4x"], "BATCHxN"),
        (["--shapes", "0x8"], "positive sizes"),
        (["audit", "cases.txt"], "takes no cases file"),
        (["--json", "absent/out.json"], "existing folder"),
    ],
)
def test_bad_arguments_are_explained(capsys, arguments, complaint):
    with pytest.raises(SystemExit, match="2"):
        harness.main(arguments)
    assert complaint in capsys.readouterr().err


# The runner's protocol


def test_protocol_reports_each_test_then_the_check(run_protocol):
    code, log = run_protocol(WRONG_AT_16, "test")
    assert code == 112
    first, second = (["spec", "status", last] for last in ("message", "error"))
    assert list(log) == ["test-count", *(f"test.0.{k}" for k in first), *(f"test.1.{k}" for k in second), "check"]
    assert [log[key] for key in ("test-count", "test.0.status", "test.1.status")] == ["2", "pass", "fail"]
    assert (log["test.1.spec"], log["check"]) == (LINES[1], "fail")


@pytest.mark.parametrize("mode", ["benchmark", "leaderboard"])
def test_protocol_reports_times_in_nanoseconds(run_protocol, mode):
    code, log = run_protocol(RIGHT, mode)
    assert (code, log["benchmark-count"], log["check"]) == (0, "2", "pass")
    fields = {key.split(".")[2]: value for key, value in log.items() if key.startswith("benchmark.1.")}
    assert list(fields) == ["spec", "runs", "mean", "std", "err", "best", "worst"]
    assert 1000 < float(fields["best"]) <= float(fields["mean"]) <= float(fields["worst"])


def test_protocol_puts_an_exception_on_one_line(run_protocol):
    code, log = run_protocol("def custom_kernel(data):\n    raise OSError('two\\nlines')\n", "benchmark")
    assert (code, log["benchmark.0.status"], log["benchmark.0.error"]) == (112, "fail", "OSError: two lines")


def test_protocol_profiles_the_first_case_alone(run_protocol):
    code, log = run_protocol(WRONG_AT_16, "profile")
    assert (code, log["benchmark-count"], log["benchmark.0.spec"], log["check"]) == (0, "1", LINES[0], "pass")


@pytest.mark.parametrize("descriptor", [None, "stdout", "9999"])
def test_protocol_without_a_descriptor_exits_with_111(run, cases_file, monkeypatch, capsys, descriptor):
    if descriptor:
        monkeypatch.setenv("POPCORN_FD", descriptor)
    assert run(RIGHT, "test", cases_file) == 111
    assert "POPCORN_FD" in capsys.readouterr().err


def test_the_three_files_work_alone_as_the_runner_starts_them(tmp_path, cases_file):
    for name in ("task.py", "reference.py", "eval.py"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "submission.py").write_text("from task import input_t, output_t\n" + RIGHT)
    with (tmp_path / "log").open("w") as sink:
        environment = os.environ | {"POPCORN_FD": str(sink.fileno())}
        command = [sys.executable, "eval.py", "test", cases_file.name]
        subprocess.run(command, cwd=tmp_path, env=environment, pass_fds=[sink.fileno()], check=True)
    assert (tmp_path / "log").read_text().endswith("\ncheck: pass\n")


ROUTED = f"""{RIGHT}
import os
class NoRouteError(Exception):
    pass
def current_routing():
    if os.environ["FASTCHOL_ENGINE"] != "mathdx":
        raise ValueError("unknown engine")
def route_name(batch, n):
    if n > 8:
        raise NoRouteError(f"nothing for n = {{n}}")
    return os.environ["FASTCHOL_ENGINE"]
"""


def test_a_forced_engine_runs_the_shapes_that_it_serves(run, cases_file, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FASTCHOL_ENGINE", "")
    assert run(ROUTED, "test", "--cases", cases_file, "--engine", "mathdx", "--json", tmp_path / "out.json") == 0
    assert [(row["n"], row["route"]) for row in json.loads((tmp_path / "out.json").read_text())["tests"]] == [
        (8, "mathdx")
    ]
    assert "Left out: nothing for n = 16" in capsys.readouterr().out
    for source, flags, complaint in (
        (ROUTED, ("--engine", "mathdx", "--shapes", "16"), "serves none"),
        (ROUTED, ("--engine", "other"), "unknown engine"),
        (RIGHT, ("--engine", "mathdx"), "need a file from tools/bundle.py"),
    ):
        assert run(source, "test", "--cases", cases_file, *flags) == harness.EXIT_USAGE
        assert complaint in capsys.readouterr().err


def test_the_tuner_needs_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert harness.main(["tune"]) == harness.EXIT_USAGE
    assert "there is none" in capsys.readouterr().err


def test_the_help_says_what_each_mode_does_and_builds_no_environment(tmp_path):
    for name in ("run", "task.py", "reference.py", "eval.py"):
        shutil.copy(ROOT / name, tmp_path)
    lines = subprocess.check_output([tmp_path / "run", "eval", "audit", "--help"], text=True).splitlines()
    described = {line.split()[0] for line in lines if len(line.split()) > 4}
    assert described >= {*harness.RUNNER_MODES, *harness.CHECK_MODES, *harness.TUNER_MODES, "--quick"}
    assert not (tmp_path / ".venv").exists()
