"""Measures candidates on the card at hand, and makes a route table of the best."""

import contextlib
import math
import os
import queue
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastchol.core import check_precision, describe_problem
from fastchol.dispatch import ENGINES, OPERATIONS, Routing, current_routing, find_route, saved_table, table_architecture
from fastchol.engines.base import Problem
from fastchol.engines.cuda.solve.engine import SOLVE_OPERATIONS
from fastchol.routes.table import FACTORIZATION, TORCH, Rule, Span, format_table, read_table
from fastchol.runtime.plan import Card, Kernel
from fastchol.tuning.outputs import check_outputs, replace_text
from fastchol.tuning.trial import Candidate, build, card_at_hand, measure, measure_torch
from fastchol.tuning.worker import Worker, WorkerError

MARGIN = 0.98  # a candidate must take at most this share of an earlier one's time to displace it
REACH_IN_N = math.sqrt(2)
REACH_IN_BATCH = 4
BUILDERS = 8
SOLVES_UP_TO = 8192
DISTRUSTED = "left out, since another tcgen05 candidate failed"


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


def solve_candidates(problems: Sequence[Problem], card: Card) -> dict[Problem, list[Candidate]]:
    """On Blackwell, in full precision: each solve with n right-hand sides, as it is and with tcgen05 products."""
    solves = [
        replace(problem, operation=operation, right_hand_sides=problem.n if "solve" in operation else 0)
        for operation in SOLVE_OPERATIONS
        for problem in problems
        if card.is_like_b200 and problem.precision == "full" and 128 < problem.n <= SOLVES_UP_TO
        if operation != "spd_solve"  # beyond n = 128 it is a factorization and a cholesky_solve
    ]
    return {each: [Candidate(each, "cuda", {}), Candidate(each, "cuda", {"tensor_memory": 1})] for each in solves}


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
    problem = candidate.problem
    shape, words = f"{problem.batch}x{problem.n}", [problem.operation] * (problem.operation != FACTORIZATION)
    options = " ".join([*words, *(f"{key}={value}" for key, value in candidate.options.items())])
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


def try_all(
    listed: dict[Problem, list[Candidate]], attempt: Callable[[Candidate], Outcome]
) -> Iterator[tuple[Problem, list[Outcome]]]:
    """Each problem's contest. After one tcgen05 candidate has failed no other is tried: each might hang in turn."""
    failed = False

    def wary(candidate: Candidate) -> Outcome:
        nonlocal failed
        if failed and candidate.needs_vetting:
            return Outcome(candidate, error=DISTRUSTED)
        outcome = attempt(candidate)
        failed |= candidate.needs_vetting and outcome.error is not None
        return outcome

    return ((problem, contest(candidates, wary)) for problem, candidates in listed.items())


def without_distrusted(results: dict[Problem, list[Outcome]]) -> dict[Problem, list[Outcome]]:
    """A race may show on one shape only, so one failure of the tcgen05 kernels counts against all of them."""
    if not any(each.error and each.candidate.needs_vetting for outcomes in results.values() for each in outcomes):
        return results

    def distrusted(outcome: Outcome) -> Outcome:
        return Outcome(outcome.candidate, error=outcome.error or DISTRUSTED)

    return {
        problem: [distrusted(each) if each.candidate.needs_vetting else each for each in outcomes]
        for problem, outcomes in results.items()
    }


def neighbourhood(size: int, tuned: Sequence[int], reach: float) -> Span:
    """The sizes within a factor `reach` of `size` that are, by ratio, no nearer to another tuned size."""
    lows = [math.isqrt(size * other) + 1 for other in tuned if other < size]
    highs = [math.isqrt(size * other) for other in tuned if other > size]
    return max([int(size / reach) + 1, *lows]), min([int(size * reach), *highs])


def make_rules(winners: Sequence[Outcome], card: Card, torch_us: Mapping[Problem, float] | None = None) -> list[Rule]:
    """One rule a winner. An engine's default is stored as no options, so that it adapts to the neighbours.

    Where torch was quicker, a rule that names it goes first. The leaderboard's entry passes over that one.
    """
    rules = []
    for outcome in winners:
        problem, engine, options = outcome.candidate
        points = [each.candidate.problem for each in winners if each.candidate.problem.operation == problem.operation]
        default = OPERATIONS[problem.operation][engine].candidates(problem, card)[0]
        batches = [point.batch for point in points if point.n == problem.n]
        rule = Rule(
            engine,
            {} if options == default else dict(options),
            table_architecture(problem, card),
            problem.dtype,
            problem.precision if problem.dtype == "float32" else None,  # float64 has only one
            neighbourhood(problem.batch, batches, REACH_IN_BATCH),
            neighbourhood(problem.n, [point.n for point in points], REACH_IN_N),
            f"{outcome.cell} us at {problem.batch}x{problem.n}",
            problem.operation,
        )
        if (theirs := (torch_us or {}).get(problem, math.inf)) <= MARGIN * (outcome.us or 0):
            rules.append(
                replace(rule, engine=TORCH, options={}, note=f"{theirs:.0f} us at {problem.batch}x{problem.n}")
            )
        rules.append(rule)
    return rules


