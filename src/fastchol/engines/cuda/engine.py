"""The inline CUDA engine's factorization: which kernel family serves a problem, and with which configuration."""

from dataclasses import replace

from fastchol.engines.base import Options, Problem
from fastchol.engines.configuration import Configuration, configure
from fastchol.engines.cuda.cholesky.block import BlockConfiguration, block_plan
from fastchol.engines.cuda.cholesky.dataflow import (
    TALL_ARCHITECTURES,
    TILE,
    DataflowConfiguration,
    dataflow_fits,
    dataflow_for,
    default_launch,
)
from fastchol.engines.cuda.cholesky.pair import PairConfiguration, pair_fits, pair_plan
from fastchol.engines.cuda.cholesky.registers import RegistersConfiguration, registers_plan
from fastchol.engines.cuda.cholesky.threads import ThreadsConfiguration, threads_plan
from fastchol.engines.cuda.cholesky.update import (
    PANELS_OFFERED_FROM,
    cuda_panels_plan,
    default_panels,
    panels_fit,
    panels_win,
)
from fastchol.engines.cuda.cholesky.warp import WarpConfiguration, warp_fits, warp_plan, warp_wins
from fastchol.engines.cuda.cholesky.wide import WideConfiguration, wide_fits, wide_plan, wide_wins
from fastchol.engines.panels import PanelsConfiguration
from fastchol.runtime.plan import Card, Plan


def _cuda_families(problem: Problem, card: Card) -> list[Configuration]:
    """The default configuration of each family that can serve the problem, the default one first."""
    small = [(8, ThreadsConfiguration()), (32, RegistersConfiguration()), (TILE, BlockConfiguration())]
    large: list[Configuration] = [default_launch(problem, card)] if dataflow_fits(problem, card) else []
    if wide_fits(problem, card):
        large.insert(0 if wide_wins(problem, card) else 1, WideConfiguration())
    if pair_fits(problem, card):
        large.insert(0, PairConfiguration())
    if panels_fit(problem, card):
        large.insert(0 if panels_win(problem, card) else len(large), default_panels(problem, card))
    families = [*(family for largest, family in small if problem.n <= largest), *large]
    if warp_fits(problem):
        families.insert(0 if warp_wins(problem, card) else 1, WarpConfiguration())
    return families


class CudaEngine:
    """float32 and float64, any batch and n, on Ampere and later."""

    def candidates(self, problem: Problem, card: Card) -> list[Options]:
        """The choices worth timing, the default first."""
        families = _cuda_families(problem, card)
        if problem.dtype not in ("float32", "float64") or card.capability < (8, 0) or not families:
            return []
        if problem.n < PANELS_OFFERED_FROM:
            families = [each for each in families if not isinstance(each, PanelsConfiguration)]
        default = families[0]
        if isinstance(default, PanelsConfiguration):
            return [each.options() for each in (default, replace(default, width=4096), *families[1:])]
        if warp_fits(problem) and problem.batch > card.multiprocessors:
            return [each.options() for each in families[:2]]
        if not isinstance(default, DataflowConfiguration):
            return [each.options() for each in (families if problem.n > TILE else [default])]
        choices = [
            default,
            replace(default, express=not default.express),
            replace(default, band=default.band + 1 + default.abreast),
        ]
        if default.fast:
            choices.append(replace(default, fast=False))
            if card.architecture in TALL_ARCHITECTURES and problem.n > 4 * TILE:
                choices.append(replace(default, tall=not default.tall))
        if default.abreast:
            choices.append(replace(default, abreast=False, band=default.band // 2))
        if default.resident:
            choices.append(replace(default, resident=False))
        elif problem.batch > 16:
            choices.append(replace(default, group=-(-default.group // 2)))
        if card.is_like_b200:
            choices.append(replace(default, tensor_memory=True))
            if default.fast and problem.n > 4 * TILE:
                choices.append(replace(default, tensor_memory=True, tall=not default.tall))
        return [choice.options() for choice in (*choices, *families[1:])]

    def plan(self, problem: Problem, card: Card, options: Options) -> Plan:
        """The plan for a candidate, or for any other options of a family."""
        chosen = configure(options, *_cuda_families(problem, card))
        if isinstance(chosen, PanelsConfiguration):
            return cuda_panels_plan(problem, card, chosen)
        if isinstance(chosen, DataflowConfiguration):
            return dataflow_for(problem, card, chosen).plan()
        if isinstance(chosen, WideConfiguration):
            return wide_plan(problem)
        if isinstance(chosen, WarpConfiguration):
            return warp_plan(problem)
        if isinstance(chosen, PairConfiguration):
            return pair_plan(problem)
        if isinstance(chosen, ThreadsConfiguration):
            return threads_plan(problem)
        return block_plan(problem, card) if isinstance(chosen, BlockConfiguration) else registers_plan(problem, card)
