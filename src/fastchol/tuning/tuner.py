"""Measures candidates on the card at hand, and makes a route table of the best."""

import contextlib
import math
import os
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastchol.core import describe_problem
from fastchol.dispatch import ENGINES, Routing, current_routing, find_route, table_architecture
from fastchol.engines.base import Problem
from fastchol.routes.table import Rule, Span, format_table
from fastchol.runtime.plan import Card, Kernel
from fastchol.tuning.outputs import replace_text
from fastchol.tuning.trial import Candidate, build, card_at_hand, measure, measure_torch
from fastchol.tuning.worker import Worker, WorkerError

MARGIN = 0.98  # a candidate must take at most this share of an earlier one's time to displace it
REACH_IN_N = math.sqrt(2)
REACH_IN_BATCH = 4
BUILDERS = 8


class Outcome(NamedTuple):
    """What became of a candidate. With neither a time nor an error, its engine is not installed."""

    candidate: Candidate
    us: float | None = None
    error: str | None = None

    @property
    def cell(self) -> str:
        if self.us is None:
            return "failed" if self.error else "not installed"
        return f"{self.us:.1f}" if self.us < 100 else f"{self.us:.0f}"


def list_candidates(problem: Problem, card: Card, routing: Routing, every: bool) -> list[Candidate]:
    """Each engine's candidates, or only the route that it would take if it were forced."""
    listed = []
    for name in (routing.engine,) if routing.engine else ENGINES:
        if every:
            listed += [Candidate(problem, name, options) for options in ENGINES[name].candidates(problem, card)]
        elif route := find_route(problem, card, Routing(routing.rules, name)):
            listed.append(Candidate(problem, name, route.options))
    return listed


def build_all(candidates: Sequence[Candidate], card: Card, workers: Sequence[Worker]) -> None:
    """Compiles side by side, before anything is timed."""
    seen: set[Kernel] = set()
    pending: queue.SimpleQueue[Candidate] = queue.SimpleQueue()
    for candidate in candidates:
        kernels = {step.kernel for step in candidate.plan(card).launches}
        if not kernels <= seen:
            seen |= kernels
            pending.put(candidate)

    def drain(worker: Worker) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                with contextlib.suppress(WorkerError):  # the candidate's trial fails the same way, and says so
                    worker.call(build, pending.get_nowait(), card)

    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(drain, workers))


def try_candidate(worker: Worker, candidate: Candidate) -> Outcome:
    try:
        outcome = Outcome(candidate, worker.call(measure, candidate))
    except WorkerError as error:
        outcome = Outcome(candidate, error=str(error))
    shape = f"{candidate.problem.batch}x{candidate.problem.n}"
    options = " ".join(f"{key}={value}" for key, value in candidate.options.items())
    print(
        f"{shape:>10}  {candidate.engine:<7}{outcome.cell:>14}  {options}  {outcome.error or ''}".rstrip(), flush=True
    )
    return outcome


def winner(outcomes: Sequence[Outcome]) -> Outcome | None:
    """The fastest that passed. Within the noise, the earlier one wins: defaults come first."""
    best, bar = None, math.inf
    for outcome in outcomes:
        if outcome.us is not None and outcome.us <= bar:
            best, bar = outcome, MARGIN * outcome.us
    return best


def contest(candidates: Sequence[Candidate], attempt: Callable[[Candidate], Outcome]) -> list[Outcome]:
    """Tries each candidate, then those that the winner displaced once more: a disturbance can slow a whole trial."""
    outcomes = [attempt(candidate) for candidate in candidates]
    best = winner(outcomes)
    for index, first in enumerate(outcomes[: outcomes.index(best) if best else 0]):
        if first.us is not None:
            second = attempt(first.candidate)
            outcomes[index] = second if second.us is None or second.us < first.us else first
    return outcomes


def neighbourhood(size: int, tuned: Sequence[int], reach: float) -> Span:
    """The sizes within a factor `reach` of `size` that are, by ratio, no nearer to another tuned size."""
    lows = [math.isqrt(size * other) + 1 for other in tuned if other < size]
    highs = [math.isqrt(size * other) for other in tuned if other > size]
    return max([int(size / reach) + 1, *lows]), min([int(size * reach), *highs])


