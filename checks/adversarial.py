"""Matrices built against fast precision: from a sparse factor whose rounding errors can be made to line up."""

import math
from dataclasses import dataclass

import torch

from reference import default_device, normal, seeded_generator

PATTERNS = ("banded", "bordered", "arrow", "sparse")


@dataclass(frozen=True)
class Design:
    """The factor is the identity, less `chain` on its subdiagonal, plus a pattern of entries of about equal size."""

    pattern: str
    width: int  # the band's, the number of dense last rows or first columns, or the entries in a sparse row
    mass: float  # the Euclidean norm of the pattern along its fullest row or column
    chain: float = 0.0
    pivot: float = 1.0  # the diagonal entry of a dense row
    push: float = 0.0  # how far each entry is moved towards its worst rounding error; 0 leaves that to chance
    mixed_signs: bool = False
    grading: int = 0  # the last row is scaled by 2 to this power, and the others in between

    def matrix(self, n: int, seed: int = 0) -> torch.Tensor:
        """One float32 matrix of that order."""
        factor = self._factor(n, seed)
        matrix = factor @ factor.T
        if self.push:
            moves = _worst_residual(factor) * self.push
            matrix += moves + moves.T
        scales = torch.linspace(0, self.grading, n, device=factor.device).round().exp2()
        return (matrix * scales[:, None] * scales).float()

    def _factor(self, n: int, seed: int) -> torch.Tensor:
        generator, index = seeded_generator(seed), torch.arange(n, device=default_device())
        row, column = index[:, None], index
        noise = normal(generator, n, n).double()
        inside = (column < row) & {
            "banded": row - column <= self.width,
            "bordered": row >= n - self.width,
            "arrow": column < self.width,
            "sparse": torch.special.ndtr(normal(generator, n, n)) < self.width / n,
        }[self.pattern]
        size = self.mass / math.sqrt(max(1, int(inside.sum(0).max()), int(inside.sum(1).max())))
        if self.push:  # rounding errors are largest, for their entries, just above a power of two
            entries = torch.full_like(noise, 2.0 ** round(math.log2(size)) * (1 + 2**-9))
        else:
            entries = size * (1 + noise.abs() / 64)
        factor: torch.Tensor = inside * (entries.copysign(noise) if self.mixed_signs else entries)
        factor.diagonal().fill_(1)
        if self.chain:
            factor.diagonal(-1).fill_(-round(self.chain * 1024) / 1024)
        if self.pattern == "bordered":
            factor.diagonal()[-self.width :] = self.pivot
        return factor


def _worst_residual(factor: torch.Tensor) -> torch.Tensor:
    """What fast precision leaves if each entry left of the 16×16 diagonal blocks is rounded by a full half ulp."""
    n = len(factor)
    step = torch.arange(n, device=factor.device) // 16
    half_ulps = (factor.abs().log2().floor() - 11).exp2() * (step < step[:, None])
    errors = half_ulps * (1 - torch.arange(n, device=factor.device) % 2 * 2)  # against the chain's sign
    return errors @ (factor * (step == step[:, None])).T


# A guard that looks only at pivots and diagonal entries keeps the first two, whose residuals reach 1 and 2.5 times the
# tolerance at n = 512. The others are the best finds of tools/worst_input.py.
DESIGNS = {
    "bordered chain": Design("bordered", 1, 1.5, chain=0.9, pivot=0.5),
    "bordered chain, aligned": Design("bordered", 1, 1.41, chain=0.875, pivot=0.5, push=0.9),
    "two borders, graded": Design("bordered", 2, 1.599, chain=0.5, pivot=0.25, push=0.99, grading=2),
    "bordered chain, half aligned": Design("bordered", 1, 1.135, chain=0.875, pivot=0.25, push=0.449),
    "arrow, aligned": Design("arrow", 4, 4.633, chain=0.97, push=0.99),
    "wide band, graded": Design("banded", 200, 0.655, chain=0.5, push=0.99, mixed_signs=True, grading=-8),
    "sparse, aligned": Design("sparse", 200, 0.533, push=0.99, mixed_signs=True),
}
