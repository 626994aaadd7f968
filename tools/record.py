"""Measure the project on the card at hand, and bring the record, benchmarks/h100.json, up to date.

Only sections that are missing, failed or stale are run: a section is stale when code that it measured has changed.
Each runs in a process of its own, under a time limit, and the file is rewritten after each.
docs/harness.md describes the format.
"""

import argparse
import hashlib
import importlib.metadata
import itertools
import json
import platform
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "src"))

from fastchol.tuning.outputs import check_outputs, replace_text
from interpreters import Interpreter
from sections import ROOT, SECTIONS, Job, Record, Run

__all__ = ["DEFAULT_RECORD", "ROOT", "SECTIONS", "Record", "RecordError", "load_record", "save_record"]

DEFAULT_RECORD = ROOT / "benchmarks" / "h100.json"
FORMAT_VERSION = 1

# Each engine's compiler. One that is not installed has the version null.
COMPILERS = (
    *("cuda-bindings", "nvidia-cuda-nvrtc", "triton"),
    *("nvmath-python", "numba-cuda", "nvidia-libmathdx-cu13", "nvidia-cutlass-dsl"),
)


class RecordError(Exception):
    """A record that cannot be read, or cannot be written where it was asked for."""


def load_record(path: Path) -> Record:
    try:
        record = json.loads(path.read_text(encoding="utf-8-sig"))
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
    replace_text(path, json.dumps(record, indent=1) + "\n")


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
            **{name: package_version(name) for name in COMPILERS},
        },
    }


def is_stale(name: str, record: Record, run: Run) -> bool:
    """A section of release 0.1 has no key, so nothing shows that it is fresh."""
    return bool(record[name].get("key") != SECTIONS[name].key(run))


def kept_sections(earlier: Record, record: Record, run: Run) -> Record:
    """What still holds of an earlier record: nothing from another machine, and nothing stale of another submission."""
    versions = earlier.get("versions", {})
    if earlier.get("card") != record["card"] or any(record["versions"].get(key) != versions[key] for key in versions):
        return {}
    same_submission = earlier.get("submission_sha256") == record["submission_sha256"]
    return {
        name: earlier[name]
        for name in SECTIONS
        if name in earlier and (same_submission or not is_stale(name, earlier, run))
    }


class Interpreters:
    """Those of one run. The warm sections' start side by side, and each then waits for its turn."""

    def __init__(self) -> None:
        self.started: dict[str, Interpreter] = {}
        self.closed = False

    def start(self, names: Sequence[str]) -> None:
        self.started |= {name: SECTIONS[name].interpreter() for name in names if SECTIONS[name].warm}
        self.prepare(names[:1])

    def prepare(self, names: Sequence[str]) -> None:
        """Opening a GPU disturbs a timing, so this is for when there is none."""
        for name in self.started.keys() & names:
            self.started[name].prepare(SECTIONS[name].modules)

    def wait_until_ready(self) -> None:
        for interpreter in self.started.values():
            interpreter.wait_until_ready()

    def take(self, name: str, **variables: str) -> Interpreter:
        if self.closed:
            raise KeyboardInterrupt  # in a lane's thread, which the user's own interrupt does not reach
        if name not in self.started:
            self.started[name] = SECTIONS[name].interpreter(**variables)
        return self.started[name]

    def close(self) -> None:
        self.closed = True
        for interpreter in list(self.started.values()):
            interpreter.close()


def measure_sections(
    names: Sequence[str], record: Record, run: Run, output: Path, interpreters: Interpreters, run_began: float
) -> None:
    lock = threading.Lock()  # over the record and the terminal
    shared: Record = {}
    done: list[str] = []

    def measure(name: str) -> None:
        section, began = SECTIONS[name], time.perf_counter()
        key = section.key(run)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            log, start = Path(scratch) / "log", partial(interpreters.take, name)
            log.touch()
            try:
                job = Job(section, run, record, Path(scratch), log if section.lane else None, start, shared)
                result = section.measure(job)
            except Exception as error:  # results of an unexpected form must not cost the other sections
                result = {"passed": False, "error": repr(error)}
            with lock:
                done.append(name)
                now = time.perf_counter()
                record[name] = {"wall_seconds": round(now - began, 1), "key": key} | result
                record["last_run"] = {"sections": done, "wall_seconds": round(now - run_began, 1)}
                save_record(record, output)
                print(f"{log.read_text(errors='replace')}=== {summary_line(name, record, run)}\n", flush=True)

    def run_lane(lane: Sequence[str]) -> None:
        for name in lane:
            measure(name)

    # The leaderboard's rounds are sensitive to the host, so the score is taken before any other process starts.
    first, others = [name for name in names if name == "score"], [name for name in names if name != "score"]
    run_lane(first)
    interpreters.start(others)
    for side_by_side, neighbours in itertools.groupby(others, lambda name: SECTIONS[name].lane is not None):
        lanes: dict[str | None, list[str]] = {}
        for name in neighbours:
            lanes.setdefault(SECTIONS[name].lane, []).append(name)
        if side_by_side:
            interpreters.prepare([name for name in names if not SECTIONS[name].lane])
            with ThreadPoolExecutor(len(lanes)) as pool:
                try:
                    list(pool.map(run_lane, lanes.values()))
                except KeyboardInterrupt:
                    interpreters.close()  # or the pool would wait for the lanes
                    raise
        else:
            interpreters.wait_until_ready()
            run_lane(lanes[None])


