"""From a kind of input to its executor: what the leaderboard entry and the public API share."""

import functools
import os

import torch

from fastchol.dispatch import choose_plan
from fastchol.engines.base import Problem
from fastchol.runtime.device import open_device
from fastchol.runtime.executor import Executor

PRECISIONS = ("fast", "full")


def describe_problem(batch: int, n: int, dtype: torch.dtype, precision: str, aligned: bool) -> Problem:
    """`FASTCHOL_PORTABLE=1` keeps a Hopper card to the routes that other cards take."""
    if precision not in PRECISIONS:
        raise ValueError(f"expected precision 'fast' or 'full', got {precision!r}")
    portable = os.environ.get("FASTCHOL_PORTABLE") == "1"
    return Problem(batch, n, str(dtype).removeprefix("torch."), precision, aligned, portable)


@functools.lru_cache(maxsize=512)
def executor_for(batch: int, n: int, dtype: torch.dtype, precision: str, aligned: bool, index: int) -> Executor:
    """The compiled and loaded plan for such inputs on `cuda:index`."""
    device = open_device(index)
    return Executor(device, choose_plan(describe_problem(batch, n, dtype, precision, aligned), device.card))
