"""The one convention for tests that need a GPU: the `gpu` marker, on a module, a test or a parameter.

Folders mirror the source, and a file is named after its subject, never after the device. A GPU test that holds
more than about 4 GB, or measures time or free memory, is also marked `alone`. All the others can run side by side:

    pytest -m "gpu and not alone" -n 8 && pytest -m alone
"""

import itertools
import os

import pytest
import torch

WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
if WORKERS > 1:
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start
    torch.set_num_threads(1)


def pytest_collect_file(file_path):
    if file_path.suffix == ".py" and "gpu" in file_path.stem.lower().split("_"):
        raise pytest.UsageError(f"{file_path}: name the file after its subject, and mark its tests with `gpu`")


def pytest_itemcollected(item):
    if item.get_closest_marker("alone"):
        item.add_marker("gpu")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Each worker begins with an equal stretch of the list. The long tests go to the heads of those stretches."""
    if WORKERS > 1:
        long = [item for item in items if item.get_closest_marker("starts_python")]
        total, items[:] = len(items), [item for item in items if item not in long]
        dealt = list(zip(long, itertools.cycle([*range(WORKERS), *reversed(range(WORKERS))])))
        for worker in range(WORKERS):
            head = worker * total // WORKERS
            items[head:head] = [item for item, owner in dealt if owner == worker]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("alone") and WORKERS > 1:
        pytest.skip("needs the GPU to itself: run `pytest -m alone` without -n")


def pytest_runtest_teardown(item):
    """Memory that one worker keeps cached is lost to the others."""
    if WORKERS > 1 and torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()
