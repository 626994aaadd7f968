"""What release 0.1 promised to programs and to stored files. Add to these lists; never take from them."""

import dataclasses
import importlib
import inspect
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import chart
import fastchol
import record
from fastchol.dispatch import Routing, find_route
from fastchol.engines.base import Problem
from fastchol.routes.table import read_table
from matrices import H100

HERE = Path(__file__).parent
ROOT = HERE.parents[1]

SIGNATURES = {
    "fastchol.cholesky": "A, *, upper=False, out=None, precision='full'",
    "fastchol.cholesky_ex": "A, *, upper=False, check_errors=False, out=None, precision='full'",
    "fastchol.explain": "A, *, precision='full'",
    "fastchol.release": "",
    "fastchol.dispatch.choose_plan": "problem, card, routing=None",
    "fastchol.dispatch.find_route": "problem, card, routing=None",
    "fastchol.dispatch.can_serve": "problem, card, routing=None",
    "fastchol.dispatch.is_installed": "engine",
    "fastchol.engines.base.Problem": "batch, n, dtype='float32', precision='full', aligned=True, portable=False",
    "fastchol.runtime.plan.Card": "capability, multiprocessors, shared_bytes",
    "fastchol.leaderboard.custom_kernel": "data",
    "fastchol.leaderboard.route_name": "batch, n",
    "submission.custom_kernel": "data",
    "submission.route_name": "batch, n",
    "reference.generate_input": "batch, n, cond, seed, case='dense'",
    "reference.ref_kernel": "data",
    "reference.check_implementation": "data, output",
    "record.load_record": "path",
}
NAMES = {
    "fastchol.dispatch": "ENGINES NoRouteError Problem Card",
    "fastchol.routes.table": "ENGINE_NAMES TableError",
    "fastchol.runtime.compiler": "BuildError",
    "task": "input_t output_t TestSpec TESTS BENCHMARKS",
}
SCHEMA = "fastchol::cholesky_ex(Tensor A, bool upper, str precision) -> (Tensor, Tensor)"
OLD_SECTIONS = (
    "cold_start score validate audit score_full_precision score_portable audit_full_precision audit_unguarded sweeps "
    "gpu_tests"
)
HELP_WORDS = {
    "eval": "test benchmark leaderboard profile audit validate tune engines --submission --shapes --cases --quick "
    "--no-torch --json --engine --routes --output --time-limit",
    "bundle": "--check --source --output --routes",
    "record": f"--output --submission --shapes --quick --skip --only {OLD_SECTIONS}",
    "chart": "--record --section --output score score_full_precision score_portable",
    "sweeps": "--submission --json",
    "timeline": "batch n --precision --output",
    "cute_rates": "sizes --precision",
    "time_api": "",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_released_call_still_binds_the_same_way(name):
    module, _, attribute = name.rpartition(".")
    now = inspect.signature(getattr(importlib.import_module(module), attribute)).parameters
    then = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    for place, old in enumerate(then.values()):
        assert old.default in (old.empty, now[old.name].default)
        if old.kind is old.POSITIONAL_OR_KEYWORD:
            assert (list(now).index(old.name), now[old.name].kind) == (place, old.kind)
    assert all(new.default is not new.empty for new in now.values() if new.name not in then)


@pytest.mark.parametrize("module", NAMES)
def test_the_released_names_are_at_their_paths(module):
    assert set(NAMES[module].split()) <= set(dir(importlib.import_module(module)))


def test_the_op_and_the_results_keep_their_fields():
    assert fastchol.cholesky_ex(torch.eye(2)).L.shape == (2, 2)
    assert str(torch.ops.fastchol.cholesky_ex.default._schema) == SCHEMA
    route = find_route(Problem(4, 32), H100)
    assert [field.name for field in dataclasses.fields(route)][:3] == ["engine", "options", "plan"]


@pytest.mark.parametrize("command", HELP_WORDS)
def test_the_released_modes_and_flags_are_offered(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [command, "--help"])
    with pytest.raises(SystemExit, match="0"):
        importlib.import_module(command).main()
    assert set(HELP_WORDS[command].split()) <= set(re.findall(r"[\w-]+", capsys.readouterr().out))


def test_the_extras_and_the_commands_of_run():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras.keys() >= {"mathdx", "cute", "triton", "dev"}
    usage = subprocess.run([ROOT / "run", "--help"], capture_output=True, text=True, check=True).stdout
    assert all(f"./run {command}" in usage for command in ("eval", "test", "lint"))


EFFECTS = """
import torch, submission as entry
problem = entry.describe_problem(1, 350, torch.float32, entry.ENTRY_PRECISION, True)
routing = entry.current_routing()
print(problem.precision, problem.portable, routing.engine, len(routing.rules))
entry.choose_plan(entry.Problem(1, 8), entry.Card((9, 0), 132, 232448)).launches[0].kernel.build("sm_90a")
"""


def test_the_released_variables_take_effect(tmp_path):
    variables = {"PRECISION": "full", "PORTABLE": "1", "ENGINE": "cuda", "ROUTES": HERE / "routes_1.json"}
    environment = {f"FASTCHOL_{name}": str(value) for name, value in (variables | {"CACHE_DIR": tmp_path}).items()}
    printed = subprocess.check_output(
        [sys.executable, "-c", EFFECTS], cwd=ROOT, env=os.environ | environment, text=True
    )
    assert printed.split() == ["full", "True", "cuda", "5"]
    assert any(tmp_path.iterdir())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("index", "shape"), list(enumerate([(1, 8192), (1, 16384), (1, 32768), (4096, 8), (2, 350)])))
def test_every_rule_of_a_version_1_route_table_applies(index, shape):
    stored = json.loads((HERE / "routes_1.json").read_text())["rules"][index]
    route = find_route(Problem(*shape, precision="fast"), H100, Routing(read_table(HERE / "routes_1.json")))
    assert route.engine == stored["engine"]
    assert stored.get("options", {}).items() <= route.options.items()


def test_a_version_1_record_opens_whole_and_can_be_drawn(tmp_path, capsys):
    path = HERE / "record_1.json"
    assert record.load_record(path) == json.loads(path.read_text())
    assert record.load_record(path).keys() >= set(OLD_SECTIONS.split())
    assert chart.main(["--record", str(path), "--output", str(tmp_path / "chart.svg")]) == 0
    assert "| geometric mean |  | 159 | 2,649 | 16.6× |" in capsys.readouterr().out
    assert record.main(["--output", str(path), "--status"]) == 1
    assert capsys.readouterr().out.count("stale") == len(OLD_SECTIONS.split())


def test_a_version_1_record_keeps_its_sections_when_one_is_added():
    stored = record.load_record(HERE / "record_1.json")
    header = {key: stored[key] for key in ("submission_sha256", "card")}
    header["versions"] = stored["versions"] | {"triton": "3.6.0"}
    kept = record.kept_sections(stored, header, record.Run(ROOT / "submission.py"))
    assert kept == {name: stored[name] for name in OLD_SECTIONS.split()}
