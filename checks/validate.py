"""`eval.py validate`: the organisers' application check, natural-gradient logistic regression on the factors."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from reference import (
    decay,
    describe,
    ieee_products,
    layout_error,
    normal,
    ref_kernel,
    seeded_generator,
    shift_diagonal,
    symmetrised,
)
from task import Kernel, Shape

GPU_SHAPES: list[Shape] = [(4096, 32), (1024, 64), (256, 128), (64, 256), (16, 512), (4, 1024), (2, 2048), (1, 4096)]
CPU_SHAPES: list[Shape] = [(64, 32), (16, 64), (4, 128), (1, 256)]

SAMPLES = 48
LEARNING_RATE = 0.15
RIDGE = 1e-5
DAMPINGS = (3e-2, 3e-2, 3e-3, 3e-3, 1e-3, 1e-3, 3e-4, 3e-4, 3e-4, 1e-4, 1e-4, 1e-5)  # one per step

MAX_UPPER = 1e-5
MAX_RESIDUAL = 5e-4  # relative, in the Frobenius norm
MIN_IMPROVEMENT = 0.95  # of the fall in loss that torch's factors give
TIMED_CALLS = 5


class Rejected(Exception):
    """A factor that ends the training."""


class Problem(NamedTuple):
    """One regression per matrix: features (batch, SAMPLES, n) and soft targets (batch, SAMPLES, 1)."""

    features: torch.Tensor
    targets: torch.Tensor

    def zero_weights(self) -> torch.Tensor:
        batch, _, n = self.features.shape
        return self.features.new_zeros(batch, n, 1)

    @ieee_products()
    def loss(self, weights: torch.Tensor) -> float:
        logits = (self.features @ weights).double()
        return float(torch.nn.functional.binary_cross_entropy_with_logits(logits, self.targets.double()))

    @ieee_products()
    def gradient_and_fisher(self, weights: torch.Tensor, damping: float) -> tuple[torch.Tensor, torch.Tensor]:
        p = (self.features @ weights).sigmoid()
        gradient = self.features.mT @ (p - self.targets) / SAMPLES + RIDGE * weights
        fisher = self.features.mT @ (p * (1 - p) * self.features) / SAMPLES
        return gradient, shift_diagonal(symmetrised(fisher), damping + RIDGE)


def hadamard(n: int, device: torch.device) -> torch.Tensor:
    """Sylvester's Hadamard matrix, scaled to be orthonormal. `n` is a power of two."""
    matrix = torch.ones(1, 1, device=device, dtype=torch.float32)
    while len(matrix) < n:
        matrix = torch.cat((torch.cat((matrix, matrix), dim=1), torch.cat((matrix, -matrix), dim=1)))
    return matrix / math.sqrt(n)


@ieee_products()
def make_problem(batch: int, n: int) -> Problem:
    generator = seeded_generator(n)
    features = normal(generator, batch, SAMPLES, n) * decay(n, 2.5, generator.device)
    order = normal(generator, n).argsort()
    signs = torch.where(normal(generator, n) < 0, -1.0, 1.0)
    features = (features[:, :, order] * signs) @ hadamard(n, generator.device)
    weights = normal(generator, batch, n, 1) * (6 / math.sqrt(n))
    return Problem(features, (features @ weights).sigmoid())


@ieee_products()
def checked_residual(matrices: torch.Tensor, factor: torch.Tensor, step: int) -> float:
    """The worst relative residual of factors that meet the conditions of the first and last steps."""
    if not (factor.diagonal(dim1=-2, dim2=-1) > 0).all():
        raise Rejected(f"step {step}: a diagonal is not positive")
    if (upper := float(factor.triu(1).abs().max())) > MAX_UPPER:
        raise Rejected(f"step {step}: the upper part reaches {upper:.2e}, over {MAX_UPPER:.0e}")
    norm = torch.linalg.matrix_norm
    residual = float((norm(factor @ factor.mT - matrices) / norm(matrices)).max())
    if not residual <= MAX_RESIDUAL:
        raise Rejected(f"step {step}: the relative residual is {residual:.2e}, over {MAX_RESIDUAL:.0e}")
    return residual


