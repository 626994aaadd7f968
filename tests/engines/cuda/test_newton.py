"""Fast precision's pivot fragments, by iteration or by elimination, and its hurried solves. Emulated and on the GPU."""

from dataclasses import replace

import pytest
import torch

import worst_input
from checks.validate import make_problem
from emulator import emulate
from families import built_plan, factor_on_gpu
from fastchol.engines.base import Problem
from fastchol.engines.cuda.cholesky.dataflow import Dataflow
from matrices import H100, dense, first_bad_pivot, from_fast_pass, mild, poison_upper, residual

both_ways = pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])


def fast(data, on_gpu):
    batch, n, _ = data.shape
    if on_gpu:
        return factor_on_gpu(built_plan("cuda", batch, n, {"family": "dataflow"}), poison_upper(data)).cpu()
    return emulate(Dataflow(Problem(batch, n), H100, fast=True, express=True).plan(), poison_upper(data))


def with_coupled_fragments(n, correlations):
    """The columns of fragment f have the correlation f % len(correlations) with each other, before any update."""
    mixing = torch.block_diag(
        *(torch.linalg.cholesky((1 - each) * torch.eye(16) + each) for each in (correlations * n)[: n // 16])
    )
    return mixing @ (dense(1, n) + torch.eye(n)) @ mixing.T


@both_ways
def test_iterated_and_eliminated_fragments_mix_in_one_tile(on_gpu):
    data = with_coupled_fragments(512, [0, 0.6, 0.05, 0.1, 0.15])
    first, second = data[0, :16, :16], data[0, 16:32, 16:32]
    assert worst_input.iterated(first, first.diagonal().rsqrt()) is not None
    assert worst_input.iterated(second, second.diagonal().rsqrt()) is None
    factor = fast(data, on_gpu)
    assert from_fast_pass(factor) == [True] and residual(data, factor) < 2e-4 and not factor.triu(1).any()


@both_ways
def test_a_fragment_that_is_barely_indefinite_or_not_finite_fails_at_its_pivot(on_gpu):
    """Every entry of the first is weak, so only its eigenvalues can stop the iteration."""
    data = mild(3, 512 if on_gpu else 256)
    data[0, 16:32], data[0, :, 16:32] = 0, 0
    data[0, 16:32, 16:32] = 1.067 * torch.eye(16) - 0.067
    data[1, 40, 35], data[2, 150, 150] = torch.inf, -data[2, 150, 150]
    assert first_bad_pivot(fast(data, on_gpu)) == [32, 41, 151]


@pytest.mark.parametrize("damping", [3e-2, 3e-3, 1e-3])
def test_the_iteration_leaves_the_application_check_far_from_a_redo(damping):
    """By the search's model. Fisher matrices have a few strong directions, along which the errors add up."""
    problem = make_problem(16, 512)
    outcomes = map(worst_input.judge, problem.gradient_and_fisher(problem.zero_weights(), damping)[1].cpu())
    assert all(each.charged < 0.55 and each.share < 0.35 for each in outcomes)


def test_a_hurried_solve_publishes_what_the_second_one_keeps():
    """With few blocks only two tiles of each column hurry."""
    data, dataflow = dense(1, 516), Dataflow(Problem(1, 516), H100, fast=True, express=True)
    crowded = replace(dataflow, card=replace(H100, multiprocessors=3))
    assert dataflow.calm_from(0) == 0 < crowded.calm_from(0)
    factor = emulate(dataflow.plan(), data)
    assert from_fast_pass(factor) == [True] and torch.equal(factor, emulate(crowded.plan(), data, seed=1))
