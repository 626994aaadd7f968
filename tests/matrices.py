"""Cards, inputs and an error measure that the kernel tests share."""

import os

import pytest
import torch

from fastchol.runtime.plan import Card

A100 = Card((8, 0), 108, 166912)
H100 = Card((9, 0), 132, 232448)
B200 = Card((10, 0), 148, 232448)
B300 = Card((10, 3), 148, 232448)

CONDS = {"dense": 2, "diagonal": 5, "spectrum": 5, "lowrank": 4, "rowscale": 4, "tridiagonal": 1}  # as in the 17 tests


def make_room(needed_bytes):
    assert needed_bytes <= 4 << 30 or "PYTEST_XDIST_WORKER" not in os.environ, "mark this test `alone`"
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < needed_bytes:
        pytest.skip(f"needs {needed_bytes >> 30} GiB of free GPU memory")


def dense(batch, n, seed=0, device="cpu"):
    x = torch.randn(batch, n, n, device=device, generator=torch.Generator(device).manual_seed(seed))
    a = x @ x.mT / max(n, 1)
    a.diagonal(dim1=1, dim2=2).add_(0.01)
    return a


def mild(batch, n, seed=0):
    """The guard keeps this even at n = 256, where the tolerance is too tight for `dense`."""
    return dense(batch, n, seed) + 10 * torch.eye(n)


def good(batch, n, seed=0):
    """Well-conditioned, and cheap to make at any size."""
    x = torch.randn(batch, n, min(n, 512), device="cuda", generator=torch.Generator("cuda").manual_seed(seed))
    a = x @ x.mT / x.shape[2]
    a.diagonal(dim1=1, dim2=2).add_(1)
    return a


def rbf(batch, n, device="cpu"):
    """Ill-conditioned: fast precision's guard always flags it."""
    t = torch.linspace(0, 1, n, device=device)
    a = torch.exp(-((t[:, None] - t) ** 2) / 0.02) + 1e-4 * torch.eye(n, device=device)
    return a.repeat(batch, 1, 1)


def residual(data, factor):
    """The worst relative Frobenius residual in the batch, in float64; NaN if any factor has one."""
    data, factor = data.double(), factor.double()
    return ((factor @ factor.mT - data).norm(dim=(-2, -1)) / data.norm(dim=(-2, -1))).max().item()


def probed_residual(data, factor):
    """As `residual`, but along random vectors, which costs n^2 and little memory."""

    def times(matrices, vectors):
        rows = max(1, (1 << 27) // (len(matrices) * matrices.shape[2]))
        return torch.cat([part.double() @ vectors for part in matrices.split(rows, 1)], 1)

    probes = torch.randn(*data.shape[:2], 8, device="cuda", generator=torch.Generator("cuda").manual_seed(1)).double()
    wanted = times(data, probes)
    error = times(factor, times(factor.mT, probes)) - wanted
    return (error.norm(dim=(1, 2)) / wanted.norm(dim=(1, 2))).max().item()


def from_fast_pass(factor):
    """For each factor, whether it is fast precision's own: the redo would hide a fault in that pass."""
    return (factor[:, 16, :16].contiguous().view(torch.int32) & 0x1FFF == 0).all(1).tolist()


def poison_upper(data):
    return data + torch.full_like(data, torch.nan).triu(1)


def first_bad_pivot(factor):
    """For each matrix, the order of the first diagonal entry that is not finite, or 0."""
    bad = ~factor.diagonal(dim1=1, dim2=2).isfinite()
    return torch.where(bad.any(1), bad.int().argmax(1) + 1, 0).tolist()
