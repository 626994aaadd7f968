"""The Triton engine: which of its three families serves a problem, and with which settings."""

from dataclasses import replace

from fastchol.engines.base import Options, Problem
from fastchol.engines.cuda.engine import dataflow_from, dataflow_options
from fastchol.engines.cuda.plans import TILE
from fastchol.engines.panels import panels_plan
from fastchol.engines.triton.blocked import triton_blocked_plan
from fastchol.engines.triton.registers import triton_registers_plan
from fastchol.engines.triton.update import has_wide_products, update_launch, update_scratch_bytes
from fastchol.engines.triton.widths import triton_widths
from fastchol.runtime.plan import Card, Plan

TRITON_PANELS_ABOVE = 8192


class TritonEngine:
    """float32, any batch and n, on Turing and later."""

    def candidates(self, problem: Problem, card: Card) -> list[Options]:
        """The choices worth timing, the default first."""
        n = problem.n
        if problem.dtype != "float32" or card.capability < (7, 5):
            return []
        if n <= 32:
            return [{"family": "registers"}]
        widths = (256,) if n <= 128 else (256, 128) if n < 8192 else (512, 256) if n <= 8192 else (512,)
        blocked: list[Options] = [{"family": "blocked", "width": width} for width in widths]
        if n <= TRITON_PANELS_ABOVE or not has_wide_products(card):
            return blocked
        panels = {**dataflow_options(problem, card), "family": "panels"}
        panels["band"] = min(int(panels["band"]), 2 if n <= 20480 else 3)  # a panel leans on its pivot chain more
        choices = ((8192, 1), (4096, 1), (2048, 1), (2048, 0))
        return [*({**panels, "width": width, "fitted": fitted} for width, fitted in choices), *blocked]

    def plan(self, problem: Problem, card: Card, options: Options) -> Plan:
        """The plan for a candidate, or for any other width. With `fitted`, that is the widest of uneven panels."""
        family, width = options.get("family"), options.get("width")
        if family == "registers" and problem.n <= 32:
            return triton_registers_plan(problem)
        if family != "blocked" and not (family == "panels" and has_wide_products(card)):
            raise ValueError(f"the Triton engine has no family {family!r} for n = {problem.n} on {card.architecture}")
        multiple = TILE if family == "panels" else 64
        if not isinstance(width, int) or width <= 0 or width % multiple:
            raise ValueError(f"expected a width that is a positive multiple of {multiple}, got {width!r}")
        if family == "blocked":
            return triton_blocked_plan(problem, card, width)
        dataflow = dataflow_from(problem, card, {**dataflow_options(problem, card), **options})
        widths = triton_widths(dataflow, width) if options.get("fitted") else width
        plan = panels_plan("triton/panels", dataflow, widths, lambda update: update_launch(update, card))
        return replace(plan, workspace_bytes=plan.workspace_bytes + update_scratch_bytes(card))
