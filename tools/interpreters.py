"""Python processes that start ahead of their work. Importing torch and opening a GPU takes longer than most sections.

As a script, this is such a process: it reads requests from its input, of which the last is a command to run.
"""

import contextlib
import importlib
import json
import os
import runpy
import select
import signal
import subprocess
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path

START_SECONDS = 60
GRACE_SECONDS = 3  # for an interrupted command to write what it has


class Interpreter:
    """One process, with its children. A `warm` one imports torch at once."""

    def __init__(self, folder: Path, environment: Mapping[str, str], warm: bool) -> None:
        readable, writable = os.pipe()
        self._ready, self._preparing = os.fdopen(readable, "rb"), False
        self.process = subprocess.Popen(
            [sys.executable, "-u", __file__, str(writable), *["warm"] * warm],
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=[writable],
            start_new_session=True,
        )
        os.close(writable)

    def prepare(self, modules: Sequence[str]) -> None:
        """Has it open the GPU and import those of the modules that are installed, and does not wait for that."""
        assert self.process.stdin
        if not (self._preparing or self.process.stdin.closed):
            self._preparing = True
            with contextlib.suppress(BrokenPipeError):  # `run` reports a process that has died
                self.process.stdin.write(json.dumps({"modules": modules}).encode() + b"\n")

    def wait_until_ready(self) -> None:
        """From here on it leaves the GPU alone until `run`."""
        if self._preparing:
            select.select([self._ready], [], [], START_SECONDS)

    def run(self, arguments: Sequence[str], seconds: float, log: Path | None) -> int | None:
        """As `python ARGUMENTS`, for a script or `-m`. Returns the exit code, or None if the time ran out."""
        try:
            self.process.communicate(json.dumps({"command": arguments, "log": log and str(log)}).encode(), seconds)
            return self.process.returncode
        except subprocess.TimeoutExpired:
            self._send(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(GRACE_SECONDS)
            return None
        finally:
            self._send(signal.SIGKILL)
            self.process.wait()

    def close(self) -> None:
        """Ends it, whether it is waiting or running."""
        if self.process.poll() is None:
            self._send(signal.SIGKILL)
            self.process.wait()
        self._ready.close()

    def _send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


def open_gpu() -> None:
    """Also loads the libraries that torch loads on first use."""
    import torch

    if torch.cuda.is_available():
        for batch, dtype in ((1, torch.float32), (2, torch.float64)):
            x = torch.randn(batch, 64, 256, dtype=dtype, device="cuda")
            L = torch.linalg.cholesky_ex(x @ x.mT).L
            torch.cholesky_solve(x, L), torch.cholesky_inverse(L)
            torch.linalg.solve_triangular(L, x, upper=False).abs().sum().item()
        importlib.import_module("cuda.bindings.driver")


def run_command(first: str, *others: str) -> int:
    try:
        if first == "-m":
            sys.argv, sys.path[0] = list(others), str(Path.cwd())
            runpy.run_module(others[0], run_name="__main__", alter_sys=True)
        else:
            script = Path(first).resolve()
            sys.argv, sys.path[0] = [first, *others], str(script.parent)
            runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ended:
        if ended.code is None or isinstance(ended.code, int):
            return int(ended.code or 0)
        print(ended.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def serve(ready: str, warm: str = "") -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    if warm:
        importlib.import_module("torch")
    for request in map(json.loads, sys.stdin):
        if "modules" in request:
            # After an error here, the command meets the same one, and can say what it means.
            with contextlib.suppress(Exception):
                open_gpu()
            for name in request["modules"]:
                with contextlib.suppress(Exception):
                    importlib.import_module(name)
            os.close(int(ready))
        if request.get("log"):
            with Path(request["log"]).open("a") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
        if "command" in request:
            os._exit(run_command(*request["command"]))  # taking torch apart in order would cost another second


if __name__ == "__main__":
    serve(*sys.argv[1:])
