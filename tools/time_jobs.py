"""Times whole programs that know nothing of fastchol, with and without `fastchol.patch()`, and prints Markdown."""

import argparse
import importlib.util
import json
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "src"))

import fastchol
from fastchol.tuning.outputs import check_outputs
from layout import jobs_table

Program = Callable[[], Sequence[Tensor]]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYER_SIZES = (64, 128, 147, 256, 512, 576, 1024, 1152, 2304, 4608)  # the Kronecker factors of a residual network
LIMITS = {torch.float32: 1e-3, torch.float64: 1e-6}  # of the relative difference between the two results


def definite(*shape: int) -> Tensor:
    X = torch.randn(*shape, shape[-1], device=DEVICE)
    return X @ X.mT / shape[-1] + 0.1 * torch.eye(shape[-1], device=DEVICE)


def regression_data(n: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    x = torch.rand(n, 4, dtype=dtype, device=DEVICE)
    return x, (6 * x).sin().sum(1) + 0.3 * torch.randn_like(x[:, 0])


def gpytorch_step(dtype: torch.dtype, n: int) -> Program:
    """The marginal likelihood of an exact Gaussian process and its gradients, with GPyTorch's iterative solvers off."""
    gpytorch = importlib.import_module("gpytorch")
    x, y = regression_data(n, dtype)

    class Model(gpytorch.models.ExactGP):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

        def forward(self, x: Tensor) -> Any:
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    model = Model().to(x)
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

    def step() -> list[Tensor]:
        with gpytorch.settings.fast_computations(False, False, False):
            loss = -likelihood(model(x), y)
            gradients = torch.autograd.grad(loss, list(model.parameters()))
        return [loss.detach(), torch.cat([each.flatten() for each in gradients])]

    return step


def botorch_fit(n: int) -> Program:
    """Ten iterations from the same start. The matrices are so small that the host sets the pace."""
    botorch = importlib.import_module("botorch")
    marginal_likelihood = importlib.import_module("gpytorch").mlls.ExactMarginalLogLikelihood
    x, y = regression_data(n, torch.float64)

    def fit() -> list[Tensor]:
        model = botorch.models.SingleTaskGP(x, y[:, None])
        likelihood = marginal_likelihood(model.likelihood, model).train()
        outcome = botorch.optim.fit.fit_gpytorch_mll_scipy(likelihood, options={"maxiter": 10})
        return [torch.tensor(outcome.fval, dtype=torch.float64)]

    return fit


def inverse_factor(n: int) -> Program:
    A = definite(n)
    return lambda: [torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(A)), upper=True)]


def many_systems(batch: int) -> Program:
    A, B = definite(batch, 64), torch.randn(batch, 64, 1, device=DEVICE)
    return lambda: [torch.cholesky_solve(B, torch.linalg.cholesky(A))]


def layer_inverses(largest: int) -> Program:
    layers = [definite(n) for n in LAYER_SIZES if n <= largest]
    return lambda: [torch.cholesky_inverse(torch.linalg.cholesky(A)) for A in layers]


class Job(NamedTuple):
    name: str
    prepare: Callable[[int], Program]
    size: int
    needs: str = "torch"
    rounds: int = 8  # a job's addresses settle, and its graphs are built, in the first few
    large: bool = True  # it counts towards the geometric mean


JOBS = (
    Job("a GPyTorch training step, n = 12,000", partial(gpytorch_step, torch.float32), 12_000, "gpytorch", 2),
    Job("the same in float64", partial(gpytorch_step, torch.float64), 12_000, "gpytorch", 2),
    Job("`cholesky`, `cholesky_inverse`, `cholesky(upper=True)`, n = 4096", inverse_factor, 4096),
    Job("the same at n = 11,008", inverse_factor, 11_008, rounds=2),
    Job("`cholesky` and `cholesky_solve` of 100,000 systems, n = 64", many_systems, 100_000),
    Job("`cholesky` and `cholesky_inverse` of ten matrices, n = 64 to 4608", layer_inverses, 4608),
    Job("a small BoTorch fit in float64, n = 300", botorch_fit, 300, "botorch", 16, large=False),
)


def timed(program: Program) -> tuple[float, Sequence[Tensor]]:
    wait = torch.get_device_module(DEVICE).synchronize
    wait()
    began = time.perf_counter()
    results = program()
    wait()
    return 1e3 * (time.perf_counter() - began), results


def measure(job: Job) -> dict[str, Any]:
    """The best of a few rounds in which the two take turns. One more comes first, and may compile."""
    row = {"job": job.name, "large": job.large}
    if not importlib.util.find_spec(job.needs):
        return row | {"skipped": f"needs {job.needs}"}
    torch.manual_seed(0)
    program, rounds = job.prepare(job.size), []
    for _ in range(1 + job.rounds):
        torch_ms, theirs = timed(program)
        with fastchol.patch():
            ms, ours = timed(program)
        rounds.append((torch_ms, ms))
    torch_ms, ms = (round(min(column), 3) for column in zip(*rounds[1:], strict=True))
    differences = [((mine - other).norm() / other.norm()).cpu() for mine, other in zip(ours, theirs, strict=True)]
    difference = torch.stack(differences).max().item()
    return row | {
        "torch_ms": torch_ms,
        "ms": ms,
        "difference": difference,
        "equal": difference <= LIMITS[ours[0].dtype],
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args(argv)
    try:
        check_outputs([args.json] if args.json else [], [])
    except ValueError as error:
        parser.error(str(error))
    if not torch.cuda.is_available():
        sys.exit("time_jobs.py needs an NVIDIA GPU")
    rows = [measure(job) for job in JOBS]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n\n{jobs_table(rows)}")
    passed = all(row.get("equal", True) for row in rows)
    if args.json:
        args.json.write_text(json.dumps({"passed": passed, "jobs": rows}), encoding="utf-8")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
