"""Dispatch: every problem has a route, every launch fits its card, and engines cost nothing until they are built."""

import inspect
import json
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bundle
from fastchol import dispatch
from fastchol.dispatch import ENGINES, NoRouteError, Routing, can_serve, choose_plan, find_route, shipped_rules
from fastchol.engines.base import Problem
from fastchol.routes.table import ENGINE_NAMES, Rule, TableError
from fastchol.runtime.plan import Address, Buffer, Card
from matrices import A100, B200, H100
from task import BENCHMARKS

T4 = Card((7, 5), 40, 65536)
RTX_4090 = Card((8, 9), 128, 101376)
B200_BYTES = 180 << 30
COMPILERS = ("triton", "numba", "nvmath", "cutlass")


def spread(highest):
    """Integers up to `highest`, with every order of magnitude as likely as the next."""
    return st.integers(0, highest.bit_length() - 1).flatmap(
        lambda bits: st.integers(1 << bits, min(highest, 2 << bits))
    )


@st.composite
def problems(draw, dtypes=("float32",)):
    """Any whose input and output fit a B200."""
    n = draw(spread(1 << 17))
    batch = draw(spread(min(dispatch.LARGEST_BATCH, B200_BYTES // (8 * n * n))))
    precision, dtype = draw(st.sampled_from(["fast", "full"])), draw(st.sampled_from(dtypes))
    return Problem(batch, n, dtype, precision, draw(st.booleans()), draw(st.booleans()))


def assert_fits(plan, card):
    assert plan.launches
    for step in plan.launches:
        assert 1 <= step.blocks < 1 << 31
        assert 1 <= step.threads <= 1024
        assert 0 <= step.shared_bytes <= card.shared_bytes
        for argument in step.arguments.values():
            if isinstance(argument, Address) and argument.buffer is Buffer.WORKSPACE:
                assert 0 <= argument.offset <= plan.workspace_bytes


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("FASTCHOL_ROUTES", "FASTCHOL_ENGINE"):
        monkeypatch.delenv(name, raising=False)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(problems(), st.sampled_from([A100, H100, B200, RTX_4090]))
def test_every_float32_problem_has_a_plan_that_fits(problem, card):
    assert can_serve(problem, card)
    assert_fits(choose_plan(problem, card), card)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(problems(("float32", "float64")))
def test_every_candidate_of_every_engine_fits_a_b200(problem):
    for engine in ENGINES.values():
        for options in engine.candidates(problem, B200):
            assert_fits(engine.plan(problem, B200, options), B200)


@settings(derandomize=True, deadline=None)
@given(problems())
def test_a_b200_runs_what_a_portable_h100_runs(problem):
    blackwell = find_route(problem, B200)
    hopper = find_route(replace(problem, portable=True), replace(B200, capability=(9, 0)))
    assert blackwell.engine == hopper.engine != "cute"
    assert (blackwell.options, blackwell.plan.name) == (hopper.options, hopper.plan.name)


def test_no_shipped_rule_is_special_to_a_ranked_shape():
    assert {rule.architecture for rule in shipped_rules()} == {"sm_90", "sm_100"}
    for rule in shipped_rules():
        assert all(high is None or high >= 1.5 * low for low, high in (rule.batch, rule.n)), rule


@pytest.mark.parametrize("card", [H100, B200])
def test_shipped_options_are_ones_that_their_engine_takes(card):
    for rule in shipped_rules():
        for spec in BENCHMARKS:
            problem = Problem(spec["batch"], spec["n"], precision=rule.precision or "fast")
            facts = (dispatch.table_architecture(problem, card), "float32", problem.precision, problem.batch, problem.n)
            if rule.covers(*facts):
                assert find_route(problem, card, Routing((rule,))).engine == rule.engine


def test_the_defaults():
    assert tuple(sorted(ENGINES)) == tuple(sorted(ENGINE_NAMES))
    assert find_route(Problem(9, 50), A100).engine == "cuda"
    assert find_route(Problem(9, 50, "float64"), H100).engine == "cuda"
    assert find_route(Problem(9, 50), T4).engine == "triton"


@pytest.mark.parametrize("problem", [Problem(2, 8, "float16"), Problem(0, 8), Problem(1, dispatch.LARGEST_N + 1)])
def test_what_nobody_serves(problem):
    assert not can_serve(problem, H100)
    with pytest.raises((NoRouteError, ValueError), match=f"n = {problem.n}"):
        choose_plan(problem, H100)


def test_the_first_rule_that_holds_wins():
    rules = (
        Rule("mathdx", {"family": "tiled"}, "sm_100", precision="fast", batch=(2, 4), n=(100, 200)),
        Rule("mathdx", n=(100, None)),
    )

    def name(batch, n, card, precision="fast", portable=False):
        return choose_plan(Problem(batch, n, precision=precision, portable=portable), card, Routing(rules)).name

    assert name(2, 100, B200) == name(4, 100, H100, portable=True) == "mathdx/tiled"
    assert name(5, 100, B200) == name(2, 100, H100) == name(2, 100, B200, "full") == "mathdx/block"
    assert name(2, 100, A100, portable=True) == "mathdx/block"
    assert not name(2, 99, B200).startswith("mathdx")


def test_a_rule_that_its_engine_cannot_serve_is_passed_over():
    large = Problem(1, 16384)
    assert find_route(large, A100, Routing((Rule("mathdx"), Rule("cute")))).engine == "cuda"
    with pytest.warns(UserWarning, match="passing over the rule for mathdx"):
        assert find_route(Problem(1, 999), A100, Routing((Rule("mathdx", {"family": "block"}),))).engine == "cuda"


def test_only_a_shipped_rule_gives_way_when_its_engine_is_missing(monkeypatch):
    monkeypatch.setattr(dispatch, "shipped_rules", lambda: (Rule("mathdx"),))
    monkeypatch.setattr(dispatch, "is_installed", lambda engine: True)
    assert find_route(Problem(4, 64), H100).engine == "mathdx"
    monkeypatch.setattr(dispatch, "is_installed", lambda engine: engine == "cuda")
    assert find_route(Problem(4, 64), H100).engine == "cuda"
    assert find_route(Problem(4, 64), H100, Routing((Rule("mathdx"),))).engine == "mathdx"


def test_the_environment_picks_a_table_or_forces_an_engine(monkeypatch, tmp_path):
    (tmp_path / "t.json").write_text(json.dumps({"format_version": 1, "rules": [{"engine": "triton"}]}))
    monkeypatch.setenv("FASTCHOL_ROUTES", str(tmp_path / "t.json"))
    assert find_route(Problem(4, 64), H100).engine == "triton"
    monkeypatch.setenv("FASTCHOL_ENGINE", "MathDx")
    assert find_route(Problem(4, 64), H100).engine == "mathdx"
    with pytest.raises(NoRouteError, match="the mathdx engine does not factor"):
        choose_plan(Problem(1, 16384), H100)
    monkeypatch.setenv("FASTCHOL_ENGINE", "magma")
    with pytest.raises(ValueError, match="unknown engine 'magma': expected one of cuda"):
        choose_plan(Problem(4, 64), H100)
    monkeypatch.setenv("FASTCHOL_ROUTES", str(tmp_path / "absent.json"))
    with pytest.raises(TableError, match=r"absent\.json"):
        choose_plan(Problem(4, 64), H100)


WITHOUT_COMPILERS = f"""
import runpy, sys
entry = runpy.run_path("entry.py")
import fastchol.dispatch
card = entry["Card"]((9, 0), 132, 232448)
for n in (32, 512, 32768):
    entry["choose_plan"](entry["Problem"](1, n), card)
print([name for name in {COMPILERS} if name in sys.modules])
sys.modules.update(dict.fromkeys({COMPILERS}))  # importing any of them now fails
for engine in ("triton", "mathdx", "cute"):
    try:
        for step in entry["choose_plan"](entry["Problem"](1, 300), card, entry["Routing"](engine=engine)).launches:
            step.kernel.build(card.architecture)
    except entry["BuildError"] as error:
        print(f"fastchol[{{engine}}]" in str(error))
"""


def test_engines_load_lazily_and_a_missing_one_names_its_extra(monkeypatch, tmp_path):
    (tmp_path / "entry.py").write_text(bundle.bundle(bundle.ROOT / "src"), encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(bundle.ROOT / "src"))
    monkeypatch.setenv("FASTCHOL_CACHE_DIR", str(tmp_path / "cache"))
    result = subprocess.run([sys.executable, "-c", WITHOUT_COMPILERS], capture_output=True, text=True, cwd=tmp_path)
    assert result.stdout.split() == ["[]", "True", "True", "True"], result.stderr


@pytest.mark.parametrize(
    ("engine", "family", "key", "value"),
    [
        *(("cuda", "dataflow", *option) for option in [("expres", 0), ("fast", "0"), ("band", 1 << 32), ("group", 0)]),
        ("cuda", "block", "band", 1),
        ("triton", "panels", "fitted", 2),
        ("triton", "blocked", "tall", 1),
        ("cute", "panels", "width", 1 << 40),
        ("mathdx", "tiled", "width", 64),
    ],
)
def test_a_bad_option_is_named_and_its_rule_passed_over(engine, family, key, value):
    problem = Problem(2, 100 if family == "block" else 1024, precision="fast")
    with pytest.warns(UserWarning, match=f"passing over the rule for {engine} .*: .*option '{key}'"):
        route = find_route(problem, H100, Routing((Rule(engine, {"family": family, key: value}),)))
    assert route == find_route(problem, H100)


RELEASED_DATAFLOW = {"fast": 1, "group": 640, "band": 5, "tall": 1, "express": 0}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("engine", "n", "options"),
    [
        ("cuda", 32, {"family": "registers"}),
        ("cuda", 128, {"family": "block"}),
        ("cuda", 4096, {"family": "dataflow", **RELEASED_DATAFLOW}),
        ("triton", 32, {"family": "registers"}),
        ("triton", 512, {"family": "blocked", "width": 128}),
        ("triton", 16384, {"family": "panels", **RELEASED_DATAFLOW, "width": 2048, "fitted": 0}),
        ("cute", 512, {"family": "panels", **RELEASED_DATAFLOW, "width": 128}),
        ("cute", 16384, {"family": "panels", **RELEASED_DATAFLOW, "width": 8192, "fitted": 1}),
        ("mathdx", 128, {"family": "block"}),
        ("mathdx", 128, {"family": "tiled"}),
    ],
)
def test_every_kind_of_options_that_the_first_tuner_wrote_is_taken(engine, n, options):
    route = find_route(Problem(1, n, precision="fast"), H100, Routing((Rule(engine, options),)))
    assert (route.engine, route.options) == (engine, options)


def test_a_rule_holds_for_one_operation(monkeypatch):
    monkeypatch.setitem(dispatch.OPERATIONS, "other", {name: ENGINES[name] for name in ("cuda", "triton")})

    def engines(rule):
        return [
            find_route(Problem(4, 64, operation=name), H100, Routing((rule,))).engine for name in ("cholesky", "other")
        ]

    assert engines(Rule("triton")) == ["triton", "cuda"]
    assert engines(Rule("triton", operation="other")) == ["cuda", "triton"]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_forced_engine_leaves_alone_the_operations_that_it_lacks(engine):
    assert choose_plan(Problem(4, 64, operation="info"), T4, Routing(engine=engine)).name == "info"


def test_an_unknown_operation_is_named(monkeypatch, tmp_path):
    with pytest.raises(ValueError, match="unknown operation 'qr': expected one of cholesky, info"):
        find_route(Problem(4, 64, operation="qr"), H100)
    (tmp_path / "t.json").write_text('{"format_version": 1, "rules": [{"engine": "cuda", "operation": "qr"}]}')
    monkeypatch.setenv("FASTCHOL_ROUTES", str(tmp_path / "t.json"))
    with pytest.raises(TableError, match="rule 1: operation must be one of cholesky, info"):
        find_route(Problem(4, 64), H100)


@pytest.mark.parametrize("n", [8, 600, 16384])
def test_tritons_launches_name_their_functions_parameters(n):
    for step in choose_plan(Problem(1, n), H100, Routing(engine="triton")).launches:
        if hasattr(step.kernel, "function"):
            names = [name for name in inspect.signature(step.kernel.function).parameters if name.islower()]
            assert list(step.arguments) == [*names, "scratch", "profile"]
