"""What the tuner runs in its subprocesses: building, checking and timing one candidate."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fastchol.dispatch import ENGINES, is_installed
from fastchol.engines.base import Options, Problem
from fastchol.runtime.compiler import BuildError
from fastchol.runtime.device import open_device
from fastchol.runtime.executor import Executor
from fastchol.runtime.plan import Card, Plan
from fastchol.tuning.timing import dense_inputs, gpu_products, hard_input, normal, time_round

JUDGED_UP_TO = 8192  # beyond, the leaderboard's checker takes seconds, and is far looser than the probes
PROBE_LIMITS = {"fast": 2e-3, "full": 5e-5}


class Candidate(NamedTuple):
    """One way to solve one problem."""

    problem: Problem
    engine: str
    options: Options

    def plan(self, card: Card) -> Plan:
        return ENGINES[self.engine].plan(self.problem, card, self.options)


def card_at_hand() -> Card:
    return open_device(torch.cuda.current_device()).card


def build(candidate: Candidate, card: Card) -> None:
    """Fills the compile cache. What does not build is reported by `measure`."""
    try:
        for kernel in {step.kernel for step in candidate.plan(card).launches}:
            kernel.build(card.architecture)
    except BuildError:
        return


def check(data: torch.Tensor, output: torch.Tensor, precision: str) -> None:
    """The leaderboard's checker, and the relative residual along random vectors, which any wrong entry moves."""
    batch, n, _ = data.shape
    if output.triu(1).any() or not (output.diagonal(dim1=1, dim2=2) > 0).all():
        raise ArithmeticError("a factor is not lower triangular with a positive diagonal")
    probes = normal(n, batch, n, 16).to(data.device)
    with gpu_products("ieee"):
        if n <= JUDGED_UP_TO:
            error, size = (torch.linalg.matrix_norm(each, 1) for each in (output @ output.mT - data, data))
            if not (error <= 20 * n * torch.finfo(torch.float32).eps * size).all():
                raise ArithmeticError("a residual is over the leaderboard's tolerance")
        wanted = data @ probes
        missed = output @ (output.mT @ probes) - wanted
    residual = float((missed.norm(dim=(1, 2)) / wanted.norm(dim=(1, 2))).max())
    if not residual <= PROBE_LIMITS[precision]:
        raise ArithmeticError(f"a relative residual of {residual:.1e} is too large for {precision} precision")


@functools.lru_cache(maxsize=1)
def _inputs(batch: int, n: int) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The inputs to time, and one that fast precision has to redo."""
    torch.cuda.empty_cache()
    return dense_inputs(batch, n), hard_input(batch, n)


def _time(kernel: Callable[[torch.Tensor], Any], inputs: Sequence[torch.Tensor]) -> tuple[float, torch.Tensor]:
    """Microseconds a call, and the last output. The first half of the rounds is left out: they build the graphs."""
    times: list[float] = []
    outputs: list[torch.Tensor] = []
    while len(times) < 4 or (len(times) < 14 and sum(times) * len(inputs) < 250_000):
        times.append(time_round(kernel, inputs, outputs))
    return statistics.median(times[len(times) // 2 :]), outputs[-1]


def measure(candidate: Candidate) -> float | None:
    """Microseconds a call, or None if the engine is not installed. Raises if a result is wrong."""
    problem, device = candidate.problem, open_device(torch.cuda.current_device())
    try:
        kernel = Executor(device, candidate.plan(device.card))
    except BuildError:
        if is_installed(candidate.engine):
            raise
        return None
    inputs, hard = _inputs(problem.batch, problem.n)
    for data in (inputs[0], hard):
        output, copy = torch.full_like(data, torch.nan), data.clone()
        kernel.run(copy, output, data.new_full((kernel.plan.workspace_bytes,), 255, dtype=torch.uint8))
        if not copy.equal(data):
            raise ArithmeticError("the input was changed")
        check(data, output, problem.precision)
    del output, copy
    microseconds, output = _time(kernel, inputs)
    check(inputs[-1], output, problem.precision)
    device.release()
    return microseconds


def measure_torch(problem: Problem) -> float:
    """Microseconds a call of torch's factorization."""
    return _time(torch.linalg.cholesky_ex, _inputs(problem.batch, problem.n)[0])[0]
