"""The jobs of a request in one process, which is either this one or a worker that this one directs."""

from __future__ import annotations

import copy
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import slidewin
from slidewin._bench import probes, suites, timing
from slidewin._bench.job import Request
from slidewin._bench.results import OUR_CONTENDERS, OURS, ResultRow

Outcome = TypeVar("Outcome")
Key = tuple[int, str]
"""A key is the number of a row in its job, and the name of a contender."""


class Bench:
    """A bench sets up its process for a request, and holds the contenders of one job at a time."""

    def __init__(self, request: Request) -> None:
        self.jobs = suites.jobs(request)
        self.seconds = request.seconds or suites.SUITES[request.suite].seconds
        self._on_gpu = request.device == "cuda"
        self._contenders: list[timing.Contender] = []
        if self._on_gpu:
            from slidewin._bench import gpu

            gpu.prepare()
        else:
            slidewin.set_num_threads(request.threads)
        if request.device == "cpu":
            import torch

            torch.set_num_threads(request.threads)

    def measure(self, number: int) -> list[ResultRow]:
        """Checks and times a job. Rows in which there was nothing to measure are left out."""
        rows = self._prepare(number)
        if self._contenders:
            for (row, name), seconds in self.jobs[number].measure(self._contenders, self.seconds).items():
                rows[row].seconds[name] = seconds
        return [row for row in rows if row.notes or not row.failed]

    def enter(self, number: int) -> tuple[list[ResultRow], list[Key]]:
        """Checks a job, and returns its rows and those of our contenders that now wait for `take_turn`."""
        rows = self._prepare(number)
        timing.let_threads_sleep()
        return rows, [each.name for each in self._contenders if each.name[1] in OUR_CONTENDERS]

    def take_turn(self, key: Key, seconds: float) -> float:
        """Returns the seconds of a call. The process is idle before and after, so that another can be timed."""
        contender = next(each for each in self._contenders if each.name == key)
        with timing.no_collection():
            with contender.setting():
                timing.warm_up(contender.stopwatch or contender.call)
            contender.take_turn(seconds)
        timing.let_threads_sleep()
        return contender.turns[-1]

    def _prepare(self, number: int) -> list[ResultRow]:
        self._contenders = []
        if self._on_gpu:
            from slidewin._bench import gpu

            gpu.release()
        if "torch._dynamo" in sys.modules:
            sys.modules["torch"].compiler.reset()  # or it would stop compiling a function that it has met too often
        job = self.jobs[number]
        rows = [copy.deepcopy(row) for row in job.rows]
        for index, row in enumerate(rows):
            with row.noting_failure(OURS):
                self._contenders += [replace(each, name=(index, each.name)) for each in job.contenders(row) or ()]
            if OURS in row.notes:
                rows[index] = replace(job.rows[index], notes=row.notes)  # without what was measured before it failed
        return rows


class Worker:
    """A worker is a bench in another process, which starts at the first call and again after a crash or `stop`."""

    def __init__(self, request: Request, **settings: str) -> None:
        """The settings are environment variables."""
        self._request, self._settings = request, settings
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, method: Callable[..., Outcome], *arguments: object) -> Outcome:
        """Calls a method of the bench. Raises ChildProcessError if the process dies."""
        message = pickle.dumps((method, arguments))
        if self._process is None:
            command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
            environment = probes.environment() | self._settings
            self._process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            message = pickle.dumps(self._request) + message
        assert self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(message)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.stop()
            raise ChildProcessError("the process that measured it crashed") from None

    def stop(self) -> None:
        if self._process:
            self._process.communicate()  # which closes its input
        self._process = None


def serve() -> None:
    """Is the main loop of a worker. Whatever it prints goes to standard error, since replies take standard output."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it without a traceback
    with os.fdopen(os.dup(1), "wb") as replies, suppress(EOFError):
        os.dup2(2, 1)
        bench = Bench(pickle.load(sys.stdin.buffer))
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            pickle.dump(method(bench, *arguments), replies)
            replies.flush()
