"""The `transpose` kernel, on the CPU emulator and on a GPU."""

import pytest
import torch

from api_inputs import DEVICES
from emulator import emulate
from fastchol.api import engines
from fastchol.dispatch import choose_plan
from fastchol.engines.base import Problem
from fastchol.engines.cuda.transpose.engine import TransposeFlags
from matrices import B200, H100

SHAPES = [(70, 1), (300, 3), (5, 20), (5, 21), (3, 64), (3, 71)]


def plan_for(batch, n, dtype, factor, card=H100):
    return choose_plan(Problem(batch, n, str(dtype)[6:], operation="transpose", flags=TransposeFlags(factor)), card)


def transposed(matrices, factor):
    if matrices.is_cuda:
        results = engines.run("transpose", (matrices,), matrices.shape[:1], flags=TransposeFlags(factor))
        return results if factor else results[0]
    return emulate(plan_for(*matrices.shape[:2], matrices.dtype, factor), matrices)


def lower_triangles(batch, n, dtype, device):
    """Distinct entries, and NaN above them."""
    entries = torch.arange(1, batch * n * n + 1, dtype=dtype, device=device).view(batch, n, n)
    return entries.tril() + torch.full_like(entries, torch.nan).triu(1)


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.float32),
        *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in (torch.float, torch.double)),
    ],
)
def test_a_factor_becomes_column_major_with_its_info(dtype, device):
    for batch, n in SHAPES:
        factors = lower_triangles(batch, n, dtype, device)
        factors[1, n // 2, n // 2], factors[1, -1, -1], factors[-1, -1, -1] = torch.inf, 0, -1
        result, info = transposed(factors, factor=True)
        assert result.mT.is_contiguous() and torch.equal(result, factors.tril())
        assert info.tolist() == [0, n // 2 + 1, *[0] * (batch - 3), n]


@pytest.mark.parametrize("device", DEVICES)
def test_an_upper_triangle_becomes_a_lower_one(device):
    for batch, n in SHAPES:
        lower = lower_triangles(batch, n, torch.float32, device)
        assert torch.equal(transposed(lower.mT.contiguous(), factor=False).tril(), lower.tril())


@pytest.mark.parametrize("n", [8, 64])
def test_compiles_without_spills(n):
    (launch,) = plan_for(1, n, torch.float64, True, B200).launches
    assert " 0 bytes spill stores" in launch.kernel.compile_with_log(B200.architecture, "--ptxas-options=-v")[1]
