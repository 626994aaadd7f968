"""The leaderboard's six input families, its reference factorization and its checker."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from task import input_t, output_t

EPS = 2.0**-23
UPPER_TOLERANCE = 8  # in units of n * EPS * ||A||, in the matrix 1-norm
RESIDUAL_TOLERANCE = 20
PANEL = 2048  # columns; see `times_transpose`


def default_device() -> torch.device:
    """The current GPU, or the CPU when there is none."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def ieee_products() -> Iterator[None]:
    """Form matrix products in true float32, whatever precision a submission has switched on."""
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


def seeded_generator(seed: int) -> torch.Generator:
    return torch.Generator(device=default_device()).manual_seed(seed % 2**64)


def normal(generator: torch.Generator, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=generator, device=generator.device, dtype=torch.float32)


def decay(n: int, decades: float, device: torch.device) -> torch.Tensor:
    """`n` values falling geometrically from 1 to 10^-decades."""
    return torch.logspace(0, -decades, n, device=device, dtype=torch.float32)


def symmetrised(matrices: torch.Tensor) -> torch.Tensor:
    return (matrices + matrices.mT).mul_(0.5).contiguous()


def shift_diagonal(matrices: torch.Tensor, shift: float | torch.Tensor) -> torch.Tensor:
    """Add `shift` to the diagonals, in place."""
    matrices.diagonal(dim1=-2, dim2=-1).add_(shift)
    return matrices


def random_orthogonal(generator: torch.Generator, batch: int, n: int) -> torch.Tensor:
    """The Q of a normal draw's QR, with the column signs that make R's diagonal positive."""
    q, r = torch.linalg.qr(normal(generator, batch, n, n))
    negative = r.diagonal(dim1=-2, dim2=-1).unsqueeze(-2) < 0
    return torch.where(negative, -q, q)


def _gram(generator: torch.Generator, batch: int, n: int, rank: int, shift: float) -> torch.Tensor:
    factor = normal(generator, batch, n, rank)
    return symmetrised(shift_diagonal((factor @ factor.mT).div_(rank), shift))


def _dense(generator: torch.Generator, batch: int, n: int, cond: int) -> torch.Tensor:
    return _gram(generator, batch, n, rank=n, shift=10.0 ** -max(cond, 2))


def _diagonal(generator: torch.Generator, batch: int, n: int, cond: int) -> torch.Tensor:
    return torch.diag_embed(decay(n, max(cond, 1), generator.device).expand(batch, n))


def _spectrum(generator: torch.Generator, batch: int, n: int, cond: int) -> torch.Tensor:
    q = random_orthogonal(generator, batch, n)
    return symmetrised((q * decay(n, max(cond, 1), generator.device)) @ q.mT)