def summary_line(name: str, record: Record, run: Run) -> str:
    if name not in record:
        return f"{name:<22}skipped"
    section = record[name]
    line = f"{name:<22}{'pass' if section['passed'] else 'FAIL'}{section['wall_seconds']:>8.1f} s"
    if "geomean_us" in section and "geomean_torch_us" in section:
        line += f"  {section['geomean_us']:.1f} us, {section['geomean_torch_us'] / section['geomean_us']:.2f}x torch"
    if "error" in section:
        line += f"  {section['error']}"
    return line + ("  stale" if name in available_sections(run) and is_stale(name, record, run) else "")


def available_sections(run: Run) -> list[str]:
    return [name for name, section in SECTIONS.items() if run.baseline or "{baseline}" not in section.command]


def due_sections(record: Record, run: Run) -> list[str]:
    return [
        name
        for name in available_sections(run)
        if name not in record or not record[name]["passed"] or is_stale(name, record, run)
    ]


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Sections, in order: {', '.join(SECTIONS)}.")
    add = parser.add_argument
    add("--output", type=Path, default=DEFAULT_RECORD, metavar="FILE", help="the record to bring up to date")
    add("--submission", type=Path, default=ROOT / "submission.py", metavar="FILE")
    add("--baseline", type=Path, metavar="FILE", help="an earlier submission.py to time against this one")
    add("--shapes", metavar="LIST", help="eval.py's shape filter, for a partial record")
    add("--quick", action="store_true", help="eval.py's quick setting for the main table too")
    add("--all", action="store_true", help="run the fresh sections too")
    add("--patience", type=float, default=Run.patience, metavar="TIMES", help="of a section's usual time (20)")
    add("--status", action="store_true", help="run nothing; list the sections, and fail if any is due")
    choice = parser.add_mutually_exclusive_group()
    for flag, text in (("--skip", "leave these sections out"), ("--only", "run these sections alone, fresh or not")):
        choice.add_argument(flag, nargs="+", action="extend", choices=SECTIONS, metavar="SECTION", help=text)
    args = parser.parse_args(argv)
    for path in (args.submission, args.baseline):
        if path and not path.is_file():
            parser.error(f"no submission at {path}")
    if not 0 < args.patience <= 1000:
        parser.error(f"--patience must be between 0 and 1000, got {args.patience:g}")
    if "baseline" in (args.only or ()) and not args.baseline:
        parser.error("the section baseline needs --baseline FILE")
    return args


def update(args: argparse.Namespace, run: Run) -> bool:
    """Whether every section that was run has passed."""
    began = time.perf_counter()
    args.output.parent.mkdir(parents=True, exist_ok=True)
    check_outputs([args.output], [path for path in (run.submission, run.baseline) if path])
    # A file that is not a record is somebody's work, so the error from reading it stands.
    earlier = load_record(args.output) if args.output.exists() and args.output.stat().st_size else {}
    allowed = [name for name in available_sections(run) if name in (args.only or SECTIONS.keys() - (args.skip or ()))]
    record = new_record(run.submission)
    if args.output.resolve() == DEFAULT_RECORD and ("H100" not in record["card"] or run.shapes):
        raise RecordError(
            f"{DEFAULT_RECORD.name} is for every shape on an H100, and this run is on: {record['card']}. "
            "Name another file with --output"
        )
    record |= kept_sections(earlier, record, run)
    due = allowed if args.only or args.all else due_sections(record, run)
    names = [name for name in allowed if name in due]
    with closing(Interpreters()) as interpreters:
        measure_sections(names, record, run, args.output, interpreters, began)
    print(*(summary_line(name, record, run) for name in SECTIONS), sep="\n")
    print(f"Ran {len(names)} sections in {time.perf_counter() - began:.0f} s, for {args.output} on {record['card']}")
    return all(record[name]["passed"] for name in names)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    run = Run(args.submission, args.baseline, args.shapes, args.quick, args.patience)
    try:
        if not args.status:
            return 0 if update(args, run) else 1
        record = load_record(args.output)
    except (RecordError, ValueError, OSError) as error:
        print(f"record.py: {error}", file=sys.stderr)
        return 2
    print(*(summary_line(name, record, run) for name in SECTIONS), sep="\n")
    return 1 if due_sections(record, run) else 0


if __name__ == "__main__":
    sys.exit(main())
