"""`eval.py audit`: does a submission pass the leaderboard's checker on every input that torch clearly can factor?

Under `FASTCHOL_PRECISION=full`, its solves and log-determinants must also be about as accurate as torch's.
"""

import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from checks.errors import Exact
from checks.inputs import AuditInputs, Maker
from reference import EPS, RESIDUAL_TOLERANCE, Verdict, describe, judge, ref_kernel
from task import BENCHMARKS, Kernel, Shape

RAGGED_SHAPES: list[Shape] = [
    (7, 1),
    (301, 3),
    (130, 24),
    (67, 33),
    (37, 48),
    (19, 100),
    (9, 127),
    (11, 200),
    (5, 384),
    (3, 515),
    (3, 1001),
    (2, 1500),
    (1, 2047),
    (1, 3000),
]
GPU_SHAPES: list[Shape] = RAGGED_SHAPES + [(spec["batch"], spec["n"]) for spec in BENCHMARKS]
CPU_SHAPES: list[Shape] = [(7, 1), (16, 32), (8, 33), (4, 64), (3, 100), (2, 128), (1, 257)]

FAILURES_SHOWN_PER_SHAPE = 5
ERROR_LIMIT = 4  # on the geometric mean of a group's errors, over torch's
ERRORS = ("solve", "log_determinant")
ALL_COLUMNS_UP_TO, SAMPLED_COLUMNS = 2048, 256  # of a residual in float64
EVEN_CONDS_FROM = 1 << 25  # entries in a batch


class Outcome(NamedTuple):
    """One input's fate. `ratios` has the submission's residual and its `ERRORS` over torch's, where both passed."""

    name: str
    counted: bool
    verdict: Verdict
    ratios: dict[str, float] | None = None


def has_margin(data: torch.Tensor) -> bool:
    """Whether torch factors A - 2^-22·√n·diag(A), so that success on A does not hang on the order of roundings."""
    weakened = data.clone()
    diagonal = weakened.diagonal(dim1=-2, dim2=-1)
    diagonal.sub_(diagonal * (2.0**-22 * math.sqrt(data.shape[-1])))
    factor, info = torch.linalg.cholesky_ex(weakened)
    return bool((info == 0).all() & (factor.diagonal(dim1=-2, dim2=-1) > 0).all())


