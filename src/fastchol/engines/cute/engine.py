"""The CuTe DSL engine: the large route, with a persistent triangular update between its panels."""

import functools
import inspect
from dataclasses import dataclass, replace

from fastchol.engines.base import Options, Problem
from fastchol.engines.configuration import configure
from fastchol.engines.cuda.cholesky.dataflow import TILE, Dataflow, dataflow_for, default_dataflow
from fastchol.engines.cute.blackwell import CuteBlackwellUpdate
from fastchol.engines.cute.hopper import CuteHopperUpdate
from fastchol.engines.cute.tiling import CuteTiling
from fastchol.engines.cute.tracer import CuteTracer
from fastchol.engines.cute.update import CuteUpdate
from fastchol.engines.panels import PanelsConfiguration, Update, panels_plan
from fastchol.engines.widths import UpdateRates, fitted_widths
from fastchol.runtime.compiler import BuildError, cached_cubin, installed_versions
from fastchol.runtime.plan import INPUT, OUTPUT, Card, Launch, Plan

CUTE_FITTED_FROM = 8192
CUTE_UPDATES: dict[str, type[CuteUpdate]] = {"sm_90a": CuteHopperUpdate, "sm_100a": CuteBlackwellUpdate}


@functools.cache
def _cute_recipe(update: type[CuteUpdate]) -> tuple[str, ...]:
    """The methods and constants that make a kernel. It is the same in the package and the bundle, and needs no DSL."""
    members = (item for owner in (CuteTracer, CuteTiling, CuteUpdate, update) for item in vars(owner).items())
    recipe = []
    for name, member in members:
        function = inspect.unwrap(member)
        if name.isupper():
            recipe.append(f"{name} = {member!r}")
        elif inspect.isfunction(function):
            recipe.append(inspect.getsource(function))
    return tuple(recipe)


@dataclass(frozen=True)
class CuteKernel:
    """The update for operands of one or two parts. Sizes are arguments, so it serves every problem."""

    parts: int
    aligned: bool

    @property
    def entry(self) -> str:
        """The function's name in the cubin."""
        return CuteTracer.entry(CuteUpdate.ARGUMENTS)

    def build(self, architecture: str) -> bytes:
        """The cubin. The DSL is imported only if the cache lacks it."""
        if architecture not in CUTE_UPDATES:
            raise BuildError(f"the CuTe engine is for {' and '.join(CUTE_UPDATES)}, not {architecture}")
        update = CUTE_UPDATES[architecture]

        def compile_update(line_info: bool) -> bytes:
            dsl, tiling = CuteTracer(), CuteTiling(self.parts)
            body = update(dsl, tiling, self.aligned).trace
            return dsl.compile(body, update.ARGUMENTS, tiling.THREADS, 2, architecture, line_info)

        recipe = (self, architecture, _cute_recipe(update))
        return cached_cubin("cute_update", recipe, installed_versions("nvidia-cutlass-dsl"), compile_update)


def cute_launch(update: Update, card: Card) -> Launch:
    """The launch for one update. It keeps a tensor map for each block in the workspace, just after the operands."""
    tiling = CuteTiling(update.parts)
    tiles = tiling.count(update.n - update.first, update.end - update.first)
    clusters = min(update.batch * tiles, card.multiprocessors // 2)
    maps = replace(update.operands, offset=update.operands.offset + 2 * update.batch * update.parts * update.padded**2)
    arguments = {
        "source": INPUT,
        "target": OUTPUT,
        "operands": update.operands,
        "maps": maps,
        "batch": update.batch,
        "n": update.n,
        "first": update.first,
        "end": update.end,
        "padded": update.padded,
        "per_matrix": tiles,
    }
    kernel = CuteKernel(update.parts, update.aligned)
    return Launch(kernel, 2 * clusters, tiling.THREADS, tiling.SHARED_BYTES, arguments)


def cute_rates(dataflow: Dataflow) -> UpdateRates:
    """The update, for the choice of panel widths. A tile takes a cluster of two blocks."""
    tiling, deep_us = CuteTiling(1 if dataflow.fast else 2), 1.4 if dataflow.fast else 2.1
    return UpdateRates(tiling.count, dataflow.card.multiprocessors // 2, deep_us, finish_us=7, narrowest=4)


class CuteEngine:
    """float32, any batch and n > 128, on Hopper and, untried, on Blackwell."""

    def candidates(self, problem: Problem, card: Card) -> list[Options]:
        """The choices worth timing, the default first. Each has at least one update."""
        if problem.dtype != "float32" or problem.n <= TILE or problem.portable or card.architecture not in CUTE_UPDATES:
            return []
        default = PanelsConfiguration(**vars(default_dataflow(problem, card)))
        widest = 1 << ((problem.n - 1).bit_length() - 1)
        if problem.n < CUTE_FITTED_FROM:
            return [replace(default, width=width).options() for width in (widest, widest // 2) if width >= TILE]
        choices = [(min(widest, 8192), True), (4096, True), (2048, False)]
        return [replace(default, width=width, fitted=fitted).options() for width, fitted in dict.fromkeys(choices)]

    def plan(self, problem: Problem, card: Card, options: Options) -> Plan:
        """The plan for a candidate, or for any other options of the family `panels`."""
        chosen = configure(options, PanelsConfiguration(**vars(default_dataflow(problem, card))))
        dataflow = dataflow_for(problem, card, chosen)
        widths = fitted_widths(dataflow, chosen.width, cute_rates) if chosen.fitted else chosen.width
        plan = panels_plan("cute", dataflow, widths, lambda update: cute_launch(update, card))
        return replace(plan, workspace_bytes=plan.workspace_bytes + card.multiprocessors * CuteTiling.MAP_BYTES)
