"""Inputs and references for the solves' kernels, on the emulator and on a GPU. As a script, it is what
compute-sanitizer runs.
"""

import itertools
from dataclasses import dataclass, replace

import torch

from fastchol.engines.base import Problem
from fastchol.engines.cuda.solve.engine import SolveEngine
from fastchol.engines.cuda.solve.flags import SolveFlags
from fastchol.runtime.device import open_device
from fastchol.runtime.executor import Executor
from matrices import H100, dense, rbf

FLAGS_READ = {
    "solve_triangular": ("upper", "transposed", "unit", "sides_column_major", "result_column_major"),
    "cholesky_solve": ("upper", "sides_column_major", "result_column_major"),
    "spd_solve": ("upper", "sides_column_major", "result_column_major"),
    "triangular_inverse": ("upper", "transposed", "unit", "result_column_major", "flipped"),
    "cholesky_inverse": ("upper", "result_column_major"),
    "cholesky_backward": ("upper", "sides_column_major", "result_column_major"),
}
KINDS = ("dense", "easy", "rbf", "rows", "columns", "lu", "qr", "faint")


def every_flags(operation):
    names = FLAGS_READ[operation]
    return [" ".join(itertools.compress(names, on)) for on in itertools.product((0, 1), repeat=len(names))]


@dataclass(frozen=True)
class Case:
    operation: str
    batch: int
    n: int
    lines: int = 0
    on: str = ""  # the names of the flags that are set
    kind: str = "dense"
    dtype: str = "float32"

    def __str__(self):
        return f"{self.operation}-{self.batch}x{self.n}x{self.lines}-{self.kind}-{self.dtype}-{self.on}".strip("-")

    @property
    def flags(self):
        return SolveFlags(**dict.fromkeys(self.on.split(), True))

    def plan(self, card=H100, portable=False, debug=(), **options):
        facts = {"operation": self.operation, "right_hand_sides": self.lines, "flags": self.flags}
        problem, engine = Problem(self.batch, self.n, self.dtype, portable=portable, **facts), SolveEngine()
        plan = engine.plan(problem, card, {**engine.candidates(problem, card)[0], **options})

        def built(kernel):
            return replace(kernel, defines=(*kernel.defines, *debug)) if "debug.cuh" in kernel.sources else kernel

        return replace(plan, launches=tuple(replace(each, kernel=built(each.kernel)) for each in plan.launches))

    def inputs(self, seed=0, device="cpu"):
        """In the plan's layouts, with NaN wherever nothing may be read. Right-hand sides span 20 decades."""
        flags, n, generator = self.flags, self.n, torch.Generator(device).manual_seed(seed + 100)

        def normal(*shape):
            return torch.randn(self.batch, *shape, generator=generator, device=device, dtype=torch.float64)

        def graded(count, decades):
            places = torch.randperm(count, generator=generator, device=device)
            return torch.logspace(-decades / 2, decades / 2, count, device=device, dtype=torch.float64)[places]

        if self.kind == "lu":
            lower = torch.stack([torch.linalg.lu(each)[1 if flags.unit else 2] for each in normal(n, n)])
            lower = lower if flags.unit else lower.mT
        elif self.kind == "faint":  # each step's update is under half an ulp of the entry that it changes
            lower = (torch.eye(n, device=device) + 2e-9 * torch.ones_like(normal(n, n)).tril(-1)).double()
        elif self.kind == "qr":
            lower = torch.linalg.qr(normal(n, n), mode="r").R.mT
        else:
            matrices = rbf(self.batch, n, device) if self.kind == "rbf" else dense(self.batch, n, seed, device)
            shift = 1 if self.kind == "easy" else 1e-5
            lower = torch.linalg.cholesky(matrices.double() + shift * torch.eye(n, device=device))
        lower = lower * (graded(n, 14)[:, None] if self.kind == "rows" else 1)
        lower = lower * (graded(n, 14) if self.kind == "columns" else 1)
        unread = torch.full((n, n), torch.nan, device=device)
        triangle = (lower @ lower.mT if self.operation == "spd_solve" else lower) + unread.triu(0 if flags.unit else 1)
        dtype = getattr(torch, self.dtype)
        triangle = (triangle.mT if flags.upper else triangle).to(dtype).contiguous()
        if self.operation.endswith("inverse"):
            return [triangle]
        sides = normal(n, self.lines) * graded(self.lines, 20) if self.lines else normal(n, n) + unread.triu(1)
        sides = (1 + sides.sin() / 8 if self.kind == "faint" else sides).to(dtype)
        return [triangle, sides.mT.contiguous().mT if flags.sides_column_major else sides]

    def by_torch(self, triangle, sides=None):
        flags, solve = self.flags, torch.linalg.solve_triangular
        lower = (triangle.mT if flags.upper else triangle).tril()
        if sides is None:
            sides = torch.eye(self.n, dtype=lower.dtype, device=lower.device).expand_as(lower)
        if "triangular" in self.operation:
            upper = flags.upper != flags.transposed
            result = solve(lower.mT if upper else lower, sides, upper=upper, unitriangular=flags.unit)
            return result.flip(1, 2) if flags.flipped else result
        if self.operation == "cholesky_backward":
            half = (lower.mT @ sides.tril()).tril() / 2
            return solve(lower, solve(lower.mT, half + half.tril(-1).mT, upper=True), upper=False, left=False)
        if self.operation == "spd_solve":
            lower = torch.linalg.cholesky(lower + lower.tril(-1).mT)
        return solve(lower.mT, solve(lower, sides, upper=False), upper=True)

    def errors(self, inputs, result):
        """Ours and torch's against float64, after scaling that makes every column and then every row count alike."""
        exact = self.by_torch(*(each.double() for each in inputs))
        scales = exact.abs().amax(1, keepdim=True)
        if exact.shape[2] > 8:  # with fewer, a row may be small by chance
            scales = scales * (exact / scales).abs().amax(2, keepdim=True)
        size = (exact / scales).norm()
        return [(((each - exact) / scales).norm() / size).item() for each in (result, self.by_torch(*inputs))]

    def check(self, inputs, result):
        ours, theirs = self.errors(inputs, result)
        assert ours <= (4 * max(theirs, 2**-23) if self.dtype == "float32" else 1e-11), (str(self), ours, theirs)
        if self.operation in ("cholesky_inverse", "cholesky_backward"):
            assert torch.equal(result, result.mT), str(self)
        if self.operation == "triangular_inverse":
            upper = (self.flags.upper != self.flags.transposed) != self.flags.flipped
            assert not (result.tril(-1) if upper else result.triu(1)).any(), str(self)
        return ours, theirs


def solution(outputs):
    """Without the `info` that spd_solve adds."""
    return outputs if isinstance(outputs, torch.Tensor) else outputs[0]


def on_device(case, **options):
    """The case's executor on the first GPU."""
    device = open_device(0)
    return Executor(device, case.plan(device.card, **options))


SANITIZED = [
    Case("cholesky_backward", 25, 12),
    Case("spd_solve", 2, 50, 5),
    Case("cholesky_solve", 2, 70, 1),
    Case("cholesky_solve", 1, 259, 5),
    Case("cholesky_backward", 2, 61),
    Case("triangular_inverse", 1, 260, on="upper"),
    Case("cholesky_inverse", 1, 260),
    Case("cholesky_backward", 1, 259),
]

if __name__ == "__main__":
    for each in SANITIZED:
        given = each.inputs()
        each.check(given, on_device(each)(*(tensor.cuda() for tensor in given)).cpu())
    print("all solved")
