"""What a factor's errors do to its users: solves and log-determinants, against float64."""

import torch

from reference import normal, seeded_generator

RIGHT_HAND_SIDES = 4


def solve(factor: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """A⁻¹·right in float64, so that all of the error is the factor's."""
    factor = factor.double()
    halfway = torch.linalg.solve_triangular(factor, right, upper=False)
    solution: torch.Tensor = torch.linalg.solve_triangular(factor.mT, halfway, upper=True)
    return solution


class Exact:
    """Float64's answers for a batch of float32 matrices. Each error has one entry for each matrix."""

    def __init__(self, data: torch.Tensor) -> None:
        batch, n, _ = data.shape
        factor = torch.linalg.cholesky_ex(data.double()).L
        self.right = normal(seeded_generator(n + 1), batch, n, RIGHT_HAND_SIDES).to(factor)
        self.solution = solve(factor, self.right)
        self.diagonal = factor.diagonal(dim1=1, dim2=2).clone()

    def solve_error(self, factor: torch.Tensor) -> torch.Tensor:
        """Relative, in the Frobenius norm."""
        norm = torch.linalg.matrix_norm
        error: torch.Tensor = norm(solve(factor, self.right) - self.solution) / norm(self.solution)
        return error

    def pivot_errors(self, factor: torch.Tensor) -> torch.Tensor:
        """The error of each pivot's logarithm. Their sum is the log-determinant's."""
        return torch.log(factor.diagonal(dim1=1, dim2=2) / self.diagonal).mul_(2)

    def log_determinant_error(self, factor: torch.Tensor) -> torch.Tensor:
        return self.pivot_errors(factor).sum(1).abs()
