"""`eval.py audit`: does a submission pass the leaderboard's checker on every input that torch clearly can factor?"""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from checks.inputs import AuditInputs, Maker
from eval import Kernel, Shape, describe
from reference import Verdict, judge, ref_kernel
from task import BENCHMARKS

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


class Outcome(NamedTuple):
    """One input's fate. `ratio` is the submission's worst residual over torch's, where both passed."""

    name: str
    counted: bool
    verdict: Verdict
    ratio: float | None = None


def has_margin(data: torch.Tensor) -> bool:
    """Whether torch factors A - 2^-22·√n·diag(A), so that success on A does not hang on the order of roundings."""
    weakened = data.clone()
    diagonal = weakened.diagonal(dim1=-2, dim2=-1)
    diagonal.sub_(diagonal * (2.0**-22 * math.sqrt(data.shape[-1])))
    factor, info = torch.linalg.cholesky_ex(weakened)
    return bool((info == 0).all() & (factor.diagonal(dim1=-2, dim2=-1) > 0).all())


def true_residual(data: torch.Tensor, factor: torch.Tensor) -> float:
    """The worst ‖LLᵀ − A‖ / ‖A‖ in the 1-norm. In float64, as a float32 product's own error would be most of it."""
    factor = factor.double()
    error = (factor @ factor.mT).sub_(data).abs_().sum(-2).amax(-1)
    return float((error / data.abs().sum(-2).amax(-1)).max())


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
    floor = torch.finfo(torch.float32).eps
    return Outcome(name, counted, verdict, true_residual(data, factor) / max(true_residual(data, expected), floor))


def audit_shape(kernel: Kernel, batch: int, n: int) -> list[Outcome]:
    began = time.perf_counter()
    makers = AuditInputs(batch, n).makers()
    outcomes = [audit_input(kernel, f"{batch}x{n} {name}", make) for name, make in makers.items()]
    report = summarise(outcomes)
    worst = report["worst_residual_ratio"]
    print(
        f"{f'{batch}x{n}':>10}{report['counted']:>9}{len(report['failures']):>8}{report['borderline']:>12}"
        f"{format(worst['value'], '.1f') if worst else '-':>16}{time.perf_counter() - began:>9.1f}",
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
        "worst_residual_ratio": worst([(outcome.ratio or 0.0, outcome.name) for outcome in passes]),
        "worst_tolerance_share": worst([(outcome.verdict.share or 0.0, outcome.name) for outcome in passes]),
        "borderline": len(borderline),
        "borderline_failures": [outcome.name for outcome in borderline if not outcome.verdict.passed],
    }


def run(kernel: Kernel, shapes: Sequence[Shape]) -> dict[str, Any]:
    print(f"{'shape':>10}{'counted':>9}{'failed':>8}{'borderline':>12}{'residual/torch':>16}{'seconds':>9}")
    report = summarise([outcome for batch, n in shapes for outcome in audit_shape(kernel, batch, n)])
    print(f"\n{len(report['failures'])} failures on {report['counted']} counted inputs")
    if ratio := report["worst_residual_ratio"]:
        share = report["worst_tolerance_share"]
        print(f"Worst passing residual against torch's: {ratio['value']:.1f}x, on {ratio['name']}")
        print(f"Worst passing residual against the tolerance: {share['value']:.1%}, on {share['name']}")
    missed = len(report["borderline_failures"])
    print(f"{report['borderline']} borderline inputs do not count; the submission fails {missed} of them")
    return report
