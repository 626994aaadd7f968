"""Search for a matrix that fast precision keeps although its residual exceeds the leaderboard's tolerance.

It needs no GPU: the fast pass and its guard are modelled in torch, and a test holds the model to the kernel. For each
size and each pattern of checks/adversarial.py, its known designs and random ones are tried, and the worst that is kept
is then varied.
"""

import argparse
import random
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from checks.adversarial import DESIGNS, PATTERNS, Design
from reference import EPS

# As in guard.cuh and auditor.cuh.
WEAKEST_PIVOT, DIAGONAL_ALLOWANCE, LEDGER_LIMIT, SAMPLED_ENTRIES, TILE = 2.0**-6, 3 / 16, 11 / 16, 1024, 128
MOST_ROUNDS = 3  # as in newton.cuh


class Outcome(NamedTuple):
    """The shares are of the tolerance."""

    share: float  # the residual's
    charged: float  # the ledger's largest word
    strong_pivots: bool

    @property
    def kept(self) -> bool:
        return self.strong_pivots and self.charged <= LEDGER_LIMIT


def scales_of(matrix: torch.Tensor) -> torch.Tensor:
    return (78.0 - ((matrix.diagonal().view(torch.int32) >> 23) + 1) // 2).exp2()


def iterated(pivots: torch.Tensor, balance: torch.Tensor) -> torch.Tensor | None:
    """Y as newton.cuh finds it, or None where the kernel eliminates instead."""

    def rounded(exact: torch.Tensor) -> torch.Tensor:
        return exact.half().float()

    identity = torch.eye(len(pivots))
    lower_share = torch.ones_like(pivots).tril(-1) + identity / 2
    error = rounded(pivots * (balance[:, None] * balance) - identity)
    transposed = torch.zeros_like(pivots)
    for rounds in range(1, MOST_ROUNDS + 1):
        lower, upper = error * lower_share, error * lower_share.T
        transposed = rounded(rounded(transposed - upper) - transposed @ lower.T)
        product = rounded(-lower @ error.T)
        error = rounded(product - rounded(upper + product) @ lower.T)
        sizes = (2**15 * error.square() + 4 * transposed.square()).view(4, 2, 2, 4, 2, 2).sum((1, 4))  # by half lanes
        if rounds > 1 and sizes.max() < 2:
            return rounded(rounded(identity - error * lower_share) @ transposed.T - error * lower_share)
    return None


def fast_pass(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The factor, and the residuals that the kernel tallies. The size must be a multiple of 16."""
    scales = scales_of(matrix)
    scaled = matrix * scales[:, None] * scales
    factor, residuals = torch.zeros_like(matrix), torch.zeros_like(matrix)
    for left in range(0, len(matrix), 16):
        step, below = slice(left, left + 16), slice(left + 16, None)
        columns = scaled[left:, step] - factor[left:, :left] @ factor[step, :left].T
        columns[:16] = columns[:16].tril() + columns[:16].tril(-1).T
        last_update = factor[step, left - 16 * bool(left % TILE) : left].square().sum(1)
        balance = (columns.diagonal() + last_update).rsqrt()
        if (y := iterated(columns[:16], balance)) is not None:
            solved = columns * balance + (columns * balance).half().float() @ y.T
            pivots = solved[:16].tril()
            residuals[step, step] = (columns[:16] - pivots @ pivots.T).tril()
        else:
            pivots, failed = torch.linalg.cholesky_ex(columns[:16])
            pivots = pivots * (torch.nan if failed else 1)
            solved = torch.linalg.solve_triangular(pivots.T, columns, upper=True, left=False)
        factor[step, step], factor[below, step] = pivots, solved[16:].half()
        residuals[below, step] = columns[16:] - factor[below, step] @ pivots.T
    return factor / scales[:, None], residuals / scales[:, None] / scales


def ledger(matrix: torch.Tensor, residuals: torch.Tensor) -> torch.Tensor:
    """The guard's word for each row of tiles, for an n that is a multiple of 128 and tasks of single tiles."""
    n, tiles, scales = len(matrix), len(matrix) // TILE, scales_of(matrix)
    # A lane has two rows of a strip, and four columns of each step.
    lanes = residuals.abs().view(tiles, 8, 4, 2, 2, tiles, 8, 4, 4).sum(3).flatten(2, 3)
    rows = lanes.sum((4, 5, 6)).amax((1, 2))
    columns = lanes.amax((4, 6)).sum(2).amax(3).sum(1)

    def sampled_norm(tile: int) -> float:
        largest = TILE * tile + int(scales[TILE * tile : TILE * (tile + 1)].argmin())
        row = largest if 3 * scales[largest] < scales[-1] else n - 1
        first = max(0, min(row - SAMPLED_ENTRIES // 2, n - SAMPLED_ENTRIES))
        return float(matrix[row, first : first + SAMPLED_ENTRIES].abs().sum())

    diagonals = 2.0**28 / scales.view(tiles, TILE).amin(1).square()
    norms = torch.tensor([sampled_norm(tile) for tile in range(tiles)]).maximum(diagonals).maximum(diagonals[:, None])
    rows, columns = (each / (20 * n * EPS * norms) for each in (rows, columns))
    own = ((rows + columns).diagonal() - DIAGONAL_ALLOWANCE).clamp(min=0)
    return rows.tril(-1).sum(1) + columns.tril(-1).sum(0) + own


def judge(matrix: torch.Tensor) -> Outcome:
    factor, residuals = fast_pass(matrix)
    error, norm = ((each.abs().sum(0).max()) for each in (factor @ factor.T - matrix, matrix))
    strong = bool((factor.diagonal() * factor.diagonal().abs() >= WEAKEST_PIVOT * matrix.diagonal()).all())
    return Outcome(float(error / (20 * len(matrix) * EPS * norm)), float(ledger(matrix, residuals).max()), strong)


def random_design(pattern: str, draw: random.Random) -> Design:
    return Design(
        pattern,
        width=draw.choice((1, 1, 2, 4, 16, 17, 64, 200)),
        mass=round(2 ** draw.uniform(-3, 3), 3),
        chain=draw.choice((0, 0.5, 0.75, 0.875, 0.97)),
        pivot=draw.choice((0.25, 0.5, 1)),
        push=draw.choice((0, round(draw.uniform(0.05, 0.98), 3), 0.98)),
        mixed_signs=draw.random() < 0.5,
        grading=draw.choice((0, 0, -2, 2, -8, 8)),
    )


def varied(design: Design, draw: random.Random) -> Design:
    if design.push and draw.random() < 0.4:
        return replace(design, push=round(min(0.99, design.push * draw.uniform(0.8, 1.4)), 3))
    name, value = draw.choice(list(asdict(random_design(design.pattern, draw)).items())[1:])
    return replace(design, **{name: value})


def search(n: int, pattern: str, tries: int, seed: int) -> tuple[float, float, Design | None]:
    """The largest share among matrices with strong pivots, the largest among those kept, and the latter's design."""
    draw, unguarded, worst, best = random.Random(f"{seed} {n} {pattern}"), 0.0, 0.0, None
    known = [design for design in DESIGNS.values() if design.pattern == pattern]
    for attempt in range(tries):
        design = varied(best, draw) if best and 3 * attempt >= tries else random_design(pattern, draw)
        design = known.pop() if known else design
        outcome = judge(design.matrix(n).cpu())
        if outcome.strong_pivots:
            unguarded = max(unguarded, outcome.share)
        if outcome.kept and not outcome.share <= worst:
            worst, best = outcome.share, design
    return unguarded, worst, best


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[512, 1024, 2048, 4096], help="multiples of 128")
    parser.add_argument("--tries", type=int, default=600, help="for each pattern at n = 512; fewer as n grows")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if any(n < TILE or n % TILE for n in args.sizes):
        parser.error("every size must be a multiple of 128")
    print(f"{'n':>6}{'pattern':>10}{'by pivots':>11}{'kept':>7}  the worst that is kept")
    shares = []
    for n in args.sizes:
        for pattern in PATTERNS:
            unguarded, worst, design = search(n, pattern, max(6, round(args.tries * (512 / n) ** 1.8)), args.seed)
            print(f"{n:>6}{pattern:>10}{unguarded:>11.2f}{worst:>7.2f}  {design}", flush=True)
            shares.append(worst)
    return 0 if all(share <= 1 for share in shares) else 1


if __name__ == "__main__":
    sys.exit(main())
