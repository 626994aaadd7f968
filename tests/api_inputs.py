"""Devices, routes and inputs that the API's tests share."""

import pytest
import torch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

# (device, dtype, n, precision): the emulator, torch's route, and each family of kernels.
ROUTES = [pytest.param(("cpu", dtype, 32, "full"), id=f"cpu-{dtype}") for dtype in (torch.float32, torch.float64)] + [
    pytest.param(("cuda", dtype, n, precision), id=f"cuda-{dtype}-{n}-{precision}", marks=pytest.mark.gpu)
    for dtype, n, precision in [
        (torch.float32, 32, "full"),
        (torch.float32, 100, "full"),
        (torch.float32, 300, "full"),
        (torch.float32, 2048, "fast"),
        (torch.float64, 32, "full"),
        (torch.complex64, 32, "full"),
    ]
]


def definite(*shape, device="cpu", dtype=torch.float32, seed=0):
    """Well-conditioned Hermitian matrices of shape (*shape, n), where n is the last of `shape`."""
    n = shape[-1]
    x = torch.randn(*shape, n, device=device, dtype=dtype, generator=torch.Generator(device).manual_seed(seed))
    a = x @ x.mH / max(n, 1) + torch.eye(n, device=device)
    return ((a + a.mH) / 2).contiguous()


def assert_near(actual, expected, precision="full"):
    """Within a relative Frobenius distance that suits well-conditioned matrices."""
    assert (actual.shape, actual.dtype, actual.device) == (expected.shape, expected.dtype, expected.device)
    tolerance = 2e-3 if precision == "fast" else 100 * torch.finfo(actual.dtype).eps
    assert (actual - expected).norm() <= tolerance * expected.norm()
