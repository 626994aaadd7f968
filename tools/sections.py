"""The record's sections: what each one runs, and which code its result depends on.

To add one, write a script that takes `--json FILE` and writes an object with `passed` there, and give it a line in
`SECTIONS`. To show it in the docs, see tables.py.
"""

import hashlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TextIO
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent

# Settings of the caller's shell that would change what is measured.
IGNORED_VARIABLES = ("FASTCHOL_PRECISION", "FASTCHOL_PORTABLE", "FASTCHOL_ENGINE", "FASTCHOL_ROUTES", "POPCORN_SEED")

GUARD_VERDICT = re.compile(r"\bvoid request_redo\([^{;]*\{")  # the opening of the CUDA function

Record = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """What the caller chose. A section's command refers to it as {submission}, {baseline}, {shapes} and {quick}."""

    submission: Path
    baseline: Path | None = None
    shapes: str | None = None
    quick: bool = False

    def expand(self, word: str) -> list[str]:
        return {
            "{submission}": ["--submission", str(self.submission.resolve())],
            "{baseline}": [str(self.baseline.resolve())] if self.baseline else [],
            "{shapes}": ["--shapes", self.shapes] if self.shapes else [],
            "{quick}": ["--quick"] if self.quick else [],
        }.get(word, [word])


@dataclass(frozen=True)
class Job:
    """One section about to be measured, with a folder of its own and the record so far."""

    section: "Section"
    run: Run
    record: Record
    scratch: Path
    log: TextIO | None  # None for the terminal

    def python(self, *arguments: str, **variables: str) -> int:
        """Runs the section's command, with more arguments and variables, and returns the exit code."""
        words = [each for word in self.section.command.split() for each in self.run.expand(word)]
        environment = {key: value for key, value in os.environ.items() if key not in IGNORED_VARIABLES}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), environment.get("PYTHONPATH")]))
        environment |= {**self.section.variables, **variables}
        command = [sys.executable, *words, *arguments]
        return subprocess.run(command, cwd=ROOT, env=environment, stdout=self.log, stderr=self.log).returncode


def report(job: Job, *arguments: str, **variables: str) -> Record:
    """What the command writes to `--json`."""
    results = job.scratch / "results.json"
    exit_code = job.python(*arguments, "--json", str(results), **variables)
    if not results.is_file():
        return {"passed": False, "error": f"the command ended with exit code {exit_code} and no results"}
    written = json.loads(results.read_text(encoding="utf-8"))
    return {key: value for key, value in written.items() if key not in ("mode", "device", "torch")}


