"""What every operation gets from `Operation`, on one with two inputs that broadcast."""

import pytest
import torch

from api_product import PRODUCT, product
from fastchol.api.engines import packed


def random(*shape):
    generator = torch.Generator().manual_seed(len(shape))
    return torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_()


def test_derivatives_of_broadcast_inputs():
    inputs = (random(2, 1, 3, 3), random(2, 3, 4))
    assert torch.autograd.gradcheck(product, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(product, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize(
    ("one", "other", "dims"),
    [((5, 3, 3), (2, 3, 4), (0, None)), ((2, 3, 3), (3, 5, 4), (None, 1)), ((3, 3, 5), (5, 2, 3, 4), (2, 0))],
)
def test_vmap_over_any_of_the_inputs(one, other, dims):
    A, B = random(*one), random(*other)
    torch.testing.assert_close(torch.vmap(product, dims)(A, B), 2 * torch.vmap(torch.matmul, dims)(A, B))


def test_opcheck_and_the_compiler():
    A, B = random(3, 3), random(2, 3, 4)
    assert set(torch.library.opcheck(PRODUCT.op, (A, B, 2.0)).values()) == {"SUCCESS"}
    torch.testing.assert_close(torch.compile(product, fullgraph=True, backend="aot_eager")(A, B), 2 * A @ B)


@pytest.mark.parametrize("column_major", [False, True])
def test_packing_copies_only_if_need_be(column_major):
    B = random(3, 4)
    result = packed(B, (2,), column_major)
    assert torch.equal(result, B.expand(2, 3, 4)) and (result.mT if column_major else result).is_contiguous()
    assert packed(result, (2,), column_major).data_ptr() == result.data_ptr()
