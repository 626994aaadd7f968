"""The step that GPTQ-style quantizers take for every layer: the upper Cholesky factor of an inverse Hessian."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

import fastchol

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 4096 if DEVICE == "cuda" else 512


def with_torch(hessian: Tensor) -> Tensor:
    """The upper triangular U with UᵀU = hessian⁻¹, as quantizers write it."""
    return torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(hessian)), upper=True)


def direct(hessian: Tensor) -> Tensor:
    """One factorization and one triangular inverse."""
    return fastchol.cholesky_of_inverse(hessian, upper=True)


def main() -> None:
    torch.manual_seed(0)
    activations = torch.randn(2 * WIDTH, WIDTH, device=DEVICE)
    activations[:, :: WIDTH // 4] *= 100  # a few outlier channels, as language models have
    hessian = activations.T @ activations
    hessian.diagonal().add_(0.01 * hessian.diagonal().mean())
    exact = with_torch(hessian.double())

    def report(name: str, inverse_factor: Callable[[Tensor], Tensor]) -> None:
        times = []
        for _ in range(5):
            began = time.perf_counter()
            U = inverse_factor(hessian)
            U[0, 0].item()  # waits for the GPU
            times.append(time.perf_counter() - began)
        error = (U - exact).norm() / exact.norm()
        print(f"{name:>19}: {1e3 * min(times):7.2f} ms, error against float64 {error:.1e}")

    print(f"A {WIDTH}x{WIDTH} Hessian on {DEVICE}")
    report("torch", with_torch)
    with fastchol.patch():
        report("torch under patch()", with_torch)
    report("cholesky_of_inverse", direct)


if __name__ == "__main__":
    main()
