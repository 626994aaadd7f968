"""From a kind of input to its executor: what the leaderboard entry and the public API share."""

import functools
import weakref
from typing import Any

import torch

from fastchol.dispatch import choose_plan
from fastchol.engines.base import Problem
from fastchol.routes.table import FACTORIZATION
from fastchol.runtime.device import open_device
from fastchol.runtime.executor import Executor
from fastchol.runtime.plan import Plan
from fastchol.runtime.settings import read_settings

PRECISIONS = ("fast", "full")

# Every executor that a cache still holds, here or in the leaderboard's entry.
_LIVE_EXECUTORS: weakref.WeakValueDictionary[tuple[Any, ...], Executor] = weakref.WeakValueDictionary()


def check_precision(precision: str) -> None:
    """Raises `ValueError` for any other."""
    if precision not in PRECISIONS:
        raise ValueError(f"expected precision 'fast' or 'full', got {precision!r}")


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
    """The problem that dispatch is asked about."""
    if precision != "loose":  # only the leaderboard's entry can ask for that: the API has checked its own argument
        check_precision(precision)
    name, portable = str(dtype).removeprefix("torch."), read_settings().portable
    return Problem(batch, n, name, precision, aligned, portable, operation, right_hand_sides, flags)


def plan_for(index: int, *facts: Any) -> Plan:
    """What a call runs on `cuda:index`, for the problem that `describe_problem` makes of `facts`. Compiles nothing.

    An input that has been seen keeps its plan, even if the settings have changed since.
    """
    if executor := _LIVE_EXECUTORS.get((index, *facts)):
        return executor.plan
    return choose_plan(describe_problem(*facts), open_device(index).card)


@functools.lru_cache(maxsize=512)
def executor_for(index: int, *facts: Any) -> Executor:
    """That plan, compiled and loaded."""
    executor = _LIVE_EXECUTORS.get((index, *facts)) or Executor(open_device(index), plan_for(index, *facts))
    return _LIVE_EXECUTORS.setdefault((index, *facts), executor)
