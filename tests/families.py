"""Plans of every kernel family, for the race tests. As a script, it runs one engine's under compute-sanitizer."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from fastchol.dispatch import ENGINES, is_installed
from fastchol.engines.base import Problem
from fastchol.runtime.compiler import BuildError, CudaKernel
from fastchol.runtime.device import open_device
from fastchol.runtime.executor import Executor
from matrices import dense, rbf, residual

# The CUDA engine also counts as four more engines: its large route, with the mma.sync product that a B200 uses, in
# float64, and with the plans for a card of one multiprocessor, on which two matrices are many.
CUDA_VARIANTS = {"panels": {}, "crowded": {}, "portable": {"portable": True}, "float64": {"dtype": "float64"}}

# In these a block factors many tiles. Racecheck notes a warp's barrier when the warp leaves it, so in a long run it
# sees some write before a slow warp's barrier, and reports a race across that. So it gets builds in which the same
# warps meet twice at each barrier: see ptx/barriers.cuh.
JOINED, RESIDENT = (512, {"family": "dataflow", "express": 1}), (512, {"family": "dataflow", "resident": 1})
ABREAST = {"family": "dataflow", "tall": 1, "abreast": 1, "band": 2}

# (n, options) by engine: small, and mostly ragged. Fast precision starts at n = 512.
SANITIZED = {
    "cuda": [
        (7, {"family": "threads"}),
        *((n, {"family": "registers"}) for n in (11, 32)),
        *((n, {"family": "block"}) for n in (64, 127)),
        (60, {"family": "warp"}),
        (163, {"family": "wide"}),
        *((n, {"family": "pair"}) for n in (163, 256)),
        JOINED,
        (257, {"family": "dataflow", "express": 1}),
        (516, {"family": "dataflow", "express": 1, "tall": 1}),
        (772, {**ABREAST, "express": 1}),
        (515, {"family": "dataflow", "express": 0, "tall": 0, "group": 1}),
    ],
    "crowded": [*((n, {"family": "block"}) for n in (64, 127)), RESIDENT],
    "panels": [(n, {"family": "panels", "width": 256, "fitted": 0, "tall": 1}) for n in (516, 387)],
    "portable": [
        (516, {"family": "dataflow", "express": 1, "tall": 1}),
        (515, {"family": "dataflow", "express": 0, "tall": 0}),
    ],
    "float64": [
        *((n, {"family": name}) for n, name in ((7, "threads"), (31, "registers"), (100, "block"))),
        (260, {"family": "dataflow", "express": 1}),
        (259, {"family": "dataflow", "express": 0}),
    ],
    "triton": [
        (7, {"family": "registers"}),
        (131, {"family": "blocked", "width": 64}),
        (516, {"family": "panels", "width": 256, "tall": 1}),
        (259, {"family": "panels", "width": 128}),
    ],
    "cute": [(516, {"family": "panels", "width": 256, "tall": 1}), (259, {"family": "panels", "width": 128})],
    "mathdx": [(17, {"family": "block"}), (131, {"family": "block"}), (131, {"family": "tiled"})],
}


def built_plan(engine, batch, n, options, precision="fast", **switches):
    """Skips the test where the engine cannot run. The `switches` are further macros for the CUDA kernels."""
    card, problem = open_device(0).card, Problem(batch, n, precision=precision, **CUDA_VARIANTS.get(engine, {}))
    card = replace(card, multiprocessors=1) if engine == "crowded" else card
    engine = "cuda" if engine in CUDA_VARIANTS else engine
    too_old = options["family"] in ("panels", "pair") and card.capability < (9, 0)
    not_hopper = (engine, options["family"]) == ("cuda", "panels") and card.capability != (9, 0)
    if too_old or not_hopper or not ENGINES[engine].candidates(problem, card):
        pytest.skip(f"{engine} {options['family']} does not serve this card")
    plan = ENGINES[engine].plan(problem, card, options)
    plan = replace(plan, launches=tuple(with_switches(step, switches) for step in plan.launches))
    try:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda kernel: kernel.build(card.architecture), {step.kernel for step in plan.launches}))
    except BuildError:
        if is_installed(engine):
            raise
        pytest.skip(f"needs fastchol[{engine}]")
    return plan


def factor_on_gpu(plan, data):
    return Executor(open_device(0), plan)(data.cuda())


def with_switches(step, switches):
    if not isinstance(step.kernel, CudaKernel):
        return step
    return replace(step, kernel=replace(step.kernel, defines=(*step.kernel.defines, *switches.items())))


def sanitized_plan(engine, n, options, tool):
    twice = tool == "racecheck" and (n, options) in (JOINED, RESIDENT)
    return built_plan(engine, 2, n, options, **{"MEETINGS": 2} if twice else {})


if __name__ == "__main__":
    for n, options in SANITIZED[sys.argv[1]]:
        data = torch.cat([dense(1, n), rbf(1, n)])
        executor = Executor(open_device(0), sanitized_plan(sys.argv[1], n, options, sys.argv[2]))
        assert residual(data, executor(data.to("cuda", getattr(torch, executor.plan.inputs[0].dtype))).cpu()) < 5e-4
    print("all factored")
