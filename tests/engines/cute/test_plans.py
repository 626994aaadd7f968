"""The CuTe engine without a GPU: its tiles, its plans, and what the DSL makes of its kernels."""

import itertools
import math
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bundle
from cubins import inspect_cubin
from fastchol.dispatch import Routing, find_route
from fastchol.engines.base import Problem
from fastchol.engines.cute.engine import CuteEngine, CuteKernel
from fastchol.engines.cute.tiling import CuteTiling
from fastchol.runtime.compiler import BuildError
from matrices import A100, B200, H100

needs_dsl = pytest.mark.skipif(find_spec("cutlass") is None, reason="needs nvidia-cutlass-dsl")
quick = settings(max_examples=60, derandomize=True, deadline=None)


def updates_of(plan):
    return [launch for launch in plan.launches if isinstance(launch.kernel, CuteKernel)]


@quick
@given(st.sampled_from([1, 2]), st.integers(1, 9000), st.integers(0, 9000))
def test_tiles_are_exactly_those_that_reach_the_lower_trapezoid(parts, columns, below):
    tiling, rows = CuteTiling(parts), columns + below
    down, across = math.ceil(rows / tiling.ROWS), math.ceil(columns / tiling.columns)
    lower = [(r, c) for r in range(down) for c in range(across) if c * tiling.columns < (r + 1) * tiling.ROWS]
    assert [tiling.locate(index, across, min, math.isqrt) for index in range(tiling.count(rows, columns))] == lower


@quick
@given(
    st.sampled_from([H100, B200]),
    st.sampled_from(["fast", "full"]),
    st.integers(1, 70),
    st.integers(129, 3000) | st.integers(8192, 40000),
)
def test_plans_cover_the_columns_and_fit_the_card(card, precision, batch, n):
    problem = Problem(batch, n, precision=precision)
    for options in CuteEngine().candidates(problem, card):
        plan = CuteEngine().plan(problem, card, options)
        updates = updates_of(plan)
        panels = [(launch.arguments["first"], launch.arguments["end"]) for launch in updates]
        assert panels[-1][1] == n
        assert all(left[1] == right[0] for left, right in itertools.pairwise(panels))
        assert all(first % 128 == 0 < end - first <= options["width"] for first, end in panels)
        for launch in updates:
            assert launch.kernel.parts == 2 or precision == "fast"
            assert launch.blocks % 2 == 0 < launch.blocks <= card.multiprocessors
            assert launch.threads <= 1024 and launch.shared_bytes <= card.shared_bytes
            maps = launch.arguments["maps"].offset
            assert maps % 128 == 0 and maps + 128 * launch.blocks <= plan.workspace_bytes


def test_fitted_widths_leave_fewer_blocks_idle():
    def busy_share(**options):
        plan = CuteEngine().plan(Problem(1, 32768, precision="fast"), H100, {"family": "panels", "fast": 1, **options})
        work = [(launch.arguments["first"], launch.arguments["per_matrix"] / 66) for launch in updates_of(plan)]
        return sum(depth * waves for depth, waves in work) / sum(depth * math.ceil(waves) for depth, waves in work)

    assert 1 - busy_share(width=2048, fitted=1) < (1 - busy_share(width=2048)) / 2


@pytest.mark.parametrize(
    ("problem", "card"),
    [
        (Problem(1, 128), H100),
        (Problem(1, 4096, "float64"), H100),
        (Problem(1, 4096, portable=True), H100),
        (Problem(1, 4096), A100),
    ],
)
def test_offers_nothing_outside_its_range(problem, card):
    assert CuteEngine().candidates(problem, card) == []


@pytest.mark.parametrize("change", [{"family": "dataflow"}, {"width": 0}, {"width": 200}, {"width": "wide"}])
def test_refuses_bad_options(change):
    with pytest.raises(ValueError, match=f"option {next(iter(change))!r} must be"):
        CuteEngine().plan(Problem(1, 4096), H100, {"family": "panels", "width": 1024, **change})


@pytest.mark.parametrize("precision", ["fast", "full"])
@pytest.mark.parametrize("n", [1024, 8192, 16384, 32768])
def test_is_opt_in_on_blackwell(precision, n):
    problem = Problem(1, n, precision=precision)
    assert find_route(problem, B200, Routing()).engine != "cute"
    assert updates_of(find_route(problem, B200, Routing(engine="cute")).plan)


def test_a_missing_dsl_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setenv("FASTCHOL_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "cutlass", None)
    with pytest.raises(BuildError, match=r"fastchol\[cute\]"):
        CuteKernel(1, True).build("sm_90a")


def test_another_architecture_is_refused():
    with pytest.raises(BuildError, match="not sm_80"):
        CuteKernel(1, True).build("sm_80")


@needs_dsl
@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize(
    ("card", "instructions"),
    # What wgmma assembles to; and tcgen05.mma, tcgen05.commit and tcgen05.ld.
    [(H100, ["HGMMA"]), (B200, ["UTCHMMA", "UTCBAR", "LDTM"])],
    ids=["wgmma", "tcgen05"],
)
def test_compiles_to_the_cards_own_instructions_within_its_limits(card, instructions, parts, aligned, tmp_path):
    kernel, path = CuteKernel(parts, aligned), tmp_path / "update.cubin"
    path.write_bytes(kernel.build(card.architecture))
    code = inspect_cubin(path, "-sass")
    assert f"Function : {kernel.entry}\n" in code
    assert all(name in code for name in (*instructions, "UTMALDG.5D.MULTICAST", "USETMAXREG"))
    assert code.count(instructions[0]) >= (4 if parts == 1 else 12)
    usage = {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", inspect_cubin(path, "-res-usage"))}
    assert usage["REG"] == 168, "the warpgroups trade 232 + 232 + 40 registers among themselves"
    assert usage["REG"] * CuteTiling.THREADS <= 65536
    assert usage["SHARED"] + CuteTiling.SHARED_BYTES <= card.shared_bytes
    assert usage["STACK"] <= 16, "spills"
    assert "EIATTR_CTA_PER_CLUSTER" in inspect_cubin(path, "-elf")


BUILD_FROM_THE_BUNDLE = """
import sys
sys.modules["fastchol"] = None
import submission
assert "cutlass" not in sys.modules
sys.stdout.buffer.write(submission.CuteKernel(1, True).build("sm_100a"))
"""


@needs_dsl
def test_the_bundle_compiles_it_and_then_the_cache_needs_no_dsl(monkeypatch, tmp_path):
    monkeypatch.setenv("FASTCHOL_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "submission.py").write_text(bundle.bundle(bundle.ROOT / "src"), encoding="utf-8")
    result = subprocess.run([sys.executable, "-c", BUILD_FROM_THE_BUNDLE], capture_output=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr.decode()
    assert result.stdout.startswith(b"\x7fELF")
    monkeypatch.setitem(sys.modules, "cutlass", None)
    assert CuteKernel(1, True).build("sm_100a") == result.stdout
