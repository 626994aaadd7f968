"""The `cholesky` leaderboard problem: its types, its 17 tests and its 15 ranked benchmarks."""

from collections.abc import Callable
from typing import NotRequired, TypeAlias, TypedDict

import torch

input_t: TypeAlias = torch.Tensor  # float32 (batch, n, n), symmetric positive definite
output_t: TypeAlias = torch.Tensor  # the lower factors, with the input's shape, dtype and device
Kernel: TypeAlias = Callable[[input_t], output_t]
Shape: TypeAlias = tuple[int, int]  # batch, n


class TestSpec(TypedDict):
    """The arguments of `reference.generate_input`. Without `case` the family is dense."""

    batch: int
    n: int
    cond: int
    seed: int
    case: NotRequired[str]


TESTS: list[TestSpec] = [
    TestSpec(batch=16, n=32, cond=2, seed=53124),
    TestSpec(batch=16, n=64, cond=2, seed=53125),
    TestSpec(batch=16, n=128, cond=2, seed=3321),
    TestSpec(batch=8, n=256, cond=2, seed=94010),
    TestSpec(batch=4, n=512, cond=2, seed=32523),
    TestSpec(batch=2, n=1024, cond=2, seed=4327),
    TestSpec(batch=1, n=2048, cond=2, seed=224466),
    TestSpec(batch=8, n=128, cond=5, seed=1200, case="spectrum"),
    TestSpec(batch=32, n=32, cond=5, seed=1202, case="spectrum"),
    TestSpec(batch=16, n=64, cond=5, seed=1204, case="spectrum"),
    TestSpec(batch=8, n=128, cond=5, seed=1201, case="diagonal"),
    TestSpec(batch=32, n=32, cond=5, seed=1203, case="diagonal"),
    TestSpec(batch=16, n=64, cond=5, seed=1205, case="diagonal"),
    TestSpec(batch=4, n=256, cond=4, seed=32524, case="lowrank"),
    TestSpec(batch=2, n=1024, cond=4, seed=4330, case="lowrank"),
    TestSpec(batch=4, n=512, cond=4, seed=32525, case="rowscale"),
    TestSpec(batch=4, n=512, cond=1, seed=32526, case="tridiagonal"),
]

BENCHMARKS: list[TestSpec] = [
    TestSpec(batch=4096, n=32, cond=2, seed=41032),
    TestSpec(batch=1024, n=64, cond=2, seed=41064),
    TestSpec(batch=256, n=128, cond=2, seed=41128),
    TestSpec(batch=64, n=256, cond=2, seed=41256),
    TestSpec(batch=16, n=512, cond=2, seed=41512),
    TestSpec(batch=640, n=512, cond=2, seed=510512),
    TestSpec(batch=4, n=1024, cond=2, seed=42024),
    TestSpec(batch=60, n=1024, cond=2, seed=511024),
    TestSpec(batch=2, n=2048, cond=2, seed=44048),
    TestSpec(batch=8, n=2048, cond=2, seed=512048),
    TestSpec(batch=1, n=4096, cond=2, seed=48096),
    TestSpec(batch=2, n=4096, cond=2, seed=514096),
    TestSpec(batch=1, n=8192, cond=2, seed=48192),
    TestSpec(batch=1, n=16384, cond=2, seed=48284),
    TestSpec(batch=1, n=32768, cond=2, seed=48368),
]
