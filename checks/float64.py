"""`python -m checks.float64`: the audit for float64, through the API. Is every factor about as accurate as torch's?

No wider type can be the truth. Instead the residual R = A − LLᵀ is formed almost without rounding. To first order,
a solution x is then wrong by A⁻¹Rx, and each pivot's logarithm by its diagonal entry of L⁻¹RL⁻ᵀ.
"""

import math
import sys
from functools import cached_property, partial

import torch
from torch import Tensor

import fastchol
from checks.inputs import AuditInputs, Maker, scaled
from checks.ratios import Errors, Outcome, main, outcomes_of
from reference import default_device, seeded_generator, shift_diagonal, symmetrised
from task import Shape

GPU_SHAPES: list[Shape] = [
    (7, 1),
    (64, 6),
    (16, 13),
    (8, 32),
    (4, 50),
    (2, 128),
    (2, 203),
    (2, 512),
    (1, 1001),
    (1, 2048),
]
EPS = 2.0**-52
# These few of the float32 audit's inputs have a structure that the ones below lack.
BORROWED = (
    "network",
    "gram",
    "outliers 0.5n samples",
    "tridiagonal cond 1",
    "coupled two-valued, leading block 0.0001",
)


class Float64Inputs:
    """Makes the inputs of one shape, each on demand and the same every time."""

    def __init__(self, batch: int, n: int) -> None:
        self.batch, self.n, self.device = batch, n, default_device()

    def makers(self) -> dict[str, Maker]:
        """Every input of this shape, by name."""
        makers: dict[str, Maker] = {"dense": partial(self.gram, self.n, 1e-2)}
        for cond in (2, 6, 10, 12, 14):
            makers[f"spectrum cond {cond}"] = partial(self.spectrum, cond)
        for damping in (1e-4, 1e-8, 1e-12):
            makers[f"lowrank + {damping}"] = partial(self.gram, max(1, min(self.n // 8, 64)), damping)
            makers[f"rbf + {damping}"] = partial(self.rbf, damping)
            makers[f"equicorrelated + {damping}"] = partial(self.equicorrelated, damping)
        for power in (280, -280):
            for name in ("dense", "spectrum cond 14"):
                makers[f"{name} times 1e{power}"] = partial(scaled, makers[name], 10.0**power)
            makers[f"dense, diagonal from 1e{-power} to 1e{power}"] = partial(self.graded, makers["dense"], power)
        narrow = AuditInputs(self.batch, self.n).makers()
        return makers | {name: partial(_widened, narrow[name]) for name in BORROWED}

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=seeded_generator(self.n), device=self.device, dtype=torch.float64)

    def steps(self, first: float, last: float) -> Tensor:
        return torch.linspace(first, last, self.n, device=self.device, dtype=torch.float64)

    def gram(self, rank: int, damping: float) -> Tensor:
        x = self.normal(self.batch, self.n, rank)
        return shift_diagonal(symmetrised(x @ x.mT / rank), damping)

    @cached_property
    def orthogonal(self) -> Tensor:
        q: Tensor = torch.linalg.qr(self.normal(self.n, self.n)).Q
        return q

    def spectrum(self, cond: int) -> Tensor:
        values = (10 ** self.steps(0, -cond))[self.normal(self.batch, 1, self.n).argsort()]
        return symmetrised((self.orthogonal * values) @ self.orthogonal.mT)

    def rbf(self, damping: float) -> Tensor:
        points = self.steps(0, 10)
        return shift_diagonal((-0.5 * (points[:, None] - points) ** 2).exp(), damping).repeat(self.batch, 1, 1)

    def equicorrelated(self, damping: float) -> Tensor:
        return shift_diagonal(self.steps(1.05, 1.05).repeat(self.batch, self.n, 1), damping)

    def graded(self, make: Maker, power: int) -> Tensor:
        sizes = 10 ** self.steps(-power / 2, power / 2)
        return make() * (sizes[:, None] * sizes)


def _widened(make: Maker) -> Tensor:
    return make().double()


def unit_scales(A: Tensor) -> Tensor:
    """For each row, the power of two that brings the diagonal to between 1/2 and 2. It is built from its bits."""
    exponents = A.diagonal(0, 1, 2).contiguous().view(torch.int64) >> 52
    return ((1534 - (exponents >> 1)) << 52).view(torch.float64)[..., None]


def residual(A: Tensor, L: Tensor) -> Tensor:
    """A − LLᵀ, where the rows of L have norms under 2.

    The leading part of L is a multiple of 2⁻²⁵. Every partial sum of its product is a multiple of 2⁻⁵⁰ under 4, and
    so exact. The rest is 2²⁶ times smaller, and so are its rounding errors.
    """
    leading = (L * 2.0**25).round_().mul_(2.0**-25)
    rest = L - leading
    return (A - leading @ leading.mT) - (leading @ rest.mT + rest @ L.mT)


def errors(A: Tensor) -> Errors:
    """On the matrices scaled to a diagonal near 1, so that small rows count as much as large ones."""
    scales, norm, sweep = unit_scales(A), torch.linalg.matrix_norm, torch.linalg.solve_triangular
    ours, info = fastchol.cholesky_ex(A)
    ours = ours.masked_fill((info != 0)[:, None, None], torch.nan)
    A, L, ours = A * scales * scales.mT, torch.linalg.cholesky_ex(A).L * scales, ours * scales
    residuals = [residual(A, each) for each in (ours, L)]

    def solve(B: Tensor) -> Tensor:
        solution: Tensor = sweep(L.mT, sweep(L, B, upper=False), upper=True)
        return solution

    x = solve(Float64Inputs(*A.shape[:2]).normal(*A.shape[:2], 4))
    pivots = [sweep(L, sweep(L, R, upper=False).mT, upper=False).diagonal(0, 1, 2) for R in residuals]
    # As in the audit, the log-determinant's error has a floor: that of torch's pivots with independent signs.
    scatter = pivots[1].norm(dim=1).clamp_min(EPS * math.sqrt(A.shape[-1]))
    measures = {
        "residual": [norm(R, 1) / norm(A, 1) for R in residuals],
        "solve": [norm(solve(R @ x)) / norm(x) for R in residuals],
        "log-determinant": [each.sum(1).abs().maximum(scatter) for each in pivots],
    }
    return ((name, own, other) for name, (own, other) in measures.items())


def check_shape(batch: int, n: int) -> list[Outcome]:
    """All inputs go in one batch. Those count that torch still factors with 2⁻⁵¹·√n less of their diagonal."""
    makers = Float64Inputs(batch, n).makers()
    names, A = list(makers), torch.cat([make() for make in makers.values()])
    weakened = A.clone()
    weakened.diagonal(0, 1, 2).mul_(1 - 2.0**-51 * math.sqrt(n))
    factor, info = torch.linalg.cholesky_ex(weakened)
    kept = ((info == 0) & (factor.diagonal(0, 1, 2) > 0).all(1)).nonzero()[:, 0].tolist()
    return list(outcomes_of(f"{batch}x{n}", [names[index // batch] for index in kept], errors(A[kept]), EPS))


if __name__ == "__main__":
    sys.exit(main(__doc__, check_shape, GPU_SHAPES))
