"""The emulator refuses the races that it claims to find. Each test plants one in the real kernel."""

from dataclasses import replace

import pytest

from emulator import emulate
from fastchol.engines.base import Problem
from fastchol.engines.cuda.cholesky.dataflow import Dataflow
from matrices import B200, dense


@pytest.mark.parametrize(
    ("file", "line", "complaint", "fast"),
    [
        ("flow/ring.cuh", "fence_async_shared();\n    ring.emptied", "no proxy fence", False),
        ("flow/ring.cuh", "fence_async_shared();\n        if (issues_copies())", "no proxy fence", True),
        ("flow/mailbox.cuh", "mailbox().reports[i].wait(parity() ^ 1);", "nobody waited", False),
    ],
)
def test_a_planted_race_is_refused(file, line, complaint, fast):
    plan = Dataflow(Problem(1, 132), B200, fast=fast).plan()
    launch = plan.launches[0]
    text = launch.kernel.sources[file]
    assert text.count(line) == 1
    sources = {**launch.kernel.sources, file: text.replace(line, line[line.index(";") :])}
    kernel = replace(launch.kernel, sources=sources, defines=(*launch.kernel.defines, ("PLANTED", len(line))))
    with pytest.raises(AssertionError, match=complaint):
        emulate(replace(plan, launches=(replace(launch, kernel=kernel, blocks=1),)), dense(1, 132))