def make_rules(winners: Sequence[Outcome], card: Card) -> list[Rule]:
    """One rule a winner. An engine's default is stored as no options, so that it adapts to the neighbours."""
    points = [outcome.candidate.problem for outcome in winners]
    rules = []
    for outcome in winners:
        problem, engine, options = outcome.candidate
        batches = [point.batch for point in points if point.n == problem.n]
        rule = Rule(
            engine,
            {} if options == ENGINES[engine].candidates(problem, card)[0] else dict(options),
            table_architecture(problem, card),
            problem.dtype,
            problem.precision,
            neighbourhood(problem.batch, batches, REACH_IN_BATCH),
            neighbourhood(problem.n, [point.n for point in points], REACH_IN_N),
            f"{outcome.cell} us at {problem.batch}x{problem.n}",
        )
        rules.append(rule)
    return rules


def markdown_table(results: dict[Problem, list[Outcome]], torch_us: dict[Problem, float]) -> str:
    """Each engine's best time for each shape, with the winner's in bold."""
    rows = [["shape", *ENGINES, "torch"], ["---", *["--:"] * (len(ENGINES) + 1)]]
    for problem, outcomes in results.items():
        row = [f"{problem.batch}×{problem.n}"]
        for name in ENGINES:
            own = [outcome for outcome in outcomes if outcome.candidate.engine == name]
            overall = winner(outcomes)
            if overall in own:
                row.append(f"**{overall.cell}**")
            else:
                row.append((winner(own) or own[0]).cell if own else "-")
        rows.append([*row, f"{torch_us[problem]:.0f}" if problem in torch_us else "-"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def run(
    shapes: Sequence[tuple[int, int]], precision: str, output: Path | None, seconds: float, with_torch: bool
) -> dict[str, Any]:
    """With an `output`, tries every candidate and writes a table there. Without, times each engine's route."""
    if not torch.cuda.is_available():
        raise ValueError("the tuner measures the GPU at hand, and there is none")
    card, routing = card_at_hand(), current_routing()
    print(f"Engines on {torch.cuda.get_device_name()}, torch {torch.__version__}\n", flush=True)
    problems = [describe_problem(batch, n, torch.float32, precision, aligned=True) for batch, n in shapes]
    listed = {problem: list_candidates(problem, card, routing, every=output is not None) for problem in problems}
    if not any(listed.values()):
        raise ValueError("no engine, or not the one that was forced, serves any of these shapes")
    worker, *builders = workers = [Worker(seconds) for _ in range(min(BUILDERS, os.cpu_count() or 1))]
    results: dict[Problem, list[Outcome]] = {}
    torch_us: dict[Problem, float] = {}
    try:
        build_all([candidate for candidates in listed.values() for candidate in candidates], card, workers)
        for builder in builders:
            builder.close()
        for problem, candidates in listed.items():
            results[problem] = contest(candidates, lambda candidate: try_candidate(worker, candidate))
            if with_torch and candidates:
                with contextlib.suppress(WorkerError):  # its cell stays empty
                    torch_us[problem] = worker.call(measure_torch, problem)
    finally:
        for each in workers:
            each.close()

    print(f"\nMicroseconds a call, in {precision} precision:\n\n{markdown_table(results, torch_us)}")
    winners = [best for outcomes in results.values() if (best := winner(outcomes))]
    if output and winners:
        note = f"Tuned on {torch.cuda.get_device_name()}."
        replace_text(output, format_table(make_rules(winners, card), note))
        print(f"\nWrote {len(winners)} rules to {output}")
    trials = [
        {"batch": problem.batch, "n": problem.n, "engine": candidate.engine, "options": dict(candidate.options)}
        | {"us": us, "error": error, "torch_us": torch_us.get(problem)}
        for problem, outcomes in results.items()
        for candidate, us, error in outcomes
    ]
    return {"passed": bool(winners) and not any(trial["error"] for trial in trials), "trials": trials}
