"""The jobs, shrunk, with the CPU's kernels patched onto the emulator."""

import time_jobs
from emulated_engines import use_emulator
from figures import FIGURES


def test_a_job_is_timed_and_compared_and_one_that_cannot_run_says_so(monkeypatch):
    ran = use_emulator(monkeypatch)
    monkeypatch.setattr("fastchol.api.patch.BACKEND", "CPU")
    monkeypatch.setattr(time_jobs, "DEVICE", "cpu")
    job = time_jobs.JOBS[2]._replace(size=5, rounds=1)
    rows = [time_jobs.measure(job), time_jobs.measure(job._replace(needs="no_such_package"))]
    assert ran and rows[0]["equal"] and 0 < rows[0]["difference"] < 1e-5
    rows[0] |= {"torch_ms": 6, "ms": 2}
    text = FIGURES["jobs"]({"jobs": {"jobs": rows}})
    assert "(skipped: needs no_such_package)" in text and text.count("3.00×") == 2
