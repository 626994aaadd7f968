"""Measure submission.py on the card at hand and write the record, benchmarks/h100.json.

Each section runs in a process of its own, and the file is rewritten after each. A section that is skipped keeps its
result from an existing record of the same submission on the same machine. docs/harness.md describes the format.
"""

import argparse
import hashlib
import importlib.metadata
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
DEFAULT_RECORD = ROOT / "benchmarks" / "h100.json"
FORMAT_VERSION = 1

# Settings of the caller's shell that would change what is measured.
IGNORED_VARIABLES = ("FASTCHOL_PRECISION", "FASTCHOL_PORTABLE", "FASTCHOL_ENGINE", "FASTCHOL_ROUTES", "POPCORN_SEED")

GUARD_VERDICT = "if (atomicExch(args.control->words + matrix"  # request_redo, in protocol.cuh

Record = dict[str, Any]


class RecordError(Exception):
    """A record that cannot be read, or cannot be written where it was asked for."""


def load_record(path: Path) -> Record:
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise RecordError(f"cannot read the record {path}: {error}") from error
    if not isinstance(record, dict) or "format_version" not in record:
        raise RecordError(f"{path} is not a record: it has no format_version")
    if record["format_version"] != FORMAT_VERSION:
        raise RecordError(
            f"{path} has format version {record['format_version']!r}, and these tools read version {FORMAT_VERSION}: "
            "make it again with tools/record.py"
        )
    return record


def save_record(record: Record, path: Path) -> None:
    """Replace the file in one step, so that a run cut short leaves a whole record."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    partial.replace(path)


def package_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def driver_version() -> str | None:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.partition("\n")[0].strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def new_record(submission: Path) -> Record:
    """The fields that say what is measured, and on what."""
    import torch  # slow to import, and not needed for reading a record

    return {
        "format_version": FORMAT_VERSION,
        "submission_sha256": hashlib.sha256(submission.read_bytes()).hexdigest(),
        "card": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        "versions": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "driver": driver_version(),
            **{name: package_version(name) for name in ("cuda-bindings", "nvidia-cuda-nvrtc")},
        },
    }


def earlier_sections(record: Record, path: Path) -> Record:
    """The sections already at `path`, if they measured the same file on the same card and versions."""
    try:
        earlier = load_record(path)
    except RecordError:
        return {}
    if any(earlier.get(key) != value for key, value in record.items()):
        return {}
    return {name: earlier[name] for name in SECTIONS if name in earlier}


def read_junit(path: Path) -> Record:
    """Count the outcomes in pytest's JUnit report, and name the tests that failed."""
    passes, skips, failures = 0, 0, []
    for case in ElementTree.parse(path).iter("testcase"):
        if case.find("failure") is not None or case.find("error") is not None:
            failures.append(f"{case.get('classname')}::{case.get('name')}")
        elif case.find("skipped") is not None:
            skips += 1
        else:
            passes += 1
    return {"passed": passes > 0 and not failures, "passes": passes, "skips": skips, "failures": failures}


class Recorder:
    """Measures the sections of one record."""

    def __init__(self, record: Record, submission: Path, scratch: Path, eval_options: Sequence[str]) -> None:
        self.record = record
        self.scratch = scratch
        self.submission = submission.resolve()
        self.eval_command = [str(ROOT / "eval.py"), "--submission", str(submission.resolve()), *eval_options]
        self.environment = {key: value for key, value in os.environ.items() if key not in IGNORED_VARIABLES}

    def python(self, *arguments: str, **variables: str) -> int:
        return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=self.environment | variables).returncode

    def evaluate(self, *arguments: str, **variables: str) -> Record:
        return self.report_of(*self.eval_command, *arguments, **variables)

    def report_of(self, script: str, *arguments: str, **variables: str) -> Record:
        results = self.scratch / "results.json"
        results.unlink(missing_ok=True)
        exit_code = self.python(script, *arguments, "--json", str(results), **variables)
        if not results.is_file():
            return {"passed": False, "error": f"{Path(script).name} ended with exit code {exit_code} and no results"}
        report = json.loads(results.read_text(encoding="utf-8"))
        return {key: value for key, value in report.items() if key not in ("mode", "device", "torch")}

    def cold_start(self) -> Record:
        """The 17 tests with empty compile caches, which later sections then share. Its wall time is the measure."""
        for variable in ("FASTCHOL_CACHE_DIR", "TRITON_CACHE_DIR"):
            self.environment[variable] = tempfile.mkdtemp(dir=self.scratch)
        return self.evaluate("test")

    def score(self) -> Record:
        return self.evaluate("benchmark")

    def variant_score(self, **variables: str) -> Record:
        """The table under other settings, with torch's times taken from the main table if there is one."""
        main_table = self.record.get("score", {})
        if not main_table.get("passed"):
            return self.evaluate("benchmark", "--quick", **variables)
        torch_us = {(row["batch"], row["n"]): row["torch_us"] for row in main_table["benchmarks"]}
        table = self.evaluate("benchmark", "--quick", "--no-torch", **variables)
        rows = table.get("benchmarks", [])
        if rows and all((row["batch"], row["n"]) in torch_us for row in rows):
            for row in rows:
                row["torch_us"] = torch_us[row["batch"], row["n"]]
            table["geomean_torch_us"] = round(statistics.geometric_mean(row["torch_us"] for row in rows), 3)
        return table

    def sweeps(self) -> Record:
        return self.report_of(str(ROOT / "tools" / "sweeps.py"), "--submission", str(self.submission))

    def audit_unguarded(self) -> Record:
        """Passes if the audit catches a copy of the submission whose guard never asks for a redo."""
        source = self.submission.read_text(encoding="utf-8")
        if source.count(GUARD_VERDICT) != 1:
            return {"passed": False, "error": "the submission has no guard to switch off"}
        copy = self.scratch / "unguarded.py"
        copy.write_text(source.replace(GUARD_VERDICT, f"return; {GUARD_VERDICT}"), encoding="utf-8")
        report = self.evaluate("audit", "--submission", str(copy), "--shapes", "16x512,4x1024")
        failures = [failure["name"] for failure in report.get("failures", [])]
        return {"passed": 0 < len(failures) < report["counted"], "counted": report.get("counted"), "failures": failures}

    def gpu_tests(self) -> Record:
        junit = self.scratch / "junit.xml"
        exit_code = self.python("-m", "pytest", "-m", "gpu", "-q", "--tb=short", f"--junitxml={junit}")
        if not junit.is_file():
            return {"passed": False, "error": f"pytest ended with exit code {exit_code} and no report"}
        outcome = read_junit(junit)
        return outcome | {"passed": outcome["passed"] and exit_code == 0}