def save_rules(rules: Sequence[Rule], path: Path, note: str) -> None:
    """Puts them ahead of those that were saved before, of which the ones that they cover whole are dropped."""

    def is_covered(old: Rule) -> bool:
        corners = list(zip(old.batch, old.n, strict=True))
        facts = (old.architecture or "", old.dtype or "", old.precision or "")
        return any(
            new.operation == old.operation and all(batch and n and new.covers(*facts, batch, n) for batch, n in corners)
            for new in rules
        )

    kept = [old for old in read_table(path) if not is_covered(old)] if path.exists() else []
    replace_text(path, format_table([*rules, *kept], note))


def _place_to_save(problem: Problem, card: Card) -> Path:
    if problem.portable:
        raise ValueError("--save is for a card's own routes: unset FASTCHOL_PORTABLE")
    if (path := saved_table(table_architecture(problem, card))) is None:
        raise ValueError("there is no home folder to save a table in: set FASTCHOL_CACHE_DIR")
    with contextlib.suppress(OSError):  # the check says why
        path.parent.mkdir(parents=True, exist_ok=True)
    check_outputs([path], [])
    return path


def markdown_table(results: dict[Problem, list[Outcome]], torch_us: dict[Problem, float]) -> str:
    """Each engine's best time for each shape, with the winner's in bold."""
    rows = [["shape", *ENGINES, "torch"], ["---", *["--:"] * (len(ENGINES) + 1)]]
    for problem, outcomes in results.items():
        if problem.operation != FACTORIZATION:
            continue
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
    shapes: Sequence[tuple[int, int]],
    precision: str,
    output: Path | None,
    seconds: float,
    with_torch: bool,
    save: bool = False,
    dtype: str = "float32",
) -> dict[str, Any]:
    """With an `output`, tries every candidate and writes a table there. Without, times each engine's route.

    With `save`, the rules also go to the table that later runs on such a card read by themselves.
    """
    if not torch.cuda.is_available():
        raise ValueError("the tuner measures the GPU at hand, and there is none")
    check_precision(precision)
    card, routing = card_at_hand(), current_routing()
    print(f"Engines on {torch.cuda.get_device_name()}, torch {torch.__version__}\n", flush=True)
    problems = [describe_problem(batch, n, getattr(torch, dtype), precision, aligned=True) for batch, n in shapes]
    listed = {problem: list_candidates(problem, card, routing, every=output is not None) for problem in problems}
    if not any(listed.values()):
        raise ValueError("no engine, or not the one that was forced, serves any of these shapes")
    if output and dtype == "float32" and routing.engine in (None, "cuda"):
        listed |= solve_candidates(problems, card)
    saved = _place_to_save(problems[0], card) if save else None
    worker, *builders = workers = [Worker(seconds) for _ in range(min(BUILDERS, os.cpu_count() or 1))]
    results: dict[Problem, list[Outcome]] = {}
    torch_us: dict[Problem, float] = {}
    try:
        build_all([candidate for candidates in listed.values() for candidate in candidates], card, workers)
        for builder in builders:
            builder.close()
        for problem, outcomes in try_all(listed, lambda candidate: try_candidate(worker, candidate)):
            results[problem] = outcomes
            if with_torch and outcomes and problem.operation == FACTORIZATION:
                with contextlib.suppress(WorkerError):  # its cell stays empty
                    torch_us[problem] = worker.call(measure_torch, problem)
    finally:
        for each in workers:
            each.close()

    results = without_distrusted(results)
    print(f"\nMicroseconds a call, for {dtype} in {precision} precision:\n\n{markdown_table(results, torch_us)}")
    winners = [best for outcomes in results.values() if (best := winner(outcomes))]
    if output and winners:
        rules, note = make_rules(winners, card, torch_us), f"Tuned on {torch.cuda.get_device_name()}."
        replace_text(output, format_table(rules, note))
        print(f"\nWrote {len(rules)} rules to {output}")
        if saved:
            save_rules(rules, saved, note)
            print(f"Saved them in {saved}, which later runs read. Delete it to go back to the shipped routes.")
    trials = [
        {"batch": problem.batch, "n": problem.n, "engine": candidate.engine, "options": dict(candidate.options)}
        | {"us": us, "error": error, "torch_us": torch_us.get(problem), "operation": problem.operation}
        for problem, outcomes in results.items()
        for candidate, us, error in outcomes
    ]
    return {"passed": bool(winners) and not any(trial["error"] for trial in trials), "trials": trials}