def true_residual(data: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """The worst ‖LLᵀ − A‖ / ‖A‖ in the 1-norm. In float64, as a float32 product's own error would be most of it.

    Of a large residual, only evenly spaced columns are formed, the first and the last among them.
    """
    n = data.shape[-1]
    count = n if n <= ALL_COLUMNS_UP_TO else SAMPLED_COLUMNS
    columns = torch.arange(count, device=data.device) * (n - 1) // max(count - 1, 1)
    wide = factor.double()
    error = (wide @ wide[:, columns].mT).sub_(data[:, :, columns]).abs_().sum(-2).amax(-1)
    worst: torch.Tensor = (error / torch.linalg.vector_norm(data, ord=1, dim=-2).amax(-1)).max()
    return worst


class Yardstick:
    """Torch's errors on one input, as root mean squares over the batch.

    An error that is small by luck says nothing, so each counts as at least a floor. That is eps, but for the
    log-determinant it is the size which torch's error would have if its pivots' errors had independent signs.
    """

    def __init__(self, data: torch.Tensor) -> None:
        self.data, self.exact = data, Exact(data)
        expected, n = ref_kernel(data), data.shape[-1]
        *self.errors, pivots = self._errors(expected)
        self.floors = (EPS, EPS, max(pivots, EPS) * math.sqrt(n))
        # Far inside the tolerance, the checker's own rounding cannot change its verdict, and it is slow.
        self.passes = self.errors[0] < RESIDUAL_TOLERANCE * n * EPS / 100 or judge(data, expected).passed

    def _errors(self, factor: torch.Tensor) -> list[float]:
        """In one transfer, since each wait is long on a GPU that other processes share."""
        measures = (self.exact.solve_error, self.exact.log_determinant_error, self.exact.pivot_errors)
        means = (measure(factor).square().mean().sqrt() for measure in measures)
        return torch.stack([true_residual(self.data, factor), *means]).tolist()

    def ratios(self, factor: torch.Tensor) -> dict[str, float]:
        """The residual and the `ERRORS` of `factor`, over torch's."""
        rows = zip(("residual", *ERRORS), self._errors(factor)[:-1], self.errors, self.floors, strict=True)
        return {name: max(ours, floor) / max(theirs, floor) for name, ours, theirs, floor in rows}


def group_limit(size: int) -> float:
    """How large a geometric mean of `size` ratios may be.

    Where one direction dominates an error, the ratio of two equally good results is Cauchy distributed, and its
    logarithm has a standard deviation of π/2. Four standard errors of that are under `ERROR_LIMIT` from 21 inputs on.
    """
    return max(ERROR_LIMIT, math.exp(4 * (math.pi / 2) / math.sqrt(size)))


def pool_errors(outcomes: Sequence[Outcome], error: str) -> dict[str, Any]:
    """One error's ratios, pooled over each shape and over each kind of input."""
    groups = defaultdict(list)
    for outcome in outcomes:
        if outcome.ratios:
            for group in outcome.name.split(" ", 1):
                groups[group].append(outcome.ratios[error])
    means = {group: statistics.geometric_mean(ratios) for group, ratios in groups.items()}
    over = [group for group, mean in means.items() if not mean <= group_limit(len(groups[group]))]
    return {"groups": {group: float(f"{mean:.3g}") for group, mean in means.items()}, "over_limit": over}


def audit_input(kernels: Sequence[Kernel], name: str, make: Maker) -> list[Outcome]:
    """One outcome for each kernel."""
    try:
        data = make()
        yardstick = Yardstick(data) if has_margin(data) else None
    except Exception as error:  # an error before the input is classed, as after a device fault, is not borderline
        return [Outcome(name, True, Verdict(False, describe(error)))] * len(kernels)
    counted = yardstick is not None and yardstick.passes

    def outcome(kernel: Kernel) -> Outcome:
        try:
            factor = kernel(data.clone())
            verdict = judge(data, factor)
            ratios = yardstick.ratios(factor) if yardstick and counted and verdict.passed else None
        except Exception as error:
            return Outcome(name, counted, Verdict(False, describe(error)))
        return Outcome(name, counted, verdict, ratios)

    return [outcome(kernel) for kernel in kernels]


def inputs_of(batch: int, n: int) -> dict[str, Maker]:
    makers = AuditInputs(batch, n).makers()
    if batch * n * n < EVEN_CONDS_FROM:
        return makers
    return {name: make for name, make in makers.items() if not name.endswith(("cond 3", "cond 5", "cond 7"))}


def audit_shape(kernels: Sequence[Kernel], batch: int, n: int) -> list[Sequence[Outcome]]:
    """Each kernel's outcomes, which are also printed."""
    began = time.perf_counter()
    by_input = [audit_input(kernels, f"{batch}x{n} {name}", make) for name, make in inputs_of(batch, n).items()]
    torch.cuda.empty_cache()  # other checks may be sharing the card
    by_kernel: list[Sequence[Outcome]] = list(zip(*by_input, strict=True))
    for outcomes in by_kernel:
        print_shape(outcomes, batch, n, time.perf_counter() - began)
    return by_kernel


def print_shape(outcomes: Sequence[Outcome], batch: int, n: int, seconds: float) -> None:
    report = summarise(outcomes)
    worst = report["worst_residual_ratio"]
    means = (report[f"{error}_ratios"]["groups"].get(f"{batch}x{n}") for error in ERRORS)
    ratios = "".join(f"{format(value, '.1f') if value else '-':>15}" for value in (worst and worst["value"], *means))
    print(
        f"{f'{batch}x{n}':>10}{report['counted']:>9}{len(report['failures']):>8}{report['borderline']:>12}"
        f"{ratios}{seconds:>9.1f}",
        flush=True,
    )
    for failure in report["failures"][:FAILURES_SHOWN_PER_SHAPE]:
        print(f"{'':>12}FAIL {failure['name']}: {failure['error']}", flush=True)
    if hidden := report["failures"][FAILURES_SHOWN_PER_SHAPE:]:
        print(f"{'':>12}also {'; '.join(failure['name'] for failure in hidden)}", flush=True)


def summarise(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    def worst(values: list[tuple[float, str]]) -> dict[str, Any] | None:
        return {"value": max(values)[0], "name": max(values)[1]} if values else None

    counted = [outcome for outcome in outcomes if outcome.counted]
    borderline = [outcome for outcome in outcomes if not outcome.counted]
    passes = [outcome for outcome in counted if outcome.verdict.passed]
    failures = [{"name": each.name, "error": each.verdict.message} for each in counted if not each.verdict.passed]
    return {
        "passed": not failures,
        "counted": len(counted),
        "failures": failures,
        "worst_residual_ratio": worst([(each.ratios["residual"], each.name) for each in passes if each.ratios]),
        "worst_tolerance_share": worst([(outcome.verdict.share or 0.0, outcome.name) for outcome in passes]),
        "borderline": len(borderline),
        "borderline_failures": [outcome.name for outcome in borderline if not outcome.verdict.passed],
        **{f"{error}_ratios": pool_errors(outcomes, error) for error in ERRORS},
    }


def run(kernel: Kernel, shapes: Sequence[Shape]) -> dict[str, Any]:
    precision = os.environ.get("FASTCHOL_PRECISION", "")
    return run_each({precision: kernel}, shapes)[precision]


def run_each(kernels: Mapping[str, Kernel], shapes: Sequence[Shape]) -> dict[str, dict[str, Any]]:
    """A report for each precision's kernel. They share the inputs and torch's results, and each has a line a shape."""
    ratios = "".join(f"{f'{name}/torch':>15}" for name in ("residual", "solve", "log-det"))
    print(f"{'shape':>10}{'counted':>9}{'failed':>8}{'borderline':>12}{ratios}{'seconds':>9}")
    by_shape = [audit_shape(list(kernels.values()), batch, n) for batch, n in shapes]
    return {
        precision: conclude([outcome for each in by_shape for outcome in each[index]], precision)
        for index, precision in enumerate(kernels)
    }


def conclude(outcomes: Sequence[Outcome], precision: str) -> dict[str, Any]:
    report = summarise(outcomes)
    where = precision and f", in {precision} precision"
    print(f"\n{len(report['failures'])} failures on {report['counted']} counted inputs{where}")
    if ratio := report["worst_residual_ratio"]:
        share = report["worst_tolerance_share"]
        print(f"Worst passing residual against torch's: {ratio['value']:.1f}x, on {ratio['name']}")
        print(f"Worst passing residual against the tolerance: {share['value']:.1%}, on {share['name']}")
    missed = len(report["borderline_failures"])
    print(f"{report['borderline']} borderline inputs do not count; the submission fails {missed} of them")
    report["errors_judged"] = precision == "full"
    for error in ERRORS:
        groups, over = (report[f"{error}_ratios"][key] for key in ("groups", "over_limit"))
        label = error.replace("_", "-")
        if groups:
            group = max(groups, key=groups.get)
            print(f"Worst mean {label} error against torch's: {groups[group]:g}x, on {group}")
        if over and report["errors_judged"]:
            print(f"FAIL {label} errors: {'; '.join(f'{group} {groups[group]:g}x' for group in over)}")
            report["passed"] = False
    if not report["errors_judged"]:
        print("These two errors are judged only under FASTCHOL_PRECISION=full")
    return report
