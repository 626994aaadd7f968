"""The Triton engine: which of its three families serves a problem, and with which settings."""

from dataclasses import replace

from fastchol.engines.base import Options, Problem
from fastchol.engines.configuration import Configuration, configure
from fastchol.engines.cuda.cholesky.dataflow import Dataflow, dataflow_for, default_dataflow
from fastchol.engines.panels import PanelsConfiguration, panels_plan
from fastchol.engines.triton.blocked import TritonBlockedConfiguration, triton_blocked_plan
from fastchol.engines.triton.registers import TritonRegistersConfiguration, triton_registers_plan
from fastchol.engines.triton.update import has_wide_products, update_launch, update_scratch_bytes, wide_tiling
from fastchol.engines.widths import UpdateRates, fitted_widths
from fastchol.runtime.plan import Card, Plan

TRITON_PANELS_ABOVE = 8192


def triton_rates(dataflow: Dataflow) -> UpdateRates:
    """The update, for the choice of panel widths."""
    tiling, deep_us = wide_tiling(dataflow.card, 1 if dataflow.fast else 2), 1.39 if dataflow.fast else 2.3
    return UpdateRates(tiling.count, dataflow.card.multiprocessors, deep_us, tiling.columns / 21, narrowest=6)


class TritonEngine:
    """float32, any batch and n, on Turing and later."""

    def candidates(self, problem: Problem, card: Card) -> list[Options]:
        """The choices worth timing, the default first."""
        n = problem.n
        if problem.dtype != "float32" or card.capability < (7, 5):
            return []
        if n <= 32:
            return [TritonRegistersConfiguration().options()]
        widths = (256,) if n <= 128 else (256, 128) if n < 8192 else (512, 256) if n <= 8192 else (512,)
        blocked = [TritonBlockedConfiguration(width).options() for width in widths]
        if n <= TRITON_PANELS_ABOVE or not has_wide_products(card):
            return blocked
        panels = PanelsConfiguration(**vars(default_dataflow(problem, card)))
        panels = replace(panels, band=min(panels.band, 2 if n <= 20480 else 3))  # a panel leans on its pivot chain more
        choices = ((8192, True), (4096, True), (2048, True), (2048, False))
        listed = [replace(panels, width=width, fitted=fitted) for width, fitted in choices]
        listed += [replace(listed[0], tensor_memory=True)] * card.is_like_b200
        return [*(each.options() for each in listed), *blocked]

    def plan(self, problem: Problem, card: Card, options: Options) -> Plan:
        """The plan for a candidate, or for any other options of a family."""
        families: list[Configuration] = [TritonBlockedConfiguration()]
        if problem.n <= 32:
            families.append(TritonRegistersConfiguration())
        if has_wide_products(card):
            families.append(PanelsConfiguration(**vars(default_dataflow(problem, card))))
        chosen = configure(options, *families)
        if isinstance(chosen, TritonBlockedConfiguration):
            return triton_blocked_plan(problem, card, chosen.width)
        if not isinstance(chosen, PanelsConfiguration):
            return triton_registers_plan(problem)
        dataflow = dataflow_for(problem, card, chosen)
        widths = fitted_widths(dataflow, chosen.width, triton_rates) if chosen.fitted else chosen.width
        plan = panels_plan("triton/panels", dataflow, widths, lambda update: update_launch(update, card))
        return replace(plan, workspace_bytes=plan.workspace_bytes + update_scratch_bytes(card))
