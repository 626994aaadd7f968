"""From a problem and a card to a plan. It needs no GPU, compiles nothing and imports no compiler."""

import contextlib
import functools
import importlib.util
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from fastchol.engines.base import Engine, Options, Problem
from fastchol.engines.cuda.engine import CudaEngine
from fastchol.engines.cute.engine import CuteEngine
from fastchol.engines.mathdx.engine import MathdxEngine
from fastchol.engines.operations import OTHER_OPERATIONS
from fastchol.engines.triton.engine import TritonEngine
from fastchol.engines.triton.loose import loose_plan, serves_loose
from fastchol.routes.shipped import BUNDLED_TABLE, SHIPPED_TABLES
from fastchol.routes.table import FACTORIZATION, TORCH, Rule, TableError, parse_table, read_table
from fastchol.runtime.plan import Card, Plan
from fastchol.runtime.settings import read_settings

LARGEST_N = 1 << 18
LARGEST_BATCH = (1 << 31) - 1

ENGINES: dict[str, Engine] = {
    "cuda": CudaEngine(),
    "triton": TritonEngine(),
    "mathdx": MathdxEngine(),
    "cute": CuteEngine(),
}

# Each operation's engines, in the order in which they are asked when no rule applies.
OPERATIONS: dict[str, Mapping[str, Engine]] = {FACTORIZATION: ENGINES, **OTHER_OPERATIONS}

_COMPILER_MODULES = {
    "cuda": (),
    "triton": ("triton",),
    "mathdx": ("nvmath", "numba_cuda"),
    "cute": ("cutlass",),
    TORCH: (),
}


class NoRouteError(RuntimeError):
    """No engine, or not the one that was forced, can solve the problem on this card."""


@dataclass(frozen=True)
class Routing:
    """The user's say in dispatch."""

    rules: tuple[Rule, ...] = ()  # tried before the shipped ones
    engine: str | None = None  # use no other, for the operations that it has

    def __post_init__(self) -> None:
        if self.engine is not None and self.engine not in ENGINES:
            raise ValueError(f"unknown engine {self.engine!r}: expected one of {', '.join(ENGINES)}")


@dataclass(frozen=True)
class Route:
    """What dispatch chose."""

    engine: str
    options: Options
    plan: Plan


def saved_table(architecture: str) -> Path | None:
    """Where `tune --save` keeps the rules for such a card. None if there is no cache folder."""
    folder = read_settings().cache_directory
    return folder and folder / "routes" / f"{architecture}.json"


@functools.cache
def _routing_from(table_path: Path | None, engine: str | None, saved: Path | None) -> Routing:
    rules = read_table(table_path) if table_path else ()
    for number, rule in enumerate(rules, 1):
        if OTHER_OPERATIONS and rule.operation not in OPERATIONS:  # the bundle cannot tell: it knows only one
            expected = f"one of {', '.join(OPERATIONS)}"
            raise TableError(f'{table_path}, rule {number}: operation must be {expected}, got "{rule.operation}"')
    if BUNDLED_TABLE is not None:
        rules += parse_table(BUNDLED_TABLE, "the bundled route table")
    with contextlib.suppress(OSError):  # a cache folder that cannot be searched holds no table
        for path in sorted(saved.parent.glob(saved.name)) if saved else ():
            # Environments share the folder, and not all of them may have the engine.
            rules += tuple(rule for rule in read_table(path) if is_installed(rule.engine))
    return Routing(rules, engine)


def current_routing() -> Routing:
    """The table named by `FASTCHOL_ROUTES` and the saved ones, which are read once, and `FASTCHOL_ENGINE`."""
    settings = read_settings()
    return _routing_from(settings.routes, settings.engine, saved_table("sm_*"))


@functools.cache
def shipped_rules() -> tuple[Rule, ...]:
    """The rules of every table that comes with the package."""
    return tuple(rule for name, text in SHIPPED_TABLES.items() for rule in parse_table(text, name))


def is_installed(engine: str) -> bool:
    """Whether the engine's optional packages can be found. None of them is imported."""
    return all(importlib.util.find_spec(module) is not None for module in _COMPILER_MODULES[engine])


def table_architecture(problem: Problem, card: Card) -> str:
    """Whose rules apply: the card's own, but the B200's for a portable problem on Hopper."""
    major, minor = (10, 0) if problem.portable and card.capability == (9, 0) else card.capability
    return f"sm_{major}{minor}"


