"""`eval.py audit`: does a submission pass the leaderboard's checker on every input that torch clearly can factor?

Under `FASTCHOL_PRECISION=full`, its solves and log-determinants must also be about as accurate as torch's.
"""

import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from checks.errors import Exact
from checks.inputs import AuditInputs, Maker
from reference import EPS, Verdict, describe, judge, ref_kernel, times_transpose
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


def true_residual(data: torch.Tensor, factor: torch.Tensor) -> float:
    """The worst ‖LLᵀ − A‖ / ‖A‖ in the 1-norm. In float64, as a float32 product's own error would be most of it."""
    error = times_transpose(factor.double()).sub_(data).abs_().sum(-2).amax(-1)
    return float((error / data.abs().sum(-2).amax(-1)).max())


def error_ratios(data: torch.Tensor, factor: torch.Tensor, expected: torch.Tensor) -> dict[str, float]:
    """The errors of `factor` over those of `expected`, as root mean squares over the batch.

    An error that is small by luck says nothing, so both count as at least a floor. For the log-determinant that is
    the size which torch's would have if its pivots' errors had independent signs.
    """

    def mean(errors: torch.Tensor) -> float:
        return float(errors.square().mean().sqrt())

    exact = Exact(data)
    scatter = max(mean(exact.pivot_errors(expected)), EPS) * math.sqrt(data.shape[-1])
    measures = ((exact.solve_error, EPS), (exact.log_determinant_error, scatter))
    return {
        name: max(mean(error(factor)), floor) / max(mean(error(expected)), floor)
        for name, (error, floor) in zip(ERRORS, measures, strict=True)
    }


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


def audit_input(kernel: Kernel, name: str, make: Maker) -> Outcome:
    counted = True  # an error before the input is classed, as after a device fault, must not pass for borderline
    try:
        data = make()
        expected = ref_kernel(data) if has_margin(data) else None
        counted = expected is not None and judge(data, expected).passed
        factor = kernel(data.clone())
        verdict = judge(data, factor)
    except Exception as error:
        return Outcome(name, counted, Verdict(False, describe(error)))
    if expected is None or not (counted and verdict.passed):
        return Outcome(name, counted, verdict)
    # Torch can be exact, on a diagonal matrix for one, so its residual is taken as at least eps·‖A‖.
    residual = true_residual(data, factor) / max(true_residual(data, expected), EPS)
    return Outcome(name, counted, verdict, {"residual": residual} | error_ratios(data, factor, expected))


def audit_shape(kernel: Kernel, batch: int, n: int) -> list[Outcome]:
    began = time.perf_counter()
    makers = AuditInputs(batch, n).makers()
    outcomes = [audit_input(kernel, f"{batch}x{n} {name}", make) for name, make in makers.items()]
    report = summarise(outcomes)
    worst = report["worst_residual_ratio"]
    means = (report[f"{error}_ratios"]["groups"].get(f"{batch}x{n}") for error in ERRORS)
    ratios = "".join(f"{format(value, '.1f') if value else '-':>15}" for value in (worst and worst["value"], *means))
    print(
        f"{f'{batch}x{n}':>10}{report['counted']:>9}{len(report['failures']):>8}{report['borderline']:>12}"
        f"{ratios}{time.perf_counter() - began:>9.1f}",
        flush=True,
    )
    for failure in report["failures"][:FAILURES_SHOWN_PER_SHAPE]:
        print(f"{'':>12}FAIL {failure['name']}: {failure['error']}", flush=True)
    if hidden := report["failures"][FAILURES_SHOWN_PER_SHAPE:]:
        print(f"{'':>12}also {'; '.join(failure['name'] for failure in hidden)}", flush=True)
    return outcomes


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
    ratios = "".join(f"{f'{name}/torch':>15}" for name in ("residual", "solve", "log-det"))
    print(f"{'shape':>10}{'counted':>9}{'failed':>8}{'borderline':>12}{ratios}{'seconds':>9}")
    report = summarise([outcome for batch, n in shapes for outcome in audit_shape(kernel, batch, n)])
    print(f"\n{len(report['failures'])} failures on {report['counted']} counted inputs")
    if ratio := report["worst_residual_ratio"]:
        share = report["worst_tolerance_share"]
        print(f"Worst passing residual against torch's: {ratio['value']:.1f}x, on {ratio['name']}")
        print(f"Worst passing residual against the tolerance: {share['value']:.1%}, on {share['name']}")
    missed = len(report["borderline_failures"])
    print(f"{report['borderline']} borderline inputs do not count; the submission fails {missed} of them")
    report["errors_judged"] = os.environ.get("FASTCHOL_PRECISION") == "full"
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
