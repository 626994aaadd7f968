"""From a kind of input to its executor: what the leaderboard entry and the public API share."""

import functools
import os
from typing import Any

import torch

from fastchol.dispatch import choose_plan
from fastchol.engines.base import Problem
from fastchol.routes.table import FACTORIZATION
from fastchol.runtime.device import open_device
from fastchol.runtime.executor import Executor

PRECISIONS = ("fast", "full")


def describe_problem(
    batch: int,
    n: int,
    dtype: torch.dtype,
    precision: str,
    aligned: bool,
    operation: str = FACTORIZATION,
    right_hand_sides: int = 0,
    flags: tuple[Any, ...] = (),
) -> Problem:
    """`FASTCHOL_PORTABLE=1` keeps a Hopper card to the routes that other cards take."""
    if precision not in PRECISIONS:
        raise ValueError(f"expected precision 'fast' or 'full', got {precision!r}")
    portable, name = os.environ.get("FASTCHOL_PORTABLE") == "1", str(dtype).removeprefix("torch.")
    return Problem(batch, n, name, precision, aligned, portable, operation, right_hand_sides, flags)


@functools.lru_cache(maxsize=512)
def executor_for(index: int, *facts: Any) -> Executor:
    """The compiled and loaded plan on `cuda:index`, for the problem that `describe_problem` makes of `facts`."""
    device = open_device(index)
    return Executor(device, choose_plan(describe_problem(*facts), device.card))
