"""Test and time a submission the way the `cholesky` leaderboard does.

With a CASES_FILE it speaks the leaderboard runner's protocol, on the file descriptor named by POPCORN_FD.
docs/harness.md is the manual.

modes:
  (none)       test, then benchmark
  test         check the factors of the leaderboard's 17 test inputs
  benchmark    time the 15 ranked shapes against torch, checking every round
  leaderboard  the same, with the ranked run's longer limits
  profile      make one call inside the NVTX range custom_kernel, for a profiler
  audit        check the factors of hard but legal inputs, at ranked and ragged shapes
  accuracy     compare full precision's solves, log-determinants and breakdowns with torch's
  validate     run the organisers' application check, a natural-gradient logistic regression
  tune         time every candidate of every engine, and write a route table of the winners
  engines      time the route that each engine would take, and write no table

The first four need only task.py and reference.py beside this file. The next three are handed to checks/, and the last
two to the package in src/.
"""

import argparse
import importlib.machinery
import importlib.util
import json
import math
import os
import re
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import torch

from reference import FAMILIES, describe, generate_input, judge, ref_kernel
from task import BENCHMARKS, TESTS, Kernel, Shape, TestSpec

EXIT_USAGE = 2
EXIT_NO_DESCRIPTOR = 111
EXIT_WRONG_RESULT = 112
EXIT_BAD_CASES = 113

RUNNER_MODES = ("test", "benchmark", "leaderboard", "profile")
CHECK_MODES = ("audit", "accuracy", "validate")
TUNER_MODES = ("tune", "engines")

INPUT_BYTES = 256 << 20  # a round reads about this much input, in at most MAX_INPUTS calls
MAX_INPUTS = 50
SEED_STRIDE = 42
FLUSH_BYTES = 256 << 20

