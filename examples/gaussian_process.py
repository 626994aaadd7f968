"""Fits a Gaussian process to scikit-learn's diabetes data: one batch of factors scores a grid of hyperparameters."""

import math
import time
from types import ModuleType

import torch
from sklearn.datasets import load_diabetes
from torch import Tensor

import fastchol

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TRAINING = 352  # of 442 patients
GRID = torch.cartesian_prod(torch.logspace(0, 1.5, 8), torch.logspace(-1.5, 0, 8)).to(DEVICE)  # length scale, noise


def fit(linalg: ModuleType, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The log marginal likelihood at each grid point, and the best one's predictions for the held-out patients."""
    scale, noise = GRID.to(x.dtype).T[:, :, None, None]
    kernels = torch.exp(-0.5 * (x[:, None] - x[:TRAINING]).square().sum(-1) / scale**2)
    L = linalg.cholesky(kernels[:, :TRAINING] + noise * torch.eye(TRAINING, device=DEVICE))
    whitened = linalg.solve_triangular(L, y[:TRAINING, None], upper=False)
    half_log_det = L.diagonal(dim1=1, dim2=2).log().sum(1)
    evidence = -0.5 * whitened.square().sum((1, 2)) - half_log_det - 0.5 * TRAINING * math.log(2 * math.pi)
    best = int(evidence.argmax())
    weights = linalg.solve_triangular(L[best].T, whitened[best], upper=True)
    return evidence, kernels[best, TRAINING:] @ weights[:, 0]


def main() -> None:
    x, y = (torch.tensor(each, device=DEVICE) for each in load_diabetes(return_X_y=True))
    x, y = ((each - each[:TRAINING].mean(0)) / each[:TRAINING].std(0) for each in (x, y))
    exact, _ = fit(torch.linalg, x, y)
    x, y = x.float(), y.float()
    print(f"{len(GRID)} kernels of {TRAINING}x{TRAINING} on {DEVICE}")
    for name, linalg in (("torch", torch.linalg), ("fastchol", fastchol)):
        times = []
        for _ in range(5):
            began = time.perf_counter()
            evidence, predictions = fit(linalg, x, y)
            rmse = (predictions - y[TRAINING:]).square().mean().sqrt().item()  # waits for the GPU
            times.append(time.perf_counter() - began)
        error = ((evidence - exact) / exact).abs().max()
        print(f"{name:>8}: {1e3 * min(times):7.2f} ms, error against float64 {error:.1e}, held-out RMSE {rmse:.4f}")


if __name__ == "__main__":
    main()
