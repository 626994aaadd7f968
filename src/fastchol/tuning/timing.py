"""Inputs like the leaderboard's, and rounds timed as it times them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fastchol.api.internals import keep_gpu_idle

RANKED_SHAPES = (
    *((4096, 32), (1024, 64), (256, 128), (64, 256), (16, 512), (640, 512), (4, 1024), (60, 1024)),
    *((2, 2048), (8, 2048), (1, 4096), (2, 4096), (1, 8192), (1, 16384), (1, 32768)),
)
ROUND_BYTES = 256 << 20  # a round reads about this much input, and overwrites as much beforehand to flush L2
MAX_INPUTS = 50
LONG_CALL_US = 1000
REST_CYCLES_PER_US = 16_000  # about eight times as long as the call
MOST_REST_CYCLES = 10**8


@contextlib.contextmanager
def gpu_products(precision: str) -> Iterator[None]:
    """Forms float32 products in `ieee` or in `tf32` for a while."""
    backend = torch.backends.cuda.matmul
    before, backend.fp32_precision = backend.fp32_precision, precision
    try:
        yield
    finally:
        backend.fp32_precision = before


def normal(seed: int, *shape: int) -> torch.Tensor:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(seed))


def dense_inputs(batch: int, n: int) -> list[torch.Tensor]:
    """One round's inputs, XXᵀ/n + 0.01·I. TF32 makes them seven times sooner, and no less definite."""
    count = max(1, min(MAX_INPUTS, ROUND_BYTES // (4 * batch * n * n)))
    with gpu_products("tf32"):
        return [_damped_gram(normal(n + index, batch, n, n), 1e-2) for index in range(count)]


def hard_input(batch: int, n: int) -> torch.Tensor:
    """Nearly of low rank, so that fast precision has to redo it."""
    with gpu_products("ieee"):
        return _damped_gram(normal(n, batch, n, max(1, min(n // 8, 64))), 1e-3)


def _damped_gram(x: torch.Tensor, damping: float) -> torch.Tensor:
    gram = x @ x.mT
    gram = (gram + gram.mT).div_(2 * x.shape[2])
    gram.diagonal(dim1=1, dim2=2).add_(damping)
    return gram


def rest_after(microseconds: float) -> None:
    """Long calls back to back reach the card's power limit, which blurs a comparison, so the card rests after them.

    It does so in a kernel, since a host that has slept starts the next round late.
    """
    if microseconds > LONG_CALL_US:
        keep_gpu_idle(min(int(REST_CYCLES_PER_US * microseconds), MOST_REST_CYCLES))


def time_round(function: Callable[[Any], Any], inputs: Sequence[Any], outputs: list[Any]) -> float:
    """Microseconds a call, for one call per input from a cold L2 cache. Their results replace `outputs`."""
    torch.cuda.synchronize()
    torch.empty(ROUND_BYTES // 8, dtype=torch.int64, device="cuda").fill_(1)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    start.record()
    outputs[:] = [function(data) for data in inputs]
    end.record()
    torch.cuda.synchronize()
    microseconds = float(start.elapsed_time(end)) * 1e3 / len(inputs)
    rest_after(microseconds)
    return microseconds
