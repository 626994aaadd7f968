"""Checks beyond the leaderboard's own, run as modes of eval.py.

A mode's module has `GPU_SHAPES`, `CPU_SHAPES` and `run(kernel, shapes)`, which prints its progress and returns a report
whose `passed` field decides the exit code.
"""

from collections.abc import Callable

import torch

Kernel = Callable[[torch.Tensor], torch.Tensor]
Shape = tuple[int, int]  # batch, n


def describe(error: Exception) -> str:
    """An exception on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())
