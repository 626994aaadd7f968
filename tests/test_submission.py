"""The committed submission.py meets the server's conditions."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bundle

SUBMISSION = bundle.ROOT / "submission.py"

STANDALONE_USE = """
import sys
sys.path.insert(0, ".")
sys.modules["fastchol"] = None  # importing the package fails, even where it is installed
import torch
from submission import custom_kernel
print(custom_kernel(torch.tensor([[[4.0, 2.0], [2.0, 10.0]]])).tolist())
"""


def test_is_fresh():
    is_fresh = SUBMISSION.read_bytes() == bundle.bundle(bundle.ROOT / "src").encode()
    assert is_fresh, "run python tools/bundle.py"


def test_has_the_header_and_fits_the_size_limit():
    content = SUBMISSION.read_bytes()
    assert content.splitlines()[:2] == [b"#!POPCORN leaderboard cholesky", b"#!POPCORN gpu B200"]
    assert len(content) <= 1_000_000


def test_is_free_of_the_banned_word():
    assert [line for line in SUBMISSION.read_text(encoding="utf-8").splitlines() if "stream" in line.lower()] == []


def test_is_accepted_by_kernelguard(tmp_path):
    command = shutil.which("kernelguard", path=Path(sys.executable).parent) or shutil.which("kernelguard")
    if not command:
        pytest.skip("kernelguard is not installed")
    answer = subprocess.run(
        [command, "--api-mode"], input=SUBMISSION.read_bytes(), capture_output=True, check=True, cwd=tmp_path
    )
    verdict = json.loads(answer.stdout)
    assert verdict["should_filter"] is False, verdict


def test_factors_with_only_task_beside_it(tmp_path):
    for path in (SUBMISSION, bundle.ROOT / "task.py"):
        shutil.copy(path, tmp_path)
    result = subprocess.run([sys.executable, "-c", STANDALONE_USE], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == [[[2.0, 0.0], [1.0, 3.0]]]
