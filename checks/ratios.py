"""What the checks of the API share: errors over torch's, pooled and judged as the audit does, and their command."""

import argparse
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from checks.audit import group_limit
from fastchol.tuning.outputs import check_outputs
from reference import default_device, ieee_products
from task import Shape

CPU_SHAPES: list[Shape] = [(4, 5), (2, 40)]

Errors = Iterator[tuple[str, Tensor, Tensor]]  # what is measured, then our errors and torch's for each matrix


class Outcome(NamedTuple):
    """Our error over torch's, for one operation on one input."""

    operation: str
    shape: str
    kind: str
    ratio: float


def outcomes_of(shape: str, kinds: Sequence[str], errors: Errors, floor: float) -> Iterator[Outcome]:
    """Pools the matrices of each kind. One on which torch's result is not finite, or all error, does not count."""
    for operation, ours, theirs in errors:
        pairs = defaultdict(list)
        for kind, own, other in zip(kinds, ours.tolist(), theirs.tolist(), strict=True):
            if other < 1:
                pairs[kind].append((own, other))
        for kind, both in pairs.items():
            own, other = (math.hypot(*each) / math.sqrt(len(both)) for each in zip(*both, strict=True))
            yield Outcome(operation, shape, kind, max(own, floor) / max(other, floor) if own < math.inf else math.inf)


def summarise(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """One operation's ratios, pooled over each shape and over each kind of input, and judged as the audit does."""
    groups = defaultdict(list)
    for outcome in outcomes:
        for group in (outcome.shape, outcome.kind):
            groups[group].append(outcome.ratio)
    means = {group: statistics.geometric_mean(ratios) for group, ratios in groups.items()}
    worst, group = max(outcomes, key=lambda outcome: outcome.ratio), max(means, key=means.__getitem__)

    def rounded(ratio: float) -> float | None:
        return float(f"{ratio:.3g}") if ratio < math.inf else None

    return {
        "inputs": len(outcomes),
        "mean": rounded(statistics.geometric_mean(outcome.ratio for outcome in outcomes)),
        "worst_group": {"name": group, "value": rounded(means[group])},
        "worst_input": {"name": f"{worst.shape} {worst.kind}", "value": rounded(worst.ratio)},
        "over_limit": {
            name: rounded(mean) for name, mean in means.items() if not mean <= group_limit(len(groups[name]))
        },
    }


def run(check_shape: Callable[[int, int], list[Outcome]], shapes: Sequence[Shape], threads: int = 1) -> dict[str, Any]:
    torch.linalg.cholesky_ex(torch.eye(2, device=default_device()))  # only one thread may load torch's linear algebra
    by_operation = defaultdict(list)
    with ieee_products(), ThreadPoolExecutor(threads) as pool:
        for outcomes in pool.map(lambda shape: check_shape(*shape), shapes):
            for outcome in outcomes:
                by_operation[outcome.operation].append(outcome)
    operations = {name: summarise(outcomes) for name, outcomes in by_operation.items()}
    print("Errors over torch's: the geometric mean, the worst group's, and the worst input's")
    for name, each in operations.items():
        worst = (f"{each[key]['value']} on {each[key]['name']}" for key in ("worst_group", "worst_input"))
        print(f"{name:<30}{each['mean']}; {'; '.join(worst)}")
        if each["over_limit"]:
            print(f"{'':<30}FAIL {'; '.join(f'{group} {mean}' for group, mean in each['over_limit'].items())}")
    return {"passed": not any(each["over_limit"] for each in operations.values()), "operations": operations}


def main(description: str | None, check_shape: Callable[[int, int], list[Outcome]], gpu_shapes: Sequence[Shape]) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args()
    try:
        check_outputs([args.json] if args.json else [], [])
    except ValueError as error:
        parser.error(str(error))
    if not (on_gpu := torch.cuda.is_available()):
        print("There is no GPU, so fastchol hands all of this to torch.")
    # The threads compile kernels side by side.
    report = run(check_shape, gpu_shapes, threads=4) if on_gpu else run(check_shape, CPU_SHAPES)
    if args.json:
        args.json.write_text(json.dumps(report), encoding="utf-8")
    return 0 if report["passed"] else 1
