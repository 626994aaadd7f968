"""No command writes over a file that it uses, and none finds out after its run that it cannot write."""

import importlib
import os
import sys
from pathlib import Path

import pytest

import eval as harness
from fastchol.tuning import outputs

both_checks = pytest.mark.parametrize("check", [harness.check_outputs, outputs.check_outputs], ids=["eval", "package"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.svg").write_text("precious")
    Path("sub").mkdir()
    os.link("mine.svg", "hard")
    for name, target in {"soft": "mine.svg", "here": ".", "loop": "loop", "dangling": "absent/file"}.items():
        Path(name).symlink_to(target)
    before = set(tmp_path.iterdir())
    yield
    assert Path("mine.svg").read_text() == "precious"
    assert set(tmp_path.iterdir()) == before


@both_checks
@pytest.mark.parametrize("name", ["mine.svg", "sub/../mine.svg", "here/mine.svg", "soft", "hard"])
def test_an_input_is_known_under_any_name(check, name):
    for output, used in ((Path(name), Path("mine.svg").absolute()), (Path("mine.svg"), Path(name))):
        with pytest.raises(ValueError, match="would overwrite"):
            check([output], [Path("absent"), used])


@both_checks
def test_two_outputs_cannot_share_a_new_file(check):
    with pytest.raises(ValueError, match="would overwrite"):
        check([Path("new"), Path("here/new")], [])


@both_checks
@pytest.mark.parametrize("name", ["sub", "absent/file", "mine.svg/file", "loop", "dangling", "x" * 300, "/proc/new"])
def test_an_unwritable_output_is_refused(check, name):
    with pytest.raises(ValueError, match=r"cannot write|existing folder"):
        check([Path(name)], [])


@both_checks
def test_good_outputs_are_left_as_they_were(check):
    check([Path("new"), Path("mine.svg"), Path(os.devnull)], [Path("other")])


def test_replacing_a_file_follows_a_link():
    Path("sub/link").symlink_to("table")
    outputs.replace_text(Path("sub/link"), "new")
    assert Path("sub/link").is_symlink() and Path("sub/table").read_text() == "new"


@pytest.mark.parametrize(
    "line",
    [
        "eval --cases mine.svg --json hard",
        "eval test mine.svg --json soft",
        "eval --submission mine.svg --json mine.svg",
        "eval tune --cases mine.svg --output mine.svg",
        "eval tune --routes mine.svg --output soft",
        "eval tune --json routes.json",
        "eval --json table",
        "fastchol.__main__ tune --output table",
        "fastchol.__main__ tune --json routes.json",
        "record --submission mine.svg --output hard",
        "record --baseline mine.svg --output soft",
        "sweeps --submission mine.svg --json hard",
        "compare mine.svg --json soft",
        "chart --record soft --output mine.svg",
    ],
)
def test_every_command_refuses_before_it_starts(line, monkeypatch, capsys):
    monkeypatch.setenv("FASTCHOL_ROUTES", "table")
    module, *arguments = line.split()
    monkeypatch.setattr(sys, "argv", [module, *arguments])
    with pytest.raises(SystemExit, match=r"1|2"):
        sys.exit(importlib.import_module(module).main())
    assert "would overwrite" in capsys.readouterr().err