SECTIONS: dict[str, Callable[[Recorder], Record]] = {
    "cold_start": Recorder.cold_start,
    "score": Recorder.score,
    "validate": lambda recorder: recorder.evaluate("validate"),
    "audit": lambda recorder: recorder.evaluate("audit"),
    "score_full_precision": lambda recorder: recorder.variant_score(FASTCHOL_PRECISION="full"),
    "score_portable": lambda recorder: recorder.variant_score(FASTCHOL_PORTABLE="1"),
    "audit_full_precision": lambda recorder: recorder.evaluate("audit", FASTCHOL_PRECISION="full"),
    "audit_unguarded": Recorder.audit_unguarded,
    "sweeps": Recorder.sweeps,
    "gpu_tests": Recorder.gpu_tests,
}


def summary_line(name: str, section: Record) -> str:
    line = f"{name:<22}{'pass' if section['passed'] else 'FAIL'}{section['wall_seconds']:>8.1f} s"
    if "geomean_us" in section and "geomean_torch_us" in section:
        line += f"  {section['geomean_us']:.1f} us, {section['geomean_torch_us'] / section['geomean_us']:.2f}x torch"
    return line


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Sections, in order: {', '.join(SECTIONS)}.")
    parser.add_argument("--output", type=Path, default=DEFAULT_RECORD, metavar="FILE", help="write the record here")
    parser.add_argument("--submission", type=Path, default=ROOT / "submission.py", metavar="FILE")
    parser.add_argument("--shapes", metavar="LIST", help="eval.py's shape filter, for a partial record")
    parser.add_argument("--quick", action="store_true", help="eval.py's quick setting for the main table too")
    choice = parser.add_mutually_exclusive_group()
    for flag, text in (("--skip", "leave these sections out"), ("--only", "run these sections alone")):
        choice.add_argument(flag, nargs="+", action="extend", choices=SECTIONS, metavar="SECTION", help=text)
    args = parser.parse_args(argv)
    if not args.submission.is_file():
        parser.error(f"no submission at {args.submission}")
    if args.output.is_dir():
        parser.error(f"--output needs a file name, got the folder {args.output}")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    record = new_record(args.submission)
    if args.output.resolve() == DEFAULT_RECORD and ("H100" not in record["card"] or args.shapes):
        message = f"{DEFAULT_RECORD.name} is for every shape on an H100, and this run is on: {record['card']}"
        print(f"record.py: {message}. Name another file with --output.", file=sys.stderr)
        return 2

    names = [name for name in SECTIONS if name in (args.only or SECTIONS) and name not in (args.skip or ())]
    record |= {name: section for name, section in earlier_sections(record, args.output).items() if name not in names}
    options = (["--quick"] if args.quick else []) + (["--shapes", args.shapes] if args.shapes else [])
    save_record(record, args.output)
    with tempfile.TemporaryDirectory() as scratch:
        recorder = Recorder(record, args.submission, Path(scratch), options)
        for name in names:
            print(f"\n=== {name}", flush=True)
            began = time.perf_counter()
            section = SECTIONS[name](recorder)
            record[name] = {"wall_seconds": round(time.perf_counter() - began, 1)} | section
            save_record(record, args.output)
            print(f"=== {summary_line(name, record[name])}", flush=True)

    print(f"\nWrote {args.output} for {record['card']}")
    for name in SECTIONS:
        print(summary_line(name, record[name]) if name in record else f"{name:<22}skipped")
    return 0 if all(record[name]["passed"] for name in names) else 1


if __name__ == "__main__":
    sys.exit(main())
