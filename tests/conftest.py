"""The one convention for tests that need a GPU: the `gpu` marker, on a module, a test or a parameter.

Folders mirror the source, and a file is named after its subject, never after the device.
"""

import pytest
import torch


def pytest_collect_file(file_path):
    if file_path.suffix == ".py" and "gpu" in file_path.stem.lower().split("_"):
        raise pytest.UsageError(f"{file_path}: name the file after its subject, and mark its tests with `gpu`")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
