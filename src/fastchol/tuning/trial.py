"""What the tuner runs in its subprocesses: building, checking and timing one candidate."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fastchol.dispatch import OPERATIONS, is_installed
from fastchol.engines.base import Options, Problem
from fastchol.routes.table import FACTORIZATION
from fastchol.runtime.compiler import BuildError
from fastchol.runtime.device import Device, open_device
from fastchol.runtime.executor import Executor
from fastchol.runtime.plan import Card, Plan
from fastchol.tuning.timing import dense_inputs, gpu_products, hard_input, normal, time_round
from fastchol.tuning.vetting import vet, with_delays

JUDGED_UP_TO = 8192  # beyond, the leaderboard's checker takes seconds, and is far looser than the probes
PROBE_LIMITS = {"fast": 2e-3, "full": 5e-5}
FLOAT64_PROBE_LIMIT = 1e-13


class Candidate(NamedTuple):
    """One way to solve one problem."""

    problem: Problem
    engine: str
    options: Options

    def plan(self, card: Card) -> Plan:
        return OPERATIONS[self.problem.operation][self.engine].plan(self.problem, card, self.options)

    @property
    def needs_vetting(self) -> bool:
        """Whether it has the CUDA engine's tcgen05 products."""
        return bool(self.options.get("tensor_memory"))

    def trusted(self) -> "Candidate":
        """The same with `mma.sync` products."""
        return self._replace(options={**self.options, "tensor_memory": 0})


def card_at_hand() -> Card:
    return open_device(torch.cuda.current_device()).card


def build(candidate: Candidate, card: Card) -> None:
    """Fills the compile cache. What does not build is reported by `measure`."""
    try:
        for kernel in {step.kernel for step in candidate.plan(card).launches}:
            kernel.build(card.architecture)
    except BuildError:
        return


def check(data: torch.Tensor, output: torch.Tensor, precision: str) -> float:
    """The leaderboard's checker. Returns the relative residual along random vectors, which any wrong entry moves."""
    batch, n, _ = data.shape
    if output.triu(1).any() or not (output.diagonal(dim1=1, dim2=2) > 0).all():
        raise ArithmeticError("a factor is not lower triangular with a positive diagonal")
    probes = normal(n, batch, n, 16).to(data)
    with gpu_products("ieee"):
        if n <= JUDGED_UP_TO:
            error, size = (torch.linalg.matrix_norm(each, 1) for each in (output @ output.mT - data, data))
            if not (error <= 20 * n * torch.finfo(data.dtype).eps * size).all():
                raise ArithmeticError("a residual is over the leaderboard's tolerance")
        wanted = data @ probes
        missed = output @ (output.mT @ probes) - wanted
    residual = float((missed.norm(dim=(1, 2)) / wanted.norm(dim=(1, 2))).max())
    if not residual <= (FLOAT64_PROBE_LIMIT if data.dtype == torch.float64 else PROBE_LIMITS[precision]):
        raise ArithmeticError(f"a relative residual of {residual:.1e} is too large for {precision} precision")
    return residual


def _vet(candidate: Candidate, device: Device, inputs: Sequence[Sequence[torch.Tensor]]) -> None:
    plan, precision = candidate.plan(device.card), candidate.problem.precision
    own, delayed, trusted = (
        Executor(device, each) for each in (plan, with_delays(plan), candidate.trusted().plan(device.card))
    )
    vet(own, delayed, trusted, inputs, precision)
    if candidate.problem.operation == FACTORIZATION:
        # A far smaller residual means that the fast pass went wrong, and that the redo has covered for it.
        data = inputs[0][0]
        ours, theirs = (check(data, kernel(data), precision) for kernel in (own, trusted))
        if not theirs / 4 <= ours <= 4 * theirs:
            raise ArithmeticError(f"the residual is {ours:.1e}, and {theirs:.1e} with the mma.sync products")


@functools.lru_cache(maxsize=1)
def _inputs(batch: int, n: int, dtype: str) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The inputs to time, and one that fast precision has to redo."""
    torch.cuda.empty_cache()
    kind = getattr(torch, dtype)
    return [each.to(kind) for each in dense_inputs(batch, n)], hard_input(batch, n).to(kind)


def _time(kernel: Callable[[Any], Any], inputs: Sequence[Any]) -> tuple[float, torch.Tensor]:
    """Microseconds a call, and the last output. The first half of the rounds is left out: they build the graphs."""
    times: list[float] = []
    outputs: list[torch.Tensor] = []
    while len(times) < 4 or (len(times) < 14 and sum(times) * len(inputs) < 250_000):
        times.append(time_round(kernel, inputs, outputs))
    return statistics.median(times[len(times) // 2 :]), outputs[-1]


def _measure_solve(candidate: Candidate, device: Device, kernel: Executor) -> float:
    """Only the product is on trial here, so the result is held against the default kernel's alone."""
    matrices = _inputs(candidate.problem.batch, candidate.problem.n, "float32")[0][0]
    lower = torch.linalg.cholesky(matrices).contiguous()
    inputs = [
        [lower * (1 + seed), *(normal(seed, each.batch, *each.shape) for each in kernel.plan.inputs[1:])]
        for seed in range(2)
    ]
    if candidate.needs_vetting:
        _vet(candidate, device, inputs)
    return _time(lambda each: kernel(*each), inputs)[0]


def measure(candidate: Candidate) -> float | None:
    """Microseconds a call, or None if the engine is not installed. Raises if a result is wrong."""
    problem, device = candidate.problem, open_device(torch.cuda.current_device())
    try:
        kernel = Executor(device, candidate.plan(device.card))
    except BuildError:
        if is_installed(candidate.engine):
            raise
        return None
    if problem.operation != FACTORIZATION:
        return _measure_solve(candidate, device, kernel)
    inputs, hard = _inputs(problem.batch, problem.n, problem.dtype)
    for data in (inputs[0], hard):
        output, copy = torch.full_like(data, torch.nan), data.clone()
        kernel.run(copy, output, data.new_full((kernel.plan.workspace_bytes,), 255, dtype=torch.uint8))
        if not copy.equal(data):
            raise ArithmeticError("the input was changed")
        check(data, output, problem.precision)
    del output, copy
    if candidate.needs_vetting:
        _vet(candidate, device, [[inputs[0]], [inputs[0].flip(1, 2)]])
    microseconds, output = _time(kernel, inputs)
    check(inputs[-1], output, problem.precision)
    device.release()
    return microseconds


def measure_torch(problem: Problem) -> float:
    """Microseconds a call of torch's factorization."""
    return _time(torch.linalg.cholesky_ex, _inputs(problem.batch, problem.n, problem.dtype)[0])[0]
