"""The plan of pair.cu, for 128 < n <= 256. Sizes here mirror the kernel's structs, which assert that they fit."""

from dataclasses import dataclass

from fastchol.engines.base import Problem
from fastchol.engines.configuration import Configuration
from fastchol.engines.cuda.cholesky.flags import FactorFlags
from fastchol.engines.cuda.kernels import cuda_kernel
from fastchol.runtime.plan import Card, Launch, Plan

_SHARED_BYTES = 194 * 1024


@dataclass(frozen=True)
class PairConfiguration(Configuration):
    """One build serves every n."""

    family = "pair"


def pair_fits(problem: Problem, card: Card) -> bool:
    """Whether the card has clusters, and a multiprocessor for each block."""
    roomy = card.capability >= (9, 0) and card.shared_bytes >= _SHARED_BYTES
    return problem.dtype == "float32" and 128 < problem.n <= 256 and roomy and 2 * problem.batch <= card.multiprocessors


def pair_plan(problem: Problem) -> Plan:
    """A cluster of two blocks a matrix."""
    flags = FactorFlags.of(problem)
    defines = {"SHARED_BYTES": _SHARED_BYTES, "ALIGNED": problem.rows_aligned, **flags.defines()}
    kernel = cuda_kernel("cholesky_pair", "cholesky/pair.cu", **defines)
    launch = Launch(kernel, 2 * problem.batch, 512, _SHARED_BYTES, {**flags.arguments(), "n": problem.n})
    return Plan("pair", (launch,), *flags.layouts(problem))
