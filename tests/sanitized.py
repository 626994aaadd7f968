"""Runs each kernel family at small and ragged sizes, for compute-sanitizer to watch."""

import torch

from fastchol.engines.base import Problem
from fastchol.engines.cuda.plans import Dataflow, block_plan, registers_plan
from fastchol.runtime.device import open_device
from fastchol.runtime.executor import Executor
from matrices import dense, rbf, residual

device = open_device(0)
plans = [(n, registers_plan(Problem(2, n), device.card)) for n in (7, 32)] + [
    (n, block_plan(Problem(2, n), device.card)) for n in (64, 127)
]
for n, fast, express in ((300, True, True), (257, False, True), (260, True, False)):
    plans.append((n, Dataflow(Problem(2, n), device.card, fast, express=express).plan()))
for n, plan in plans:
    data = torch.cat([dense(1, n), rbf(1, n)])
    assert residual(data, Executor(device, plan)(data.cuda()).cpu()) < 5e-4
print("all factored")
