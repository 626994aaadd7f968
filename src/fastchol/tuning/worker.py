"""A subprocess that runs calls under a time limit. It is kept between calls, since starting torch takes seconds."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any


class WorkerError(Exception):
    """A call raised, ran out of time or took its process down."""


def _serve(pipe: Connection) -> None:
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((function(*arguments), None))
        except Exception as error:
            pipe.send((None, " ".join(f"{type(error).__name__}: {error}".split())))


class Worker:
    """After any failure the next call gets a new process: a faulty kernel may have spoilt the CUDA context."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """What `function(*arguments)` returns. All three must pickle."""
        if self._running is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            started = context.Process(target=_serve, args=(theirs,), daemon=True)
            started.start()
            theirs.close()
            self._running = started, ours
        process, pipe = self._running
        try:
            pipe.send((function, arguments))
            result, error = pipe.recv() if pipe.poll(self.seconds) else (None, f"no answer in {self.seconds:g} s")
        except (EOFError, OSError):
            process.join(1)
            error = f"the process ended with exit code {process.exitcode}"
        if error is not None:
            self.close()
            raise WorkerError(error)
        return result

    def close(self) -> None:
        """Ends the process, if there is one."""
        if self._running is not None:
            process, pipe = self._running
            self._running = None
            process.kill()
            process.join()
            pipe.close()
