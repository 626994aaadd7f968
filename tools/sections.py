"""The record's sections: what each one runs, and which code its result depends on.

To add one, write a script that takes `--json FILE` and writes an object with `passed` there, and give it a line in
`SECTIONS`. To show it in the docs, see tables.py.
"""

import hashlib
import json
import os
import re
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from interpreters import Interpreter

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
    patience: float = 20  # a section may take this many times its usual seconds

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
    log: Path | None  # None for the terminal
    start: Callable[..., Interpreter]  # gives the section's interpreter, for more variables if it is not `warm`
    shared: Record  # what the sections of this run leave for each other

    @property
    def seconds(self) -> float:
        return self.section.seconds * self.run.patience

    def python(self, *arguments: str, **variables: str) -> int | None:
        """Runs the section's command, with more arguments and variables. Returns the exit code, or None if cut off."""
        words = [each for word in self.section.command.split() for each in self.run.expand(word)]
        return self.start(**variables).run([*words, *arguments], self.seconds, self.log)

    def failure(self, exit_code: int | None) -> Record:
        ended = f"ended with exit code {exit_code} and no results"
        stopped = f"was stopped after {self.seconds:g} s: a larger --patience gives it longer"
        return {"passed": False, "error": f"the command {stopped if exit_code is None else ended}"}


def report(job: Job, *arguments: str, **variables: str) -> Record:
    """What the command writes to `--json`."""
    results = job.scratch / "results.json"
    exit_code = job.python(*arguments, "--json", str(results), **variables)
    try:
        written = json.loads(results.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return job.failure(exit_code)
    return {key: value for key, value in written.items() if key not in ("mode", "device", "torch")}


def audit_in(precision: str) -> Callable[[Job], Record]:
    """The first of the two audits that is due runs both."""

    def measure(job: Job) -> Record:
        both = job.shared["audits"] = job.shared.get("audits") or report(job)
        own: Record = both.get(precision) or both  # a failure of the command is a failure of both
        return own

    return measure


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
        if not case.get("name"):  # pytest was interrupted in this one
            continue
        if case.find("failure") is not None or case.find("error") is not None:
            failures.append(f"{case.get('classname')}::{case.get('name')}")
        elif case.find("skipped") is not None:
            skips += 1
        else:
            passes += 1
    return {"passed": passes > 0 and not failures, "passes": passes, "skips": skips, "failures": failures}


def pytest_report(job: Job, *arguments: str) -> Record:
    """A run that is cut off fails, and still counts the tests that it finished. Its log names each as it ends."""
    junit = job.scratch / "junit.xml"
    options = ("-v", "--tb=short", "--durations=15", "--continue-on-collection-errors", f"--junitxml={junit}")
    exit_code = job.python(*arguments, *options)
    try:
        outcome = read_junit(junit)
    except (OSError, ElementTree.ParseError):
        return job.failure(exit_code)
    return outcome | (job.failure(None) if exit_code is None else {"passed": outcome["passed"] and exit_code == 0})


def shared_gpu_tests(job: Job) -> Record:
    return pytest_report(
        job, "-m", "gpu and not alone", "--numprocesses=logical", "--maxprocesses=10", "--dist=worksteal"
    )


def lone_gpu_tests(job: Job) -> Record:
    """Only the files that have such tests are named, since collecting all takes seconds."""
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if b"mark.alone" in path.read_bytes()]
    return pytest_report(job, "-m", "alone", *map(str, files))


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
    seconds: float = 10  # about what it takes on an H100, beside the other lanes, with its kernels in the cache
    warm: bool = True  # its interpreter starts ahead of its turn, and imports torch
    modules: Sequence[str] = ()  # a timed section's interpreter imports these, and opens the GPU, while the lanes run

    def interpreter(self, **variables: str) -> Interpreter:
        environment = {key: value for key, value in os.environ.items() if key not in IGNORED_VARIABLES}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), environment.get("PYTHONPATH")]))
        return Interpreter(ROOT, {**environment, **self.variables, **variables}, self.warm)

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

API = ("fastchol.api.patch", "torch._dynamo")  # the second brings what custom ops and gradients import on first use

AUDITS = Section("tools/audit_precisions.py {submission} {shapes}", (*AUDIT, "tools/compare.py"), lane="a", seconds=60)
RANKED = Section("tools/time_ranked.py {submission} {shapes}", TIMING, measure=with_torchs_times, seconds=6)
RATIOS = (*AUDIT, *PACKAGE, "checks/ratios.py")

# In the order of running, which puts first what matters most if a run is cut short.
SECTIONS: dict[str, Section] = {
    "score": Section("eval.py benchmark {submission} {shapes} {quick} --seconds 0.8", HARNESS, seconds=30, warm=False),
    "audit": replace(AUDITS, measure=audit_in("fast")),
    "audit_full_precision": replace(AUDITS, measure=audit_in("full"), warm=False),
    "accuracy": Section(
        "eval.py accuracy {submission} {shapes}",
        (*HARNESS, "checks/accuracy.py", "checks/errors.py"),
        lane="b",
        seconds=30,
    ),
    "gpu_tests": Section("-m pytest", TESTS, measure=shared_gpu_tests, lane="c", seconds=90),
    "operations_accuracy": Section("-m checks.operations", (*RATIOS, "checks/operations.py"), lane="d", seconds=45),
    "audit_float64": Section("-m checks.float64", (*RATIOS, "checks/float64.py"), lane="d", seconds=18),
    "audit_unguarded": Section(
        "eval.py audit {submission} --shapes 16x512,4x1024", AUDIT, measure=without_the_guard, lane="e", seconds=25
    ),
    "cold_start": Section(
        "eval.py test {submission} {shapes}", HARNESS, measure=with_empty_caches, lane="b", seconds=25, warm=False
    ),
    "baseline": Section("tools/compare.py {baseline} {submission} {shapes}", TIMING, seconds=12),
    "operations": Section("tools/time_operations.py", (*TIMING, *PACKAGE), seconds=22, modules=API),
    "jobs": Section("tools/time_jobs.py", PACKAGE, seconds=14, modules=(*API, "gpytorch", "botorch")),
    "api": Section("tools/time_api.py --no-torch", (*TIMING, *PACKAGE), seconds=8, modules=API),
    "sweeps": Section("tools/sweeps.py {submission}", TIMING, seconds=9),
    "score_full_precision": replace(RANKED, variables={"FASTCHOL_PRECISION": "full"}),
    "score_portable": replace(RANKED, variables={"FASTCHOL_PORTABLE": "1"}),
    "loose": Section(
        "tools/time_ranked.py {submission} --shapes 32768 --no-torch",
        TIMING,
        {"FASTCHOL_PRECISION": "loose"},
        seconds=6,
    ),
    "validate": Section(
        "eval.py validate {submission} {shapes}",
        (*HARNESS, "checks/validate.py"),
        seconds=6,
        modules=("torch._dynamo",),
    ),
    "operations_float64": Section(
        "tools/time_operations.py --dtype float64", (*TIMING, *PACKAGE), seconds=22, modules=API
    ),
    "gpu_tests_alone": Section("-m pytest", TESTS, measure=lone_gpu_tests, seconds=35, modules=(*API, "hypothesis")),
    "engines": Section("-m fastchol engines {shapes} --precision fast --no-torch", PACKAGE, seconds=20),
}
