"""`python -m checks.operations`: are the solves, the inverses and the backward pass about as accurate as torch's?

Both libraries get the same float32 inputs, and are compared with torch in float64. Every error is taken after undoing
the inputs' scales, so that a small row or a small right-hand side counts as much as a large one.
"""

import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

import fastchol
from checks.inputs import AuditInputs, Maker
from checks.ratios import Errors, Outcome, main, outcomes_of
from fastchol.api.cholesky_backward import gradient_of_input
from reference import EPS, decay, normal, seeded_generator
from task import Shape

GPU_SHAPES: list[Shape] = [(64, 3), (16, 12), (8, 32), (4, 50), (2, 128), (2, 203), (1, 512), (1, 1100), (1, 2500)]
ENTRIES_AT_ONCE = 1 << 25  # inputs of one shape go into one batch, up to this size
ROW_DECADES = 14
SIDE_DECADES = 24
FEW_SIDES = 3
FAINT = 2e-9  # sixteen such terms are lost beside a number near 1, and a thousand are not


def column_errors(result: Tensor, exact: Tensor, weights: Tensor) -> Tensor:
    """Each column's relative error with the rows weighted, as a root mean square for each matrix."""
    errors, sizes = (torch.linalg.vector_norm(each * weights, dim=1) for each in (result - exact, exact))
    mean: Tensor = (errors / sizes.clamp_min(torch.finfo(sizes.dtype).tiny)).square().mean(1).sqrt()
    return mean


def right_hand_sides(matrices: Tensor, row_sizes: Tensor | float) -> Tensor:
    """At least 16 normal columns, whose sizes jump about over `SIDE_DECADES` decades."""
    batch, n, _ = matrices.shape
    generator, count = seeded_generator(n + 2), max(n, 16)
    sizes = decay(count, SIDE_DECADES, matrices.device)[normal(generator, count).argsort()] * 10 ** (SIDE_DECADES / 2)
    return normal(generator, batch, n, count) * sizes * row_sizes


def solve_errors(name: str, ours: Callable[..., Any], theirs: Callable[..., Any], T: Tensor, B: Tensor) -> Errors:
    """With all of B and with a few columns, which other kernels serve. Rows count by their size in the solution."""
    exact = theirs(T.double(), B.double())
    weights = (exact / B.double().abs().amax(1, keepdim=True)).square().mean(2, keepdim=True).rsqrt()
    for label, count in (("many", B.shape[2]), ("few", FEW_SIDES)):
        results = (function(T, B[..., :count]) for function in (ours, theirs))
        own, other = (column_errors(each, exact[..., :count], weights) for each in results)
        yield f"{name}, {label} sides", own, other


def triangular_errors(T: Tensor, row_sizes: Tensor | float, **options: bool) -> Errors:
    ours, theirs = (partial(library.solve_triangular, **options) for library in (fastchol, torch.linalg))
    return solve_errors("solve_triangular", ours, theirs, T, right_hand_sides(T, row_sizes))


def torchs_backward(L: Tensor, gradient: Tensor) -> Any:
    """Torch's own formula, on a given factor. Through autograd each library would start from another one."""
    inner = (L.mT @ gradient).tril()
    inner = torch.linalg.solve_triangular(L.mT, (inner + inner.tril(-1).mT) / 2, upper=True)
    return torch.linalg.solve_triangular(L, inner, upper=False, left=False)


def torchs_spd_solve(A: Tensor, B: Tensor) -> Tensor:
    return torch.cholesky_solve(B, torch.linalg.cholesky_ex(A).L)


def torchs_factor_of_inverse(A: Tensor) -> Any:
    return torch.linalg.cholesky_ex(torch.cholesky_inverse(torch.linalg.cholesky_ex(A).L), upper=True).L


def torchs_reversed_factor(A: Tensor) -> Any:
    """The same factor by our method."""
    identity = torch.eye(A.shape[-1], device=A.device)
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(A.flip(1, 2)).L, identity, upper=False).flip(1, 2)


