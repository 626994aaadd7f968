"""Every specialisation that the CUDA engine can ask for compiles, and without spills where speed is promised."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastchol.engines.base import Problem
from fastchol.engines.cuda.cholesky.dataflow import Dataflow, dataflow_from
from fastchol.engines.cuda.engine import CudaEngine
from fastchol.runtime.plan import Card
from matrices import A100, B200, H100


def kernels_for(card):
    engine, launches = CudaEngine(), []
    for aligned in (True, False):
        for n in (8, 16, 32, 48, 64, 80, 96, 112, 128, 256, 1024):
            problem = Problem(1, n, precision="fast", aligned=aligned)
            choices = engine.candidates(problem, card)
            if n > 128:
                kinds = [{"fast": 0}, {"fast": 1, "tall": 0}, {"fast": 1, "tall": 1}]
                choices = [{"family": "dataflow", "express": e, **kind} for kind in kinds for e in (0, 1)]
            if n > 256:
                launches += [dataflow_from(problem, card, options).launch((0, 2)) for options in choices]
            launches += [launch for options in choices for launch in engine.plan(problem, card, options).launches]
    assert all(launch.shared_bytes <= card.shared_bytes for launch in launches)
    return list({launch.kernel for launch in launches})


@pytest.mark.parametrize("card", [A100, H100, B200], ids=lambda card: card.architecture)
def test_every_kernel_compiles(card):
    kernels = kernels_for(card)
    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda kernel: kernel.compile_with_log(card.architecture, "--ptxas-options=-v"), kernels)
    for kernel, (cubin, log) in zip(kernels, results, strict=True):
        assert cubin.startswith(b"\x7fELF")
        assert "Performance Loss" not in log, (kernel, log)
        if card is not A100:
            assert re.findall(r"(\d+) bytes spill", log) == ["0", "0"], (kernel, log)
            # With fewer at launch, the workers would wait for ever for the registers that they ask for.
            assert kernel.file != "cholesky/dataflow.cu" or "Used 168 registers" in log


@pytest.mark.parametrize("n", [127, 1024, 1023])
def test_cards_with_99_kb_of_shared_memory_are_served(n):
    card, problem = Card((8, 9), 128, 101376), Problem(1, n, precision="fast")
    for options in CudaEngine().candidates(problem, card):
        for launch in CudaEngine().plan(problem, card, options).launches:
            assert launch.shared_bytes <= card.shared_bytes
            assert dict(launch.kernel.defines).get("STAGES", 2) >= 2


def test_debug_builds_compile():
    launch = Dataflow(Problem(1, 512), H100, express=True, stamps=True, debug=(("DELAYS", 1),)).launch()
    assert launch.kernel.build("sm_90a").startswith(b"\x7fELF")