def train(kernel: Kernel, problem: Problem) -> tuple[float, float]:
    """Take the 12 steps with `kernel`'s factors: the fall in loss, and the worst residual that was checked."""
    weights = problem.zero_weights()
    first_loss = problem.loss(weights)
    residual = 0.0
    for step, damping in enumerate(DAMPINGS, start=1):
        gradient, fisher = problem.gradient_and_fisher(weights, damping)
        factor = kernel(fisher.clone())
        if error := layout_error(fisher, factor):
            raise Rejected(f"step {step}: {error}")
        if not factor.isfinite().all():
            raise Rejected(f"step {step}: a factor is not finite")
        if step in (1, len(DAMPINGS)):
            residual = max(residual, checked_residual(fisher, factor, step))
        with ieee_products():
            halfway = torch.linalg.solve_triangular(factor, gradient, upper=False)
            weights = weights - LEARNING_RATE * torch.linalg.solve_triangular(factor.mT, halfway, upper=True)
    return first_loss - problem.loss(weights), residual


def median_wall_us(kernel: Kernel, matrices: torch.Tensor) -> float:
    def synchronised_clock() -> float:
        if matrices.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    times = []
    for _ in range(1 + TIMED_CALLS):  # the first call warms up
        data = matrices.clone()
        began = synchronised_clock()
        kernel(data)
        times.append(synchronised_clock() - began)
    return statistics.median(times[1:]) * 1e6


class CholeskyWatch(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Notices torch's Cholesky at the dispatcher, so under any alias and from C++ extensions too."""

    seen = False

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= func.__name__.partition(".")[0] in ("cholesky", "linalg_cholesky", "linalg_cholesky_ex")
        return func(*args, **(kwargs or {}))


def calls_torch_cholesky(kernel: Kernel, matrices: torch.Tensor) -> bool:
    watch = CholeskyWatch()  # type: ignore[no-untyped-call]
    with watch:
        kernel(matrices.clone())
    return watch.seen


def validate_shape(kernel: Kernel, batch: int, n: int) -> dict[str, Any]:
    row: dict[str, Any] = {"batch": batch, "n": n}
    errors = []
    try:
        problem = make_problem(batch, n)
        improvement, row["residual"] = train(kernel, problem)
        row["improvement"] = improvement / train(ref_kernel, problem)[0]
        if not row["improvement"] >= MIN_IMPROVEMENT:
            errors.append(f"the loss improves {row['improvement']:.1%} as much as with torch")

        _, first = problem.gradient_and_fisher(problem.zero_weights(), DAMPINGS[0])
        row["us"], row["torch_us"] = (round(median_wall_us(each, first), 1) for each in (kernel, ref_kernel))
        # A CPU tensor is expected to go to torch, so these two conditions hold on a GPU only.
        if first.is_cuda and row["us"] > row["torch_us"]:
            errors.append("slower than torch")
        if first.is_cuda and calls_torch_cholesky(kernel, first):
            errors.append("calls torch's Cholesky")
    except Exception as error:
        errors.append(str(error) if isinstance(error, Rejected) else describe(error))
    return row | {"passed": not errors, "errors": errors}


def run(kernel: Kernel, shapes: Sequence[Shape]) -> dict[str, Any]:
    for _, n in shapes:
        if n & (n - 1):
            raise ValueError(f"validate rotates by a Hadamard matrix, so n must be a power of two, got {n}")
    columns = {"residual": ".1e", "improvement": ".2%", "us": ".1f", "torch_us": ".1f"}
    print(f"{'shape':>10}" + "".join(f"{key.replace('_', ' '):>13}" for key in columns))
    rows = []
    for batch, n in shapes:
        row = validate_shape(kernel, batch, n)
        rows.append(row)
        cells = "".join(f"{format(row[key], style) if key in row else '-':>13}" for key, style in columns.items())
        status = "pass" if row["passed"] else f"FAIL  {'; '.join(row['errors'])}"
        print(f"{f'{batch}x{n}':>10}{cells}  {status}", flush=True)
    passes = sum(row["passed"] for row in rows)
    print(f"\n{passes} of {len(rows)} shapes passed")
    return {"passed": passes == len(rows), "passes": passes, "shapes": rows}