def with_empty_caches(job: Job) -> Record:
    caches = ("FASTCHOL_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
    return report(job, **{name: tempfile.mkdtemp(dir=job.scratch) for name in caches})


def with_torchs_times(job: Job) -> Record:
    """A table of benchmarks that takes torch's times from `score`, if that is there."""
    score = job.record.get("score", {})
    if not score.get("passed"):
        return report(job)
    torch_us = {(row["batch"], row["n"]): row["torch_us"] for row in score["benchmarks"]}
    table = report(job, "--no-torch")
    rows = table.get("benchmarks", [])
    if rows and all((row["batch"], row["n"]) in torch_us for row in rows):
        for row in rows:
            row["torch_us"] = torch_us[row["batch"], row["n"]]
        table["geomean_torch_us"] = round(statistics.geometric_mean(row["torch_us"] for row in rows), 3)
    return table


def without_the_guard(job: Job) -> Record:
    """Passes if the audit catches a copy of the submission whose guard never asks for a redo."""
    source, found = GUARD_VERDICT.subn(r"\g<0> return;", job.run.submission.read_text(encoding="utf-8"))
    if not found:
        return {"passed": False, "error": "the submission has no guard to switch off"}
    copy = job.scratch / "unguarded.py"
    copy.write_text(source, encoding="utf-8")
    audit = report(replace(job, run=replace(job.run, submission=copy)))
    if "error" in audit:
        return audit
    failures = [failure["name"] for failure in audit["failures"]]
    return {"passed": 0 < len(failures) < audit["counted"], "counted": audit["counted"], "failures": failures}


def read_junit(path: Path) -> Record:
    """Counts the outcomes in pytest's JUnit report, and names the tests that failed."""
    passes, skips, failures = 0, 0, []
    for case in ElementTree.parse(path).iter("testcase"):
        if case.find("failure") is not None or case.find("error") is not None:
            failures.append(f"{case.get('classname')}::{case.get('name')}")
        elif case.find("skipped") is not None:
            skips += 1
        else:
            passes += 1
    return {"passed": passes > 0 and not failures, "passes": passes, "skips": skips, "failures": failures}


def pytest_report(job: Job, *arguments: str) -> Record:
    junit = job.scratch / "junit.xml"
    exit_code = job.python(*arguments, "-q", "--tb=short", "--durations=10", f"--junitxml={junit}")
    if not junit.is_file():
        return {"passed": False, "error": f"pytest ended with exit code {exit_code} and no report"}
    outcome = read_junit(junit)
    return outcome | {"passed": outcome["passed"] and exit_code == 0}


def shared_gpu_tests(job: Job) -> Record:
    return pytest_report(
        job, "-m", "gpu and not alone", "--numprocesses=logical", "--maxprocesses=10", "--dist=worksteal"
    )


@dataclass(frozen=True)
class Section:
    """A command's arguments to `python`, and the patterns of the files that decide its result, besides its script.

    A section with no `lane` has the GPU to itself, as anything timed must. Lanes run side by side, and the sections of
    one lane in turn. Between them, the lanes must fit the card's memory.
    """

    command: str
    reads: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    measure: Callable[[Job], Record] = report
    lane: str | None = None

    def files(self) -> list[Path]:
        patterns = (*self.reads, *(word for word in self.command.split() if word.endswith(".py")))
        found = {path for pattern in patterns for path in ROOT.glob(pattern)}
        return sorted(path for path in found if path.is_file() and "__pycache__" not in path.parts)

    def key(self, run: Run) -> str:
        """A hash of all that the section measures. It is the same in any copy of the tree."""
        given = {
            "{submission}": run.submission.read_bytes(),
            "{baseline}": run.baseline and run.baseline.read_bytes(),
            "{shapes}": run.shapes,
            "{quick}": run.quick,
        }
        command = [given.get(word, word) for word in self.command.split()]
        files = [(path.relative_to(ROOT).as_posix(), path.read_bytes()) for path in self.files()]
        return hashlib.sha256(repr((command, sorted(self.variables.items()), files)).encode()).hexdigest()


HARNESS = ("eval.py", "reference.py", "task.py")
AUDIT = (*HARNESS, "checks/audit.py", "checks/errors.py", "checks/inputs.py", "checks/adversarial.py")
TIMING = (*HARNESS, "src/fastchol/tuning/timing.py")
PACKAGE = ("src/fastchol/**/*",)
TESTS = (*HARNESS, *PACKAGE, "submission.py", "checks/*.py", "examples/*.py", "tests/**/*")

FULL = {"FASTCHOL_PRECISION": "full"}
QUICK_TABLE = "eval.py benchmark {submission} {shapes} --quick"

# In the order of running. The lanes come early, as they also compile most kernels, side by side.
SECTIONS: dict[str, Section] = {
    "cold_start": Section("eval.py test {submission} {shapes}", HARNESS, measure=with_empty_caches),
    "audit": Section("eval.py audit {submission} {shapes}", AUDIT, lane="large"),
    "audit_full_precision": Section("eval.py audit {submission} {shapes}", AUDIT, FULL, lane="large"),
    "accuracy": Section(
        "eval.py accuracy {submission} {shapes}", (*HARNESS, "checks/accuracy.py", "checks/errors.py"), lane="small"
    ),
    "audit_unguarded": Section(
        "eval.py audit {submission} --shapes 16x512,4x1024", AUDIT, measure=without_the_guard, lane="small"
    ),
    "operations_accuracy": Section(
        "-m checks.operations", (*AUDIT, *PACKAGE, "checks/operations.py", "checks/ratios.py"), lane="operations"
    ),
    "audit_float64": Section(
        "-m checks.float64", (*AUDIT, *PACKAGE, "checks/float64.py", "checks/ratios.py"), lane="float64"
    ),
    "gpu_tests": Section("-m pytest", TESTS, measure=shared_gpu_tests, lane="tests"),
    "score": Section("eval.py benchmark {submission} {shapes} {quick} --seconds 5", HARNESS),
    "score_full_precision": Section(QUICK_TABLE, HARNESS, FULL, with_torchs_times),
    "score_portable": Section(QUICK_TABLE, HARNESS, {"FASTCHOL_PORTABLE": "1"}, with_torchs_times),
    "loose": Section(
        "eval.py benchmark {submission} --shapes 16384,32768 --quick --no-torch",
        HARNESS,
        {"FASTCHOL_PRECISION": "loose"},
    ),
    "validate": Section("eval.py validate {submission} {shapes}", (*HARNESS, "checks/validate.py")),
    "sweeps": Section("tools/sweeps.py {submission}", TIMING),
    "api": Section("tools/time_api.py --no-torch", (*TIMING, *PACKAGE)),
    "jobs": Section("tools/time_jobs.py", PACKAGE),
    "operations": Section("tools/time_operations.py", (*TIMING, *PACKAGE)),
    "operations_float64": Section("tools/time_operations.py --dtype float64", (*TIMING, *PACKAGE)),
    "engines": Section("-m fastchol engines {shapes} --precision fast --no-torch", PACKAGE),
    "baseline": Section("tools/compare.py {baseline} {submission} {shapes}", TIMING),
    "gpu_tests_alone": Section("-m pytest -m alone", TESTS, measure=pytest_report),
}
