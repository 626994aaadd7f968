"""Each function beyond the factorization as a function of plain matrices, beside the same thing in torch's calls."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import fastchol
from api_inputs import definite


class Case(NamedTuple):
    """Both take Hermitian positive definite matrices A and right-hand sides B, and may ignore B."""

    ours: Callable
    torchs: Callable


def hermitian(A):
    return (A + A.mH) / 2


def triangular(**options):
    def call(library):
        return lambda A, B: library.solve_triangular(A, B if options.get("left", True) else B.mT, **options)

    return Case(call(fastchol), call(torch.linalg))


def triangle(A, upper):
    """With a real diagonal, as a factor has."""
    return hermitian(A).triu() if upper else hermitian(A).tril()


def inverse(factor, upper=False):
    """The forward mode of `torch.cholesky_inverse` disagrees with finite differences, so it cannot be the reference."""
    return torch.cholesky_solve(torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device), factor, upper)


def solve(upper):
    def call(library):
        return lambda A, B: library.cholesky_solve(B, triangle(A, upper), upper)

    return Case(call(fastchol), call(torch))


def invert(upper):
    return Case(
        lambda A, B: fastchol.cholesky_inverse(triangle(A, upper), upper),
        lambda A, B: inverse(triangle(A, upper), upper),
    )


def of_inverse(upper):
    return Case(
        lambda A, B: fastchol.cholesky_of_inverse(hermitian(A), upper=upper),
        lambda A, B: torch.linalg.cholesky(inverse(torch.linalg.cholesky(hermitian(A))), upper=upper),
    )


def jittered(upper, relative):
    """The first pivot is made negative, by so much that exactly the second retry succeeds."""

    def indefinite(A):
        first = torch.arange(A.shape[-1], device=A.device) == 0
        return hermitian(A) * ~(first | first[:, None]) - 0.75 * torch.diag(first)

    def torchs(A, B):
        A = indefinite(A)
        added = 3 * (A.diagonal(0, -2, -1).real.mean(-1)[..., None, None] if relative else 1)
        return torch.linalg.cholesky(A + added * torch.eye(A.shape[-1], device=A.device), upper=upper)

    options = {"jitter": 0.3, "relative": relative, "upper": upper}
    return Case(lambda A, B: fastchol.cholesky_jittered(indefinite(A), **options).L, torchs)


def backward(upper):
    def call(library):
        return lambda A, B: torch.func.vjp(lambda M: library.cholesky_ex(M, upper=upper).L, hermitian(A))[1](A @ A)[0]

    return Case(call(fastchol), call(torch.linalg))


CASES = {
    "solve_triangular": triangular(upper=False),
    "solve_triangular-upper-right-unit": triangular(upper=True, left=False, unitriangular=True),
    "cholesky_solve": solve(False),
    "cholesky_solve-upper": solve(True),
    "cholesky_inverse": invert(False),
    "cholesky_inverse-upper": invert(True),
    "spd_solve": Case(
        lambda A, B: fastchol.spd_solve(hermitian(A), B),
        lambda A, B: torch.cholesky_solve(B, torch.linalg.cholesky(hermitian(A))),
    ),
    "cholesky_of_inverse": of_inverse(False),
    "cholesky_of_inverse-upper": of_inverse(True),
    "cholesky_jittered": jittered(False, False),
    "cholesky_jittered-upper-relative": jittered(True, True),
    "backward": backward(False),
    "backward-upper": backward(True),
}
FUNCTIONS = [name for name in CASES if "-" not in name and name != "backward"]


def system(*shape, sides=2, device="cpu", dtype=torch.float32, seed=0):
    """A of shape (*shape, n), and B."""
    generator = torch.Generator(device).manual_seed(seed + 100)
    B = torch.randn(*shape, sides, device=device, dtype=dtype, generator=generator)
    return definite(*shape, device=device, dtype=dtype, seed=seed), B
