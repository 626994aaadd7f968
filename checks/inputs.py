"""The audit's inputs: the leaderboard's families at every condition, and matrices that break low-precision kernels."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import torch

from checks.adversarial import DESIGNS, Design
from reference import (
    decay,
    default_device,
    generate_input,
    ieee_products,
    normal,
    random_orthogonal,
    seeded_generator,
    shift_diagonal,
    symmetrised,
)

Maker = Callable[[], torch.Tensor]

# Cond from 1 to 8, without the values that a family clamps or ignores, which would repeat an input.
CONDITIONS = {
    "dense": range(2, 9),
    "diagonal": range(1, 9),
    "spectrum": range(1, 9),
    "lowrank": range(3, 9),
    "rowscale": range(2, 9),
    "tridiagonal": range(1, 2),
}

# Above n = 8192 a check takes up to seconds, so only these run; above 16384, only the first three.
HARD_FEW = (
    "lowrank cond 4",
    "rbf jitter 0.0001",
    "equicorrelated 1.05 + 0.02",
    "dense cond 4",
    "outliers 0.5n samples",
    "lowrank cond 4 times 4^40",
)


class AuditInputs:
    """Makes the inputs of one shape, each on demand and the same every time. All draws are seeded with `n`."""

    def __init__(self, batch: int, n: int) -> None:
        self.batch = batch
        self.n = n
        self.device = default_device()

    def makers(self) -> dict[str, Maker]:
        """Every input of this shape, by name."""
        makers: dict[str, Maker] = {}
        for case, conditions in CONDITIONS.items():
            for cond in conditions:
                makers[f"{case} cond {cond}"] = partial(self.family, case, cond)
        for jitter in (1e-2, 1e-3, 1e-4):
            makers[f"rbf jitter {jitter}"] = partial(self.rbf, jitter)
        for samples in (0.5, 2):
            makers[f"outliers {samples}n samples"] = partial(self.outliers, max(1, int(samples * self.n)))
        for common, own in ((1.05, 0.02), (1.05, 0.1), (0.7, 0.001)):
            makers[f"equicorrelated {common} + {own}"] = partial(self.equicorrelated, common, own)
        makers["gram"] = self.gram
        makers["network"] = self.network
        for kind in ("orthogonal", "projector", "two-valued"):
            for leading in (1, 0.1, 1e-4):
                makers[f"coupled {kind}, leading block {leading}"] = partial(self.coupled, kind, leading)
        if 512 <= self.n <= 4096:
            makers |= {name: partial(self.designed, design) for name, design in DESIGNS.items()}
        for name in ("dense cond 2", "lowrank cond 4"):
            for power in (40, -40):
                makers[f"{name} times 4^{power}"] = partial(scaled, makers[name], 4.0**power)
        if self.batch > 1:
            for hard, place, where in (
                ("lowrank cond 4", "first", slice(0, 1)),
                ("rbf jitter 0.0001", "last", slice(-1, None)),
                ("spectrum cond 5", "alternating", slice(1, None, 2)),
                ("dense cond 2 times 4^-40", "alternating", slice(0, None, 2)),
            ):
                makers[f"mixed, {hard} {place}"] = partial(mixed, makers["dense cond 2"], makers[hard], where)
        if self.n > 8192:
            return {name: makers[name] for name in (HARD_FEW[:3] if self.n > 16384 else HARD_FEW)}
        return makers

    def family(self, case: str, cond: int) -> torch.Tensor:
        if case == "spectrum":
            return self.spectrum(cond)
        return generate_input(self.batch, self.n, cond, self.n, case)

    @cached_property
    def half_orthogonal(self) -> torch.Tensor:
        return random_orthogonal(seeded_generator(self.n), 1, self.n - self.n // 2)[0]

    @cached_property
    def orthogonal(self) -> torch.Tensor:
        return random_orthogonal(seeded_generator(self.n), 1, self.n)[0]

    def spectrum(self, cond: int) -> torch.Tensor:
        """The spectrum family from one Q, as batched QR is slow: each matrix takes the eigenvalues in its own order."""
        order = normal(seeded_generator(self.n + cond), self.batch, 1, self.n).argsort(dim=-1)
        with ieee_products():
            return symmetrised((self.orthogonal * decay(self.n, cond, self.device)[order]) @ self.orthogonal.mT)

    def rbf(self, jitter: float) -> torch.Tensor:
        """A Gaussian kernel of length scale 0.1 on evenly spaced points in [0, 1]."""
        points = torch.linspace(0, 1, self.n, device=self.device, dtype=torch.float32)
        kernel = (points[:, None] - points).div_(0.1).square_().mul_(-0.5).exp_()
        return shift_diagonal(kernel, jitter).repeat(self.batch, 1, 1)

    def outliers(self, samples: int) -> torch.Tensor:
        """XᵀX with up to four columns of X 100 times larger, damped by 1% of its mean diagonal."""
        generator = seeded_generator(self.n)
        x = normal(generator, self.batch, samples, self.n)
        x[:, :, normal(generator, self.n).argsort()[: min(4, (self.n + 7) // 8)]] *= 100
        with ieee_products():
            gram = symmetrised(x.mT @ x)
        return shift_diagonal(gram, 0.01 * gram.diagonal(dim1=-2, dim2=-1).mean(dim=-1, keepdim=True))

    def gram(self) -> torch.Tensor:
        """XXᵀ with 32 spare columns and no damping, whose last pivots show any bias in the updates."""
        x = normal(seeded_generator(self.n), self.batch, self.n, self.n + 32)
        with ieee_products():
            return symmetrised(x @ x.mT)

    def network(self) -> torch.Tensor:
        """A square grid of resistors with a small leak to ground: sparse, and ill-conditioned with no small pivot."""
        generator = seeded_generator(self.n)
        links = torch.zeros(self.batch, self.n, self.n, device=self.device)
        for offset in (1, math.isqrt(self.n)):
            band = links.diagonal(-offset, dim1=-2, dim2=-1)
            band -= normal(generator, *band.shape).exp_()
        links = symmetrised(links)
        return shift_diagonal(links, 1e-3 - links.sum(-1))

    def designed(self, design: Design) -> torch.Tensor:
        return design.matrix(self.n).repeat(self.batch, 1, 1)

    def equicorrelated(self, common: float, own: float) -> torch.Tensor:
        """common·ones + own·I, whose rounding errors line up instead of cancelling."""
        ones = torch.full((self.batch, self.n, self.n), common, device=self.device, dtype=torch.float32)
        return shift_diagonal(ones, own)

    def coupled(self, kind: str, leading: float) -> torch.Tensor:
        """[[e·I, √e·Cᵀ], [√e·C, B]] with e = `leading`, whose factor holds large terms that cancel in B.

        C has nearly orthogonal rows and B = CCᵀ + 0.1·I, or CCᵀ is a dense projector and B = 1.1·I. The two-valued C is
        a shifted Hadamard matrix, so that its rounding errors line up as well.
        """
        half = self.n // 2
        rest = self.n - half
        if kind == "two-valued":
            signs = torch.ones(1, 1, device=self.device)
            while len(signs) < rest:
                signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
            coupling = (1.048 * signs[:rest, :half] + 0.0165) / len(signs) ** 0.5
        else:
            coupling = self.half_orthogonal[:, :half].clone()
        matrix = torch.eye(self.n, device=self.device)
        if kind == "projector":
            coupling[:, half // 2 :] = 0
        else:
            with ieee_products():
                matrix[half:, half:] = coupling @ coupling.mT
        matrix.diagonal()[:half] = leading
        matrix.diagonal()[half:] += 0.1
        matrix[half:, :half] = leading**0.5 * coupling
        matrix[:half, half:] = matrix[half:, :half].mT
        return symmetrised(matrix[None]).repeat(self.batch, 1, 1)


def scaled(make: Maker, factor: float) -> torch.Tensor:
    return make().mul_(factor)


def mixed(make_easy: Maker, make_hard: Maker, where: slice) -> torch.Tensor:
    matrices = make_easy()
    matrices[where] = make_hard()[where]
    return matrices
