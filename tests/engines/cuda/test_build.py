"""Every specialisation that the CUDA engine can ask for compiles, without spills where speed is promised.

../test_cards.py builds for the other cards.
"""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from cubins import inspect_cubin
from fastchol.engines.base import Problem
from fastchol.engines.cuda.cholesky.dataflow import Dataflow, DataflowConfiguration, dataflow_for, dataflow_from
from fastchol.engines.cuda.engine import CudaEngine
from fastchol.engines.panels import PanelsConfiguration
from fastchol.runtime.plan import Card
from matrices import B200, B300, H100
from solve_cases import Case


def kernels_for(card):
    engine, launches = CudaEngine(), []
    for aligned in (True, False):
        for batch, n in (*((1000, n) for n in (8, 16, *range(32, 129, 16))), (1, 128), (1, 256), (1, 1024)):
            problem = Problem(batch, n, precision="fast", aligned=aligned)
            choices = engine.candidates(problem, card)
            if n > 128:
                kinds = [{"fast": 0}, {"fast": 1, "tall": 0}, {"fast": 1, "tall": 1}]
                choices = [{"family": "dataflow", "express": e, **kind} for kind in kinds for e in (0, 1)]
            if n > 256:
                launches += [dataflow_from(problem, card, options).launch((0, 2)) for options in choices]
            launches += [launch for options in choices for launch in engine.plan(problem, card, options).launches]
    assert all(launch.shared_bytes <= card.shared_bytes for launch in launches)
    return list(dict.fromkeys(launch.kernel for launch in launches))


def assert_no_spills(kernels, card):
    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda kernel: kernel.compile_with_log(card.architecture, "--ptxas-options=-v"), kernels)
    for kernel, (cubin, log) in zip(kernels, results, strict=True):
        assert cubin.startswith(b"\x7fELF")
        assert "Performance Loss" not in log, (kernel, log)
        # On Blackwell, panels and tall tasks in tensor memory have a few more constants than registers.
        defines = dict(kernel.defines)
        crowded = card is not H100 and (defines.get("PANELS") or (defines.get("TALL") and defines["TENSOR_MEMORY"]))
        # `wide` spills a few words on Blackwell, and where that buys a second resident block.
        tight = kernel.entry == "cholesky_wide" and (card is not H100 or defines["RESIDENT"] == 2)
        # So does `block` with four strips, for a sixth, and `pair` on Blackwell.
        tight |= defines.get("STRIPS") == 4 or (kernel.entry == "cholesky_pair" and card is not H100)
        # Sums in laps take all but a few registers.
        tight |= kernel.entry == "cholesky_dataflow" and (defines["JOINED"] or not defines["FAST"])
        # Unaligned tall tasks keep a word there across a call.
        tight |= bool(defines.get("TALL")) and not defines["ALIGNED"]
        allowed = 48 if crowded else 32 if tight else 0
        assert max(map(int, re.findall(r"(\d+) bytes stack", log))) <= allowed, (kernel, log)
        # With fewer at launch, the workers would wait for ever for the registers that they ask for.
        assert "flow/roles.cuh" not in kernel.sources or "Used 168 registers" in log


@pytest.mark.parametrize("card", [H100, B200], ids=lambda card: card.architecture)
def test_every_kernel_compiles(card):
    """A build takes seconds, so each card takes every other one, and both take the entry's fast kernels."""

    def is_taken(kernel):
        defines = dict(kernel.defines)
        switches = sum(defines.get(name, 0) for name in ("ALIGNED", "EXPRESS", "PANELS", "TALL", "REDO", "STRIPS"))
        is_ranked = defines.get("ALIGNED") and defines.get("FAST") and not defines["PANELS"]
        return is_ranked or switches % 2 == (card is B200)

    assert_no_spills(list(filter(is_taken, kernels_for(card))), card)


@pytest.mark.parametrize(("card", "sizes"), [(H100, (160, 256)), (B200, (223, 256))], ids=["sm_90a", "sm_100a"])
def test_the_kernels_that_keep_operands_in_shared_memory_compile(card, sizes):
    plans = [CudaEngine().plan(Problem(1, n), card, {"family": family}) for n in sizes for family in ("wide", "pair")]
    plans.append(dataflow_from(Problem(740, 512, precision="fast"), card, {"resident": 1}).plan())
    launches = [plan.launches[0] for plan in plans]
    assert_no_spills([each.kernel for each in launches], card)


def test_the_kernels_with_tiles_abreast_compile():
    plans = [dataflow_from(Problem(batch, 4096, precision="fast"), H100, {}).plan() for batch in (4, 16)]
    kernels = {plan.launches[0].kernel for plan in plans}
    assert len(kernels) == 2 and all(("ABREAST", 1) in kernel.defines for kernel in kernels)
    assert_no_spills(kernels, H100)


def test_a_panel_keeps_its_entries_where_mma_sync_wants_them(tmp_path):
    """Otherwise over 200 moves stand among the 64 products of a tall task's stage."""
    dataflow = dataflow_from(Problem(1, 1024, precision="fast"), B200, {"tall": 1, "express": 1})
    (tmp_path / "panel.cubin").write_bytes(dataflow.launch((0, 2)).kernel.build(B200.architecture))
    runs = inspect_cubin(tmp_path / "panel.cubin", "-sass").split("BRA")
    stage = max(runs, key=lambda run: run.count("LDSM"))
    assert stage.count("HMMA") == 64 and stage.count("MOV") < 16


def test_the_update_between_panels_compiles():
    problems = [Problem(1, n, precision=precision) for n in (32768, 32767) for precision in ("fast", "full")]
    assert_no_spills(
        [CudaEngine().plan(each, H100, {"family": "panels"}).launches[1].kernel for each in problems], H100
    )


@pytest.mark.parametrize("card", [B200, B300], ids=lambda card: card.architecture)
def test_the_tcgen05_kernels_compile(card):
    """Each kind of task on each card. The other choices alternate, and differ between the cards."""
    launches = [Case("solve_triangular", 1, 300, 300).plan(card, tensor_memory=1).launches[-1]]
    kinds = [{"fast": 0}, {"fast": 1, "tall": 0}, {"fast": 1, "tall": 1}, {"fast": 1, "tall": 1}]
    for turn, kind in enumerate(kinds, card is B300):
        problem = Problem(1, 1024, precision="fast", aligned=turn != 1)
        family = PanelsConfiguration() if turn % 4 == 0 else DataflowConfiguration()
        dataflow = dataflow_for(problem, card, family.changed_by({**kind, "express": turn % 2, "tensor_memory": 1}))
        launches.append(dataflow.launch((0, 2) if turn % 4 == 0 else None))
    assert all(
        each.shared_bytes <= card.shared_bytes and ("TENSOR_MEMORY", 1) in each.kernel.defines for each in launches
    )
    assert_no_spills([each.kernel for each in launches], card)


@pytest.mark.parametrize("n", [127, 1024, 1023])
def test_cards_with_99_kb_of_shared_memory_are_served(n):
    card, problem = Card((8, 9), 128, 101376), Problem(1, n, precision="fast")
    for options in CudaEngine().candidates(problem, card):
        for launch in CudaEngine().plan(problem, card, options).launches:
            assert launch.shared_bytes <= card.shared_bytes
            assert dict(launch.kernel.defines).get("STAGES", 2) >= 2


def test_debug_builds_compile():
    launch = Dataflow(Problem(1, 512), H100, express=True, stamps=True, debug=(("DELAYS", 1), ("MEETINGS", 2))).launch()
    assert launch.kernel.build("sm_90a").startswith(b"\x7fELF")
