"""The step that GPTQ-style quantizers take for every layer: the upper Cholesky factor of an inverse Hessian."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

import fastchol

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 4096 if DEVICE == "cuda" else 512


def inverse_factor(cholesky: Callable[..., Tensor], hessian: Tensor) -> Tensor:
    """The upper triangular U with UᵀU = hessian⁻¹."""
    return cholesky(torch.cholesky_inverse(cholesky(hessian)), upper=True)


def main() -> None:
    torch.manual_seed(0)
    activations = torch.randn(2 * WIDTH, WIDTH, device=DEVICE)
    activations[:, :: WIDTH // 4] *= 100  # a few outlier channels, as language models have
    hessian = activations.T @ activations
    hessian.diagonal().add_(0.01 * hessian.diagonal().mean())
    exact = inverse_factor(torch.linalg.cholesky, hessian.double())
    print(f"A {WIDTH}x{WIDTH} Hessian on {DEVICE}")
    for name, cholesky in (("torch", torch.linalg.cholesky), ("fastchol", fastchol.cholesky)):
        times = []
        for _ in range(5):
            began = time.perf_counter()
            U = inverse_factor(cholesky, hessian)  # `cholesky` waits for the GPU, to check for failure
            times.append(time.perf_counter() - began)
        error = (U - exact).norm() / exact.norm()
        print(f"{name:>8}: {1e3 * min(times):7.2f} ms, error against float64 {error:.1e}")


if __name__ == "__main__":
    main()
