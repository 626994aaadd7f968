"""`python -m fastchol warm` and `info`, and what installing asks of pip."""

import sys
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import fastchol
from fastchol.__main__ import main
from fastchol.runtime.compiler import BuildError, CudaKernel
from fastchol.tuning import warm
from matrices import H100


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTCHOL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(warm, "card_at_hand", lambda: H100)
    return tmp_path / "cache"


@pytest.mark.parametrize("precision", ["full", "fast"])
def test_the_ordinary_shapes_cover_a_loop_over_sizes(precision):
    loop = [(batch, n) for n in (*range(1, 150), 257, 383, 400, 1000, 4096) for batch in (1, 200)]
    needed, built = (warm.kernels_for(each, "float32", precision, H100) for each in (loop, warm.ORDINARY_SHAPES))
    assert needed <= built


def test_warm_fills_the_cache_and_shows_its_progress(cache, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["warm", "--shapes", "9x2"]) == 0
    count, printed = len(list(cache.iterdir())), capsys.readouterr()
    assert f"{count} of {count} kernels for sm_90a" in printed.out and printed.err.endswith(f"#] {count}/{count}\n")
    monkeypatch.setattr(CudaKernel, "compile_with_log", None)
    assert main(["warm", "--shapes", "9x2"]) == 0
    assert main(["info"]) == 0 and f"{cache}, {count} kernels" in capsys.readouterr().out


def test_warm_names_what_went_wrong(cache, monkeypatch, capsys):
    def refuse(*_):
        raise BuildError("no compiler")

    monkeypatch.setattr(CudaKernel, "compile_with_log", refuse)
    assert main(["warm", "--shapes", "2"]) == 1 and "no compiler" in capsys.readouterr().err
    cache.rmdir()
    cache.write_text("a file in the folder's place")
    assert main(["warm"]) == 2 and "cannot write to" in capsys.readouterr().err


def test_info_reports_a_broken_table_and_goes_on(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FASTCHOL_ROUTES", str(tmp_path / "absent.json"))
    assert main(["info"]) == 0
    lines = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    assert lines["fastchol"].strip() == fastchol.__version__ and torch.__version__ in lines["torch"]
    assert "absent.json" in lines["routes"] and "cuda" in lines["engines"] and "cache" in lines


def test_no_requirement_stands_against_a_torch_from_2_11_on():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    asked = map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["triton"]])
    installed = {
        "torch": ["2.11.0+cu126", "2.11.0a0+nv26.2", "2.14.1", "3.0"],
        "cuda-bindings": ["12.9.4", "13.5.1", "14.0"],
        "triton": ["3.6.0", "3.8.0", "4.0"],
    }
    assert all(each.specifier.contains(version, prereleases=True) for each in asked for version in installed[each.name])
    assert "<" not in project["requires-python"]