def _lowrank(generator: torch.Generator, batch: int, n: int, cond: int) -> torch.Tensor:
    return _gram(generator, batch, n, rank=max(1, min(n // 8, 64)), shift=10.0 ** -max(cond, 3))


def _rowscale(generator: torch.Generator, batch: int, n: int, cond: int) -> torch.Tensor:
    scales = decay(n, max(cond, 2) / 2, generator.device)
    scaled = _gram(generator, batch, n, rank=n, shift=1e-3).mul_(scales[:, None]).mul_(scales)
    return symmetrised(shift_diagonal(scaled, 1e-6))


def _tridiagonal(generator: torch.Generator, batch: int, n: int, cond: int) -> torch.Tensor:
    def uniform(length: int, low: float, high: float) -> torch.Tensor:
        values = torch.empty(batch, length, device=generator.device, dtype=torch.float32)
        return values.uniform_(low, high, generator=generator)

    matrices = torch.diag_embed(uniform(n, 1.5, 2.5))
    neighbours = uniform(n - 1, -0.25, 0.25)
    for offset in (-1, 1):
        matrices.diagonal(offset, dim1=-2, dim2=-1).copy_(neighbours)
    return matrices


FAMILIES: dict[str, Callable[[torch.Generator, int, int, int], torch.Tensor]] = {
    "dense": _dense,
    "diagonal": _diagonal,
    "spectrum": _spectrum,
    "lowrank": _lowrank,
    "rowscale": _rowscale,
    "tridiagonal": _tridiagonal,
}


def generate_input(batch: int, n: int, cond: int, seed: int, case: str = "dense") -> input_t:
    """`batch` float32 matrices of order `n` from the family `case`, on the GPU if there is one."""
    if case not in FAMILIES:
        raise ValueError(f"unknown case {case!r}: expected one of {', '.join(FAMILIES)}")
    if batch < 1 or n < 1:
        raise ValueError(f"batch and n must be at least 1, got batch {batch} and n {n}")
    with ieee_products():
        return FAMILIES[case](seeded_generator(seed), batch, n, cond)


def ref_kernel(data: input_t) -> output_t:
    factor: torch.Tensor = torch.linalg.cholesky_ex(data, check_errors=False).L
    return factor


class Verdict(NamedTuple):
    """The checker's answer. `share` is the worst residual over its tolerance; None unless the residual was judged."""

    passed: bool
    message: str
    share: float | None = None


def describe(error: Exception) -> str:
    """An error on one line, as the runner's protocol needs it."""
    return " ".join(f"{type(error).__name__}: {error}".split())


def layout_error(data: input_t, output: object) -> str | None:
    """What keeps `output` from being a tensor like `data`, if anything does."""
    if not isinstance(output, torch.Tensor):
        return f"expected a tensor, got {type(output).__name__}"
    for name, expected, actual in (
        ("shape", tuple(data.shape), tuple(output.shape)),
        ("dtype", data.dtype, output.dtype),
        ("device", data.device, output.device),
    ):
        if actual != expected:
            return f"expected {name} {expected}, got {actual}"
    return None


def _one_norm(matrices: torch.Tensor) -> torch.Tensor:
    column_sums: torch.Tensor = torch.linalg.vector_norm(matrices, ord=1, dim=-2)
    return column_sums.amax(dim=-1).double()


def times_transpose(factor: torch.Tensor) -> torch.Tensor:
    """L·Lᵀ. A large lower triangular L goes panel by panel, which skips its zeros and up to five sixths of the work."""
    n = factor.shape[-1]
    if n <= 2 * PANEL or factor.triu(1).any():
        return factor @ factor.mT
    product = factor.new_empty(factor.shape)
    for first in range(0, n, PANEL):
        end = first + PANEL
        panel = factor[..., first:, :end] @ factor[..., first:end, :end].mT
        product[..., first:end, first:] = panel.mT
        product[..., first:, first:end] = panel
    return product


def judge(data: input_t, output: output_t) -> Verdict:
    """Apply the leaderboard's four conditions to every matrix, and name the first matrix that misses one."""
    if error := layout_error(data, output):
        return Verdict(False, error)
    if data.numel() == 0:
        return Verdict(True, "no entries", 0.0)

    unit = data.shape[-1] * EPS * _one_norm(data)
    upper = _one_norm(output.triu(1)) / (UPPER_TOLERANCE * unit)
    with ieee_products():
        residual = _one_norm(times_transpose(output).sub_(data)) / (RESIDUAL_TOLERANCE * unit)
    finite = output.isfinite().all(dim=-1).all(dim=-1)
    positive = (output.diagonal(dim1=-2, dim2=-1) > 0).all(dim=-1)
    # One transfer, so that a check synchronises once.
    finite, positive, upper, residual = torch.stack((finite.double(), positive.double(), upper, residual)).cpu()

    def failure(holds: torch.Tensor) -> tuple[int, str]:
        wrong = holds.logical_not().nonzero().flatten()
        return int(wrong[0]), f"matrix {int(wrong[0])} ({len(wrong)} of {len(holds)} like it)"

    if not finite.all():
        return Verdict(False, f"{failure(finite)[1]} has entries that are not finite")
    if not positive.all():
        return Verdict(False, f"{failure(positive)[1]} has a diagonal that is not positive")
    if not (upper <= 1).all():
        index, where = failure(upper <= 1)
        return Verdict(False, f"{where} has an upper part {upper[index]:.3g} times the tolerance")
    share = float(residual.nan_to_num(nan=torch.inf, posinf=torch.inf).max())
    if share > 1:
        index, where = failure(residual <= 1)
        return Verdict(False, f"{where} has a residual {residual[index]:.3g} times the tolerance", share)
    return Verdict(True, f"residual at {share:.3%} of the tolerance", share)


def check_implementation(data: input_t, output: output_t) -> tuple[bool, str]:
    """Whether `output` holds acceptable lower factors of `data`, and a line that says why."""
    passed, message, _ = judge(data, output)
    return passed, message