CPU_BENCHMARKS = [TestSpec(batch=2**16 // n**2, n=n, cond=2, seed=n) for n in (32, 64, 128, 256)]
CPU_NOTICE = "No GPU found: this run uses CPU tensors. These are NOT the GPU kernels, and the times are not a score."

ShapeFilter = Sequence[tuple[int | None, int]]  # a batch of None stands for any
Report = dict[str, Any]


class HarnessError(Exception):
    """A run that cannot start, with the exit code that says why."""

    def __init__(self, message: str, exit_code: int = EXIT_USAGE) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class WrongResult(Exception):
    """An output that the checker rejects."""


# Cases


class Case(NamedTuple):
    """An input's specification, and the line that reports it. The line never shows a secret seed."""

    spec: TestSpec
    line: str


def make_case(spec: TestSpec) -> Case:
    return Case(spec, "; ".join(f"{key}: {value}" for key, value in spec.items()))


def parse_spec(line: str) -> TestSpec:
    """Read a line such as `batch: 16; n: 32; cond: 2; seed: 53124`."""
    fields: dict[str, str] = {}
    for part in filter(str.strip, line.lower().split(";")):
        key, colon, value = (text.strip() for text in part.partition(":"))
        if not colon:
            raise ValueError(f"expected 'key: value', got {part.strip()!r}")
        if key not in TestSpec.__annotations__:
            raise ValueError(f"unknown key {key!r}: expected one of {', '.join(TestSpec.__annotations__)}")
        if key in fields:
            raise ValueError(f"{key} is given twice")
        fields[key] = value

    def integer(key: str, least: int) -> int:
        if key not in fields:
            raise ValueError(f"{key} is missing")
        if not re.fullmatch(r"\+?[0-9]+", fields[key]) or int(fields[key]) < least:
            raise ValueError(f"{key} must be an integer of at least {least}, got {fields[key]!r}")
        return int(fields[key])

    spec = TestSpec(batch=integer("batch", 1), n=integer("n", 1), cond=integer("cond", 0), seed=integer("seed", 0))
    if "case" in fields:
        if fields["case"] not in FAMILIES:
            raise ValueError(f"unknown case {fields['case']!r}: expected one of {', '.join(FAMILIES)}")
        spec["case"] = fields["case"]
    return spec


def read_cases(path: Path) -> list[Case]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise HarnessError(f"cannot read the cases file {path} as UTF-8 text: {error}", EXIT_BAD_CASES) from error
    cases = []
    for number, line in enumerate(lines, start=1):
        if line.strip():
            try:
                cases.append(make_case(parse_spec(line)))
            except ValueError as error:
                raise HarnessError(f"{path}, line {number} ({line.strip()!r}): {error}", EXIT_BAD_CASES) from error
    if not cases:
        raise HarnessError(f"{path} holds no cases", EXIT_BAD_CASES)
    return cases


def mix_secret_seed(cases: list[Case]) -> list[Case]:
    """Combine each seed with POPCORN_SEED, if that is set, by Cantor's pairing."""
    text = os.environ.get("POPCORN_SEED", "").strip()
    if not text:
        return cases
    try:
        secret = int(text)
    except ValueError:
        raise HarnessError("POPCORN_SEED must be an integer") from None
    mixed = []
    for spec, line in cases:
        total = spec["seed"] + secret
        mixed.append(Case({**spec, "seed": spec["seed"] + total * (total + 1) // 2}, line))
    return mixed


def parse_shapes(text: str) -> ShapeFilter:
    """Read `4096x32,512`: shapes as BATCHxN, or as N alone for every batch."""
    shapes = []
    for part in text.split(","):
        match = re.fullmatch(r"(?:([1-9][0-9]*)[x\u00d7])?([1-9][0-9]*)", part.strip().lower())
        if not match:
            raise argparse.ArgumentTypeError(f"expected positive sizes as BATCHxN or N, got {part!r}")
        shapes.append((int(match[1]) if match[1] else None, int(match[2])))
    return shapes


def select_shapes(listed: Sequence[Shape], wanted: ShapeFilter | None) -> list[Shape]:
    """The shapes that a filter names. One that is not listed is run all the same, at batch 1 if it gives none."""
    if wanted is None:
        return list(listed)
    chosen = []
    for batch, n in wanted:
        chosen += [shape for shape in listed if shape[1] == n and batch in (None, shape[0])] or [(batch or 1, n)]
    return list(dict.fromkeys(chosen))


def shape_of(case: Case) -> Shape:
    return case.spec["batch"], case.spec["n"]


def select_cases(listed: list[Case], wanted: ShapeFilter | None) -> list[Case]:
    if wanted is None:
        return listed
    chosen = []
    for batch, n in select_shapes([shape_of(case) for case in listed], wanted):
        matching = [case for case in listed if shape_of(case) == (batch, n)]
        chosen += matching or [make_case(TestSpec(batch=batch, n=n, cond=2, seed=n))]
    return chosen


# The submission


class Submission(NamedTuple):
    kernel: Kernel
    route_name: Callable[[int, int], str]
    serves: Callable[[Shape], bool] = lambda shape: True


def load_submission(path: Path, routed: bool = False, name: str = "submission") -> Submission:
    """Imports the file as `name`. `routed` says that it must honour an engine or a route table that was asked for."""
    if not path.is_file():
        raise HarnessError(f"no submission at {path}")
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(loader.name, loader, origin=str(path)))
    module.__file__ = str(path.resolve())
    sys.modules[loader.name] = module  # dataclasses and JIT compilers look a function's module up by name
    sys.path.append(str(path.resolve().parent))
    try:
        loader.exec_module(module)
    except Exception as error:
        traceback.print_exc()
        raise HarnessError(f"importing {path} failed: {describe(error)}") from error
    if not callable(getattr(module, "custom_kernel", None)):
        raise HarnessError(f"{path} defines no function custom_kernel")
    if not routed:
        return Submission(module.custom_kernel, getattr(module, "route_name", lambda batch, n: "-"))
    if not hasattr(module, "current_routing"):
        raise HarnessError(f"--engine and --routes need a file from tools/bundle.py, and {path} is not one")
    try:
        module.current_routing()
    except ValueError as error:
        raise HarnessError(str(error)) from error

    def serves(shape: Shape) -> bool:
        try:
            module.route_name(*shape)
        except module.NoRouteError as error:
            print(f"Left out: {error}")
            return False
        return True

    return Submission(module.custom_kernel, module.route_name, serves)


def served(submission: Submission, shapes: Sequence[Shape]) -> list[Shape]:
    """The shapes that a forced engine can take."""
    if kept := list(filter(submission.serves, dict.fromkeys(shapes))):
        return kept
    raise HarnessError("the engine serves none of these shapes")


def served_cases(submission: Submission, cases: list[Case]) -> list[Case]:
    shapes = served(submission, [shape_of(case) for case in cases])
    return [case for case in cases if shape_of(case) in shapes]


# Testing and timing


@dataclass(frozen=True)
class Budget:
    """The limits at which a benchmark stops, if its mean has not settled before."""

    rounds: int
    summed_seconds: float
    wall_seconds: float

    def is_spent(self, times_ns: Sequence[float], wall_seconds: float) -> bool:
        if len(times_ns) >= self.rounds:
            return True
        if len(times_ns) < 3 or wall_seconds < 0.1:
            return False
        timing = Timing.of(times_ns)
        return (
            timing.err < 0.001 * timing.mean
            or sum(times_ns) >= self.summed_seconds * 1e9
            or wall_seconds >= self.wall_seconds
        )


BENCHMARK_BUDGET = Budget(rounds=200, summed_seconds=10, wall_seconds=120)
RANKED_BUDGET = Budget(rounds=1000, summed_seconds=30, wall_seconds=120)
QUICK_BUDGET = Budget(rounds=200, summed_seconds=10, wall_seconds=0.4)


@dataclass(frozen=True)
class Timing:
    """Nanoseconds per call, over the rounds. The fields carry the protocol's names."""

    runs: int
    mean: float
    std: float
    err: float
    best: float
    worst: float

    @staticmethod
    def of(times_ns: Sequence[float]) -> "Timing":
        runs, mean = len(times_ns), statistics.fmean(times_ns)
        std = math.sqrt(sum((value - mean) ** 2 for value in times_ns) / max(runs - 1, 1))
        return Timing(runs, mean, std, std / math.sqrt(runs), min(times_ns), max(times_ns))


@dataclass
class Result:
    """What became of one case. `share` is the worst residual over its tolerance."""

    case: Case
    passed: bool
    message: str = ""
    share: float | None = None
    route: str = "-"
    timing: Timing | None = None
    torch_timing: Timing | None = None


class OutputChecker:
    """Checks each round's outputs against saved copies of the inputs.

    It does the whole work every time, as the leaderboard's runner does. That leaves the host's caches cold and the card
    rested, and both show in the next round's time.
    """

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        self.inputs = [data.clone() for data in inputs]
        self.share = 0.0

    def __call__(self, outputs: Sequence[torch.Tensor]) -> None:
        for data, output in zip(self.inputs, outputs, strict=True):
            verdict = judge(data, output)
            if not verdict.passed:
                raise WrongResult(verdict.message)
            self.share = max(self.share, verdict.share or 0.0)


def benchmark_inputs(spec: TestSpec) -> list[torch.Tensor]:
    count = max(1, min(MAX_INPUTS, INPUT_BYTES // (4 * spec["batch"] * spec["n"] ** 2)))
    specs: list[TestSpec] = [{**spec, "seed": spec["seed"] + SEED_STRIDE * index} for index in range(count)]
    return [generate_input(**each) for each in specs]


def time_round(kernel: Kernel, inputs: Sequence[torch.Tensor], outputs: list[torch.Tensor]) -> float:
    """The nanoseconds per call, for one call per input from a cold L2 cache. Their results replace `outputs`.

    The host's steps are the leaderboard's, in its order, since they count whenever they leave the GPU waiting.
    """
    if not inputs[0].is_cuda:
        began = time.perf_counter_ns()
        outputs[:] = [kernel(data) for data in inputs]
        return (time.perf_counter_ns() - began) / len(inputs)
    torch.cuda.synchronize()
    torch.empty(FLUSH_BYTES // 8, dtype=torch.int64, device="cuda").fill_(1)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    start.record()
    outputs[:] = [kernel(data) for data in inputs]
    end.record()
    torch.cuda.synchronize()
    return float(start.elapsed_time(end)) * 1e6 / len(inputs)


def time_kernel(
    kernel: Kernel, inputs: Sequence[torch.Tensor], budget: Budget, check: OutputChecker | None = None
) -> Timing:
    # Warming up on clones leaves the first timed round with pointers that the kernel has not seen.
    outputs = [kernel(data.clone()) for data in inputs]
    if check:
        check(outputs)
    times_ns: list[float] = []
    began = time.perf_counter()
    while not budget.is_spent(times_ns, time.perf_counter() - began):
        times_ns.append(time_round(kernel, inputs, outputs))
        if check:
            check(outputs)
    return Timing.of(times_ns)


def run_test(submission: Submission, case: Case) -> Result:
    try:
        data = generate_input(**case.spec)
        verdict = judge(data, submission.kernel(data.clone()))
        return Result(case, *verdict, route=submission.route_name(*shape_of(case)))
    except Exception as error:
        return Result(case, False, describe(error))


def run_benchmark(submission: Submission, case: Case, budget: Budget, with_torch: bool) -> Result:
    try:
        inputs = benchmark_inputs(case.spec)
        check = OutputChecker(inputs)
        timing = time_kernel(submission.kernel, inputs, budget, check)
        torch_timing = time_kernel(ref_kernel, check.inputs, QUICK_BUDGET) if with_torch else None
        return Result(case, True, "", check.share, submission.route_name(*shape_of(case)), timing, torch_timing)
    except WrongResult as error:
        return Result(case, False, str(error))
    except Exception as error:
        return Result(case, False, describe(error))


def run_benchmarks(submission: Submission, cases: list[Case], budget: Budget, with_torch: bool) -> Iterator[Result]:
    run_benchmark(submission, cases[0], budget, with_torch=False)  # unreported: it wakes the card and the allocator
    for case in cases:
        yield run_benchmark(submission, case, budget, with_torch)


def run_profile(submission: Submission, case: Case) -> Result:
    """One call inside the NVTX range `custom_kernel`, after one outside it that takes any compilation."""
    warm_up = run_test(submission, case)
    if not warm_up.passed or not torch.cuda.is_available():
        return warm_up

    def marked(data: torch.Tensor) -> torch.Tensor:
        torch.cuda.synchronize()
        with torch.cuda.nvtx.range("custom_kernel"):
            output = submission.kernel(data)
            torch.cuda.synchronize()
        return output

    return run_test(submission._replace(kernel=marked), case)


# The runner's protocol


def open_descriptor() -> TextIO:
    text = os.environ.get("POPCORN_FD", "")
    try:
        descriptor = int(text)
        os.write(descriptor, b"")
        return open(descriptor, "w", encoding="utf-8", buffering=1, closefd=False)
    except (ValueError, OverflowError, OSError):
        raise HarnessError(
            f"with a cases file, POPCORN_FD must name a writable file descriptor, got {text!r}. "
            "For an ordinary report on that file, pass it as --cases FILE",
            EXIT_NO_DESCRIPTOR,
        ) from None


def speak_protocol(sink: TextIO, mode: str, submission: Submission, cases: list[Case], budget: Budget) -> Report:
    def log(key: str, value: object) -> None:
        print(f"{key}: {value}", file=sink)

    pending: Iterator[Result]
    if mode == "test":
        kind, pending = "test", (run_test(submission, case) for case in cases)
    elif mode == "profile":
        cases = cases[:1]
        kind, pending = "benchmark", (run_profile(submission, case) for case in cases)
    else:
        kind, pending = "benchmark", run_benchmarks(submission, cases, budget, with_torch=False)

    log(f"{kind}-count", len(cases))
    results = []
    for index, case in enumerate(cases):
        log(f"{kind}.{index}.spec", case.line)
        result = next(pending)
        results.append(result)
        if result.timing:
            fields = asdict(result.timing)
        elif result.passed:
            fields = {"status": "pass", "message": result.message}
        else:
            fields = {"status": "fail", "error": result.message}
        for key, value in fields.items():
            log(f"{kind}.{index}.{key}", value)
    passed = all(result.passed for result in results)
    log("check", "pass" if passed else "fail")
    return {"passed": passed, f"{kind}s": [as_row(result) for result in results]}


# The ordinary report


def as_row(result: Result) -> Report:
    """A result as `--json` writes it, with times in microseconds."""
    share = result.share if result.share is not None and math.isfinite(result.share) else None
    row: Report = {**result.case.spec, "route": result.route, "passed": result.passed, "tolerance_share": share}
    if not result.passed:
        row["error"] = result.message
    if timing := result.timing:
        times = {"us": timing.mean, "err_us": timing.err, "best_us": timing.best, "worst_us": timing.worst}
        row |= {key: round(value / 1e3, 3) for key, value in times.items()} | {"runs": timing.runs}
    if result.torch_timing:
        row["torch_us"] = round(result.torch_timing.mean / 1e3, 3)
    return row


def table_line(shape: str, route: str, us: float | None, torch_us: float | None, tail: str = "") -> str:
    ours, theirs = (f"{value:.1f}" if value else "-" for value in (us, torch_us))
    ratio = f"{torch_us / us:.2f}x" if us and torch_us else "-"
    return f"{shape:>10}  {route:<24}{ours:>10}{theirs:>11}{ratio:>9}{tail}"


def report_tests(submission: Submission, cases: list[Case], run: Callable[[Submission, Case], Result]) -> Report:
    rows = []
    for number, case in enumerate(cases, start=1):
        result = run(submission, case)
        rows.append(as_row(result))
        status = "pass" if result.passed else "FAIL"
        print(f"[{number:>2}/{len(cases)}] {status}  {case.line:<60}{result.message}", flush=True)
    passes = sum(row["passed"] for row in rows)
    print(f"{passes} of {len(rows)} tests passed\n")
    return {"passed": passes == len(rows), "tests": rows}


def report_benchmarks(submission: Submission, cases: list[Case], budget: Budget, with_torch: bool) -> Report:
    print(f"{'shape':>10}  {'route':<24}{'us':>10}{'torch us':>11}{'ratio':>9}{'tolerance':>11}{'best us':>10}  rounds")
    rows = []
    for result in run_benchmarks(submission, cases, budget, with_torch):
        row = as_row(result)
        rows.append(row)
        shape = f"{row['batch']}x{row['n']}"
        if result.passed:
            tail = f"{row['tolerance_share']:>11.3%}{row['best_us']:>10.1f}{row['runs']:>8}"
            print(table_line(shape, result.route, row["us"], row.get("torch_us"), tail), flush=True)
        else:
            print(f"{shape:>10}  FAIL  {result.message}", flush=True)
    report: Report = {"passed": all(row["passed"] for row in rows), "benchmarks": rows}
    if report["passed"]:
        for key in ("us", "torch_us") if with_torch else ("us",):
            report[f"geomean_{key}"] = round(statistics.geometric_mean(row[key] for row in rows), 3)
        print(table_line("geomean", "", report["geomean_us"], report.get("geomean_torch_us")))
    return report


def report_check(mode: str, submission: Submission, wanted: ShapeFilter | None) -> Report:
    """Hands a mode over to its module in `checks/`."""
    try:
        check = importlib.import_module(f"checks.{mode}")
    except ModuleNotFoundError as error:
        raise HarnessError(f"{mode} needs the folder checks/ beside eval.py") from error
    shapes = select_shapes(check.GPU_SHAPES if torch.cuda.is_available() else check.CPU_SHAPES, wanted)
    try:
        report: Report = check.run(submission.kernel, served(submission, shapes))
    except ValueError as error:
        raise HarnessError(str(error)) from error
    return report


def report_tuner(args: argparse.Namespace, shapes: Sequence[Shape]) -> Report:
    """Hands a mode over to the package's tuner, at the entry's precision. It measures engines, not a submission."""
    sys.path.insert(0, str(Path(__file__).resolve().with_name("src")))
    try:
        from fastchol.tuning import tuner
    except ModuleNotFoundError as error:
        raise HarnessError(f"{args.mode} needs the fastchol package, or src/ beside eval.py: {error}") from error
    precision = os.environ.get("FASTCHOL_PRECISION") or "fast"
    try:
        return tuner.run(shapes, precision, args.output, args.time_limit, not args.no_torch)
    except ValueError as error:
        raise HarnessError(str(error)) from error


# The command line


def check_outputs(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Refuses a file that cannot be written, or that is, under any name, an input or another output.

    The package has its own in `fastchol.tuning.outputs`, which the leaderboard's modes cannot import.
    """
    for index, output in enumerate(outputs):
        try:
            target = output.resolve()
            if output.is_dir() or not output.parent.is_dir():
                raise ValueError(f"expected a file name in an existing folder, got {output}")
            for other in (*inputs, *outputs[:index]):
                if target == other.resolve() or (output.exists() and other.exists() and output.samefile(other)):
                    raise ValueError(f"writing {output} would overwrite {other}, which this run uses")
            if not output.exists():
                target.touch()
                target.unlink()
            elif output.is_file():
                output.open("a").close()
        except (OSError, RuntimeError) as error:  # RuntimeError is a loop of links
            raise ValueError(f"cannot write {output}: {error}") from error


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    modes = RUNNER_MODES + CHECK_MODES + TUNER_MODES
    default_submission = Path(__file__).with_name("submission.py")
    add = parser.add_argument
    add("mode", nargs="?", choices=modes, type=str.lower, metavar="MODE", help="one of the modes above")
    add("cases_file", nargs="?", type=Path, metavar="CASES_FILE", help="speak the runner's protocol on these cases")
    add("--submission", type=Path, default=default_submission, metavar="FILE", help="anyone's entry")
    add("--shapes", type=parse_shapes, metavar="LIST", help="only these shapes, as BATCHxN or N: 4096x32,512,3x100")
    add("--cases", type=Path, metavar="FILE", help="an ordinary report on the cases in FILE")
    add("--quick", action="store_true", help=f"time each shape for about {QUICK_BUDGET.wall_seconds} s")
    add("--seconds", type=float, metavar="SECONDS", help="stop timing a shape after this long, checks included")
    add("--no-torch", action="store_true", help="do not time torch")
    add("--json", type=Path, metavar="FILE", help="also write the results to FILE")
    add("--engine", metavar="NAME", help="force cuda, triton, mathdx or cute, on the shapes that it serves")
    add("--routes", type=Path, metavar="FILE", help="a route table that goes before the shipped ones")
    add("--output", type=Path, metavar="FILE", help="where tune writes its table (routes.json)")
    add("--time-limit", type=float, default=300, metavar="SECONDS", help="for each candidate that the tuner tries")
    args = parser.parse_intermixed_args(argv)
    if args.mode == "tune":
        args.output = args.output or Path("routes.json")
    elif args.output:
        parser.error("--output is for tune")
    if not 0 < args.time_limit <= 86400:
        parser.error(f"--time-limit must be between 0 and 86400 seconds, got {args.time_limit:g}")
    if args.seconds is not None and not args.seconds > 0:
        parser.error(f"--seconds must be positive, got {args.seconds:g}")
    if args.mode in TUNER_MODES and args.cases_file:
        parser.error(f"{args.mode} takes its shapes from --shapes or --cases")
    if args.cases and args.cases_file:
        parser.error("give either CASES_FILE or --cases")
    if args.mode in CHECK_MODES and (args.cases or args.cases_file):
        parser.error(f"{args.mode} makes its own inputs and takes no cases file")
    own = (Path(__file__).with_name(name) for name in ("eval.py", "reference.py", "task.py"))
    inputs = (args.cases_file, args.cases, args.submission, args.routes, os.environ.get("FASTCHOL_ROUTES"), *own)
    try:
        outputs = [path for path in (args.json, args.output) if path]
        check_outputs(outputs, [Path(path).expanduser() for path in inputs if path])
    except ValueError as error:
        parser.error(str(error))
    return args


def evaluate(args: argparse.Namespace) -> Report:
    on_gpu = torch.cuda.is_available()
    budget = RANKED_BUDGET if args.mode == "leaderboard" else BENCHMARK_BUDGET
    if args.quick or not on_gpu:
        budget = QUICK_BUDGET
    if args.seconds:
        budget = replace(budget, wall_seconds=args.seconds)

    sink = open_descriptor() if args.cases_file else None
    given = read_cases(path) if (path := args.cases_file or args.cases) else None
    tests, benchmarks = (
        mix_secret_seed(select_cases(given or [make_case(spec) for spec in listed], args.shapes))
        for listed in (TESTS, BENCHMARKS if on_gpu else CPU_BENCHMARKS)
    )
    routing = {"FASTCHOL_ENGINE": args.engine, "FASTCHOL_ROUTES": args.routes}
    os.environ.update({name: str(value) for name, value in routing.items() if value})
    if args.mode in TUNER_MODES:
        return report_tuner(args, [shape_of(case) for case in benchmarks])
    if args.mode == "accuracy":
        os.environ.setdefault("FASTCHOL_PRECISION", "full")
    submission = load_submission(args.submission, routed=any(routing.values()))
    if sink:
        with sink:
            return speak_protocol(sink, args.mode, submission, tests, budget)

    print(f"{args.submission.name} on {device_name()}, torch {torch.__version__}\n", flush=True)
    if args.mode in CHECK_MODES:
        return report_check(args.mode, submission, args.shapes)
    if args.mode == "profile":
        return report_tests(submission, served_cases(submission, benchmarks)[:1], run_profile)
    report: Report = {"passed": True}
    if args.mode in (None, "test"):
        report = report_tests(submission, served_cases(submission, tests), run_test)
    if args.mode != "test" and report["passed"]:
        report |= report_benchmarks(submission, served_cases(submission, benchmarks), budget, not args.no_torch)
    return report


def device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    try:
        report = evaluate(args)
    except HarnessError as error:
        print(f"eval.py: {error}", file=sys.stderr)
        return error.exit_code
    if not torch.cuda.is_available():
        print(f"\n{CPU_NOTICE}", file=sys.stderr if args.cases_file else sys.stdout)
    if args.json:
        header = {"mode": args.mode or "all", "device": device_name(), "torch": torch.__version__}
        args.json.write_text(json.dumps(header | report, indent=1) + "\n", encoding="utf-8")
    return 0 if report["passed"] else EXIT_WRONG_RESULT


if __name__ == "__main__":
    sys.exit(main())
