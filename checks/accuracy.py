"""`eval.py accuracy`: in full precision, are solves, log-determinants and breakdowns like torch's?

Torch has two routes whose errors differ, one for a batch and one for a single matrix. The bar is the worse of them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from checks.errors import Exact
from reference import EPS, describe, normal, seeded_generator, shift_diagonal, symmetrised
from task import Kernel, Shape

# One matrix's error can be near zero by luck, so no batch is under 16.
GPU_SHAPES: list[Shape] = [(64, 60), (64, 128), (32, 200), (32, 384), (32, 515), (16, 1024), (16, 2048), (16, 3000)]
CPU_SHAPES: list[Shape] = [(32, 60), (16, 128)]

SPARE_COLUMNS = (8, 32, 64)
LIMIT = 4  # on a mean error, over torch's
KERNELS = ((1, 0.1), (2, 1.0), (3, 2.0), (5, 8.0))  # the dimension of the points, and the length scale
JITTER_EXPONENTS = (-7, -4)

Row = dict[str, Any]


def one_by_one(data: torch.Tensor) -> torch.Tensor:
    return torch.stack([factor_or_nan(matrix[None])[0] for matrix in data])


def factor_or_nan(data: torch.Tensor) -> torch.Tensor:
    factor, info = torch.linalg.cholesky_ex(data)
    return torch.where(info[:, None, None] == 0, factor, torch.nan)


def gram_matrices(batch: int, n: int, spare: int) -> torch.Tensor:
    """XXᵀ for a normal X with n + `spare` columns. Its condition is about (4n / spare)²."""
    x = normal(seeded_generator(1000 * n + spare), batch, n, n + spare).double()
    return symmetrised((x @ x.mT).float())


def kernel_matrices(batch: int, n: int, dimension: int, length: float) -> torch.Tensor:
    """Gaussian kernels on normal points. Along the batch the jitter grows, from too little for float32 to enough."""
    points = normal(seeded_generator(1000 * n + dimension), batch, n, dimension).double() / length
    kernels = torch.cdist(points, points).square_().mul_(-0.5).exp_()
    jitters = torch.logspace(*JITTER_EXPONENTS, batch, dtype=torch.float64, device=points.device)
    return symmetrised(shift_diagonal(kernels, jitters[:, None]).float())


def broke_down(factor: torch.Tensor) -> torch.Tensor:
    return ~(factor.isfinite().flatten(1).all(1) & (factor.diagonal(dim1=1, dim2=2) > 0).all(1))


def gram_row(kernel: Kernel, batch: int, n: int, spare: int) -> Row:
    """The mean errors, over the matrices that both of torch's routes factor."""
    data = gram_matrices(batch, n, spare)
    exact, ours, theirs = Exact(data), kernel(data.clone()), (factor_or_nan(data), one_by_one(data))
    counted = ~(broke_down(theirs[0]) | broke_down(theirs[1]))
    row: Row = {"batch": batch, "n": n, "spare": spare, "passed": True}
    for name, error in (("solve", exact.solve_error), ("log_determinant", exact.log_determinant_error)):
        mean, *torch_means = (float(error(factor)[counted].mean()) for factor in (ours, *theirs))
        bar = max(*torch_means, EPS)
        row |= {name: mean if math.isfinite(mean) else None, f"torch_{name}": bar}
        row["passed"] &= mean <= LIMIT * bar
    return row


def breakdown_row(kernel: Kernel, batch: int, n: int) -> Row:
    """Breakdowns among the matrices that are still definite after rounding to float32.

    Two equally good factorizations break down on different matrices, so one shape is allowed three standard deviations
    of that. The total over the shapes is allowed nothing.
    """
    flags = []
    for dimension, length in KERNELS:
        data = kernel_matrices(batch, n, dimension, length)
        definite = torch.linalg.cholesky_ex(data.double()).info == 0
        routes = (kernel, factor_or_nan, one_by_one)
        flags.append(torch.stack([broke_down(route(data.clone()))[definite] for route in routes]))
    ours, batched, single = torch.cat(flags, 1)
    worse = batched if batched.sum() > single.sum() else single
    counts = {"failed": ours, "torch_batched_failed": batched, "torch_single_failed": single}
    passed = int(ours.sum()) <= int(worse.sum()) + 3 * math.sqrt((ours != worse).sum())
    row = {"batch": batch, "n": n, "matrices": len(ours), "passed": passed}
    return row | {name: int(failed.sum()) for name, failed in counts.items()}


def measure(kernel: Kernel, shapes: Sequence[Shape]) -> dict[str, Any]:
    print(f"{'Gram':>10}{'spare':>7}{'solve':>10}{'torch':>10}{'ratio':>7}{'log-det':>10}{'torch':>10}{'ratio':>7}")
    gram = []
    for batch, n in shapes:
        for spare in SPARE_COLUMNS:
            gram.append(row := gram_row(kernel, batch, n, spare))
            pairs = ((row[name], row[f"torch_{name}"]) for name in ("solve", "log_determinant"))
            cells = "".join(f"{'-':>27}" if a is None else f"{a:>10.1e}{b:>10.1e}{a / b:>7.2f}" for a, b in pairs)
            print(f"{f'{batch}x{n}':>10}{spare:>7}{cells}  {'pass' if row['passed'] else 'FAIL'}", flush=True)

    counts = ("matrices", "failed", "torch_batched_failed", "torch_single_failed")
    print(f"\n{'kernels':>10}{'matrices':>15}{'failed':>15}{'torch, batched':>15}{'torch, single':>15}")
    breakdowns = [breakdown_row(kernel, batch, n) for batch, n in shapes]
    total: Row = {name: sum(row[name] for row in breakdowns) for name in counts}
    total["passed"] = total["failed"] <= max(total["torch_batched_failed"], total["torch_single_failed"])
    for label, row in (*((f"{row['batch']}x{row['n']}", row) for row in breakdowns), ("total", total)):
        print(f"{label:>10}{''.join(f'{row[name]:>15}' for name in counts)}  {'pass' if row['passed'] else 'FAIL'}")
    passed = all(row["passed"] for row in (*gram, *breakdowns, total))
    return {"passed": passed, "gram": gram, "breakdowns": breakdowns, "total_breakdowns": total}


def run(kernel: Kernel, shapes: Sequence[Shape]) -> dict[str, Any]:
    try:
        return measure(kernel, shapes)
    except Exception as error:
        print(f"FAIL  {describe(error)}")
        return {"passed": False, "error": describe(error)}