def definite_errors(A: Tensor) -> Errors:
    """Every operation that starts from these matrices, or from torch's factors of them."""
    L, roots = torch.linalg.cholesky_ex(A).L.contiguous(), A.diagonal(0, 1, 2).sqrt()[..., None]
    yield from triangular_errors(L, roots, upper=False)
    yield from triangular_errors(L.mT, 1.0, upper=True)
    B = right_hand_sides(A, roots)
    ours, theirs = (lambda L, B, library=library: library.cholesky_solve(B, L) for library in (fastchol, torch))
    yield from solve_errors("cholesky_solve", ours, theirs, L, B)
    yield from solve_errors("spd_solve", fastchol.spd_solve, torchs_spd_solve, A, B)
    gradient = (normal(seeded_generator(3), *A.shape) / roots).tril()
    whole: list[tuple[str, Callable[..., Any], Callable[..., Any], tuple[Tensor, ...], Tensor]] = [
        ("cholesky_inverse", fastchol.cholesky_inverse, torch.cholesky_inverse, (L,), roots),
        ("backward", partial(gradient_of_input, upper=False), torchs_backward, (L, gradient), roots),
    ]
    for name, own, other, inputs, weights in whole:
        exact = other(*(each.double() for each in inputs))
        yield name, column_errors(own(*inputs), exact, weights), column_errors(other(*inputs), exact, weights)
    # Either order of elimination can be far luckier than the other on a sparse matrix, so torch's worse one counts.
    exact, ones = torchs_factor_of_inverse(A.double()), torch.ones_like(roots)
    ways = partial(fastchol.cholesky_of_inverse, upper=True), torchs_factor_of_inverse, torchs_reversed_factor
    own_errors, *others = (column_errors(way(A), exact, ones) for way in ways)
    yield "cholesky_of_inverse", own_errors, torch.maximum(*others)


def graded(make: Maker, rising: bool) -> Tensor:
    """D·A·D, whose factor's rows are graded over `ROW_DECADES` decades."""
    A = make()
    sizes = decay(A.shape[-1], ROW_DECADES, A.device) * 10 ** (ROW_DECADES / 2)
    sizes = sizes.flip(0) if rising else sizes
    return A * (sizes[:, None] * sizes)


def definite_inputs(batch: int, n: int) -> dict[str, Maker]:
    makers = AuditInputs(batch, n).makers()
    if n > 2048:
        makers = {name: make for name, make in makers.items() if "cond" not in name or name.endswith("cond 4")}
    for name in ("dense cond 4", "lowrank cond 4", "network"):
        for rising in (False, True):
            makers[f"{name}, rows {'rising' if rising else 'falling'}"] = partial(graded, makers[name], rising)
    return makers


def have_margin(A: Tensor) -> Tensor:
    """The audit's test for each matrix, in both orders of elimination, since `cholesky_of_inverse` takes the other."""
    weakened = A.clone()
    weakened.diagonal(0, 1, 2).mul_(1 - 2.0**-22 * math.sqrt(A.shape[-1]) * 2)
    first, second = (torch.linalg.cholesky_ex(each).L for each in (weakened, weakened.flip(1, 2)))
    both: Tensor = (first.diagonal(0, 1, 2) > 0).all(1) & (second.diagonal(0, 1, 2) > 0).all(1)
    return both


def general_errors(batch: int, n: int) -> Iterator[tuple[str, Errors]]:
    """Triangles that no Cholesky made: LU's, which share one matrix, and QR's, plain or graded; and a near identity."""
    X = normal(seeded_generator(n + 3), min(batch, 4), n, n)
    sizes = decay(n, ROW_DECADES, X.device) * 10 ** (ROW_DECADES / 2)
    for label, matrices in (("plain", X), ("rows graded", X * sizes[:, None]), ("columns graded", X * sizes)):
        packed = torch.stack([torch.linalg.lu_factor_ex(each).LU for each in matrices])
        R = torch.stack([torch.linalg.qr(each, mode="r").R for each in matrices])
        for name, T, upper, unit in (
            ("L of LU", packed, False, True),
            ("U of LU", packed, True, False),
            ("R of QR", R, True, False),
        ):
            yield f"{name}, {label}", triangular_errors(T, 1.0, upper=upper, unitriangular=unit)
            yield f"{name}, {label}", triangular_errors(T.mT, 1.0, upper=not upper, unitriangular=unit)
    faint = torch.eye(n, device=X.device) + X.new_full(X.shape, FAINT).tril(-1)
    B = 1 + normal(seeded_generator(n + 4), len(X), n, max(n, 16)).abs() / 4
    ours, theirs = (partial(library.solve_triangular, upper=False) for library in (fastchol, torch.linalg))
    yield "faint updates", solve_errors("solve_triangular", ours, theirs, faint, B)


def check_shape(batch: int, n: int) -> list[Outcome]:
    shape, makers = f"{batch}x{n}", iter(definite_inputs(batch, n).items())
    outcomes: list[Outcome] = []
    while chunk := list(islice(makers, max(1, ENTRIES_AT_ONCE // (batch * n * n)))):
        A = torch.cat([make() for _, make in chunk])
        if kept := have_margin(A).nonzero()[:, 0].tolist():
            outcomes += outcomes_of(shape, [chunk[index // batch][0] for index in kept], definite_errors(A[kept]), EPS)
    for kind, errors in general_errors(batch, n):
        outcomes += outcomes_of(shape, [kind] * min(batch, 4), errors, EPS)
    return outcomes


if __name__ == "__main__":
    sys.exit(main(__doc__, check_shape, GPU_SHAPES))
