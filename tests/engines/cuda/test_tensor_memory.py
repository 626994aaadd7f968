"""The tcgen05 products on the CPU emulator, and whether that would notice their faults."""

from dataclasses import replace

import torch

from emulator import emulate
from fastchol.engines.base import Problem
from fastchol.engines.cuda.cholesky.dataflow import Dataflow
from matrices import B200, dense, from_fast_pass, poison_upper, rbf, residual

FULL, FAST = 3e-7, 3e-4


def dataflow(batch, n, **options):
    return Dataflow(Problem(batch, n), B200, tensor_memory=True, **options)


def test_full_precision_gives_the_bits_of_the_warps_products():
    """One block takes every task, so its rings and buffers wrap."""
    data, issued = rbf(1, 384) + 1e-3 * dense(1, 384), dataflow(1, 384)
    factor = emulate(issued.plan(), poison_upper(data), resident=1)
    assert residual(data, factor) < FULL
    assert torch.equal(factor, emulate(replace(issued, tensor_memory=False).plan(), data))


def test_fast_precision_gives_the_same_bits_under_any_schedule():
    """Tall tasks, the last of them ragged, beside the express chain."""
    data, plan = dense(1, 516), dataflow(1, 516, fast=True, tall=True, express=True, band=2).plan()
    one, other = (emulate(plan, poison_upper(data), resident=resident, seed=resident) for resident in (1, 4))
    assert from_fast_pass(one) == [True] and residual(data, one) < FAST and not one.triu(1).any()
    assert torch.equal(one, other)