def _engines_for(problem: Problem, routing: Routing) -> Mapping[str, Engine]:
    """The operation's engines, or only the forced one if it is among them."""
    engines = OPERATIONS[problem.operation]
    return {name: engine for name, engine in engines.items() if name == routing.engine} or engines


def _rules_for(problem: Problem, card: Card, routing: Routing) -> Iterator[Rule]:
    if problem.operation not in OPERATIONS:
        raise ValueError(f"unknown operation {problem.operation!r}: expected one of {', '.join(OPERATIONS)}")
    own = table_architecture(problem, card)

    def applies(rule: Rule, architecture: str) -> bool:
        facts = (architecture, problem.dtype, problem.precision, problem.batch, problem.n)
        return rule.operation == problem.operation and rule.covers(*facts)

    yield from (rule for rule in routing.rules if applies(rule, own))
    shipped = "sm_100" if card.is_like_b200 else own
    # A shipped rule only gains speed, so it must not make an optional package necessary.
    yield from (rule for rule in shipped_rules() if applies(rule, shipped) and is_installed(rule.engine))
    yield from map(Rule, OPERATIONS[problem.operation])


def _route_by(rule: Rule, problem: Problem, card: Card, routing: Routing) -> Route | None:
    """None if the rule's engine may not or cannot serve the problem."""
    engine = _engines_for(problem, routing).get(rule.engine)
    if engine is None or not (0 < problem.n <= LARGEST_N and 0 < problem.batch <= LARGEST_BATCH):
        return None
    if not (candidates := engine.candidates(problem, card)):
        return None
    if not rule.options:
        return Route(rule.engine, candidates[0], engine.plan(problem, card, candidates[0]))
    try:
        return Route(rule.engine, rule.options, engine.plan(problem, card, rule.options))
    except ValueError as error:
        if rule in routing.rules:
            warnings.warn(f"passing over the rule for {rule.engine} {dict(rule.options)}: {error}", stacklevel=3)
        return None


def find_route(problem: Problem, card: Card, routing: Routing | None = None) -> Route | None:
    """The first of the user's rules, the shipped rules and the defaults that its engine can serve, if there is one."""
    routing = routing or current_routing()
    if problem.precision == "loose":
        if "triton" in _engines_for(problem, routing) and serves_loose(problem, card) and problem.n <= LARGEST_N:
            return Route("triton", {}, loose_plan(problem, card))
        problem = replace(problem, precision="fast")
    for rule in _rules_for(problem, card, routing):
        if route := _route_by(rule, problem, card, routing):
            return route
    return None


def is_left_to_torch(problem: Problem, card: Card, routing: Routing | None = None) -> bool:
    """Whether a rule that names torch comes before the route. Only the API asks, and a forced engine overrules it."""
    routing = routing or current_routing()
    rules = list(_rules_for(problem, card, routing))
    first = next((place for place, rule in enumerate(rules) if rule.engine == TORCH), None)
    if first is None or routing.engine in OPERATIONS[problem.operation]:
        return False
    return not any(_route_by(rule, problem, card, routing) for rule in rules[:first])


def can_serve(problem: Problem, card: Card, routing: Routing | None = None) -> bool:
    """Whether `choose_plan` has an answer. Building it may still need an extra: see `is_installed`."""
    return find_route(problem, card, routing) is not None


def choose_plan(problem: Problem, card: Card, routing: Routing | None = None) -> Plan:
    """The plan for a problem with at least one entry."""
    if problem.n > LARGEST_N or problem.batch > LARGEST_BATCH:
        raise ValueError(
            f"expected n <= {LARGEST_N} and batch <= {LARGEST_BATCH}, got n = {problem.n} and batch = {problem.batch}"
        )
    routing = routing or current_routing()
    if route := find_route(problem, card, routing):
        return route.plan
    verb = "factor" if problem.operation == FACTORIZATION else f"serve {problem.operation} for"
    forced = routing.engine in OPERATIONS[problem.operation]
    subject = f"the {routing.engine} engine does not {verb}" if forced else f"no engine can {verb}"
    raise NoRouteError(f"{subject} {problem.batch} {problem.dtype} matrices of n = {problem.n} on {card.architecture}")
