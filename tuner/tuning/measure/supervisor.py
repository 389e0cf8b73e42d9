"""Runs jobs in a worker process, blames its death or silence on the right candidate, and replaces it."""

import atexit
import contextlib
import itertools
import math
import os
import pickle
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from perfdb import Trial
from solvers.child import Child
from tuner.tuning.measure.job import Job

AnyJob = TypeVar("AnyJob", bound=Job)

_STDERR = 2
_TICK_S = 0.1
_MAX_SETBACKS = 1
_MAX_FALSE_STARTS = 3
# Signals that running code brings on itself. Any other comes from outside, and says nothing about a config.
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP)


class CannotMeasureError(RuntimeError):
    """The device could not be used, say for lack of memory. It says nothing about any candidate."""


class _Process(Child):
    def __init__(self, arguments: tuple[Any, ...]) -> None:
        super().__init__("tuner.tuning.measure.worker", output=_STDERR)
        self.wants_job = False
        self.send(arguments)

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a death
            self.connection.send(message)

    def receive(self, timeout_s: float) -> tuple[Any, ...]:
        """Waiting is counted in ticks, so that time spent suspended does not look like a hang."""
        for _ in itertools.takewhile(lambda tick: tick * _TICK_S < timeout_s, itertools.count()):
            if self.connection.poll(_TICK_S):
                try:
                    return self.connection.recv()
                except (EOFError, OSError):
                    return _cause_of_death(self.end())
        with contextlib.suppress(ChildProcessError):
            if os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG):
                return ("interrupted", "the worker was suspended")
        return ("hang", f"no answer in {timeout_s:.3g} s")


def _cause_of_death(status: int) -> tuple[str, str]:
    if status == -signal.SIGKILL:  # which little but the system's out-of-memory killer sends unasked
        kind = "out-of-memory"
    else:
        kind = "interrupted" if status < 0 and -status not in _FAULTS else "fault"
    return kind, f"the worker died: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}"


@dataclass(frozen=True)
class _Watch:
    """What the worker last said that it was doing."""

    number: int | None = None
    suspect: Trial | None = None
    timeout_s: float = math.inf
    is_cutoff: bool = False  # the timeout is the job's time limit, and no sign of a hang


class Worker:
    """One device's worker. Its process starts on demand, and leaves by itself when it is not used."""

    def __init__(self, ordinal: int | None, cache_dir: Path, workers_on_machine: int = 1) -> None:
        self._arguments = ordinal, cache_dir, workers_on_machine
        self._process: _Process | None = None
        self.is_stopped = False
        self._numbers = itertools.count()

    def stop(self) -> None:
        """End the worker for good. Any thread may call this, and a `run` in progress raises."""
        self.is_stopped = True
        if process := self._process:
            process.end()

    def run(self, jobs: Iterable[AnyJob]) -> Iterator[AnyJob]:
        """Give each job back, with its trials and its result or failure, as soon as it is finished."""
        jobs = iter(jobs)
        queued = list(itertools.islice(jobs, 1))  # one ahead, so that the device never waits for its making
        running: dict[int, tuple[AnyJob, float]] = {}
        watch, false_starts = _Watch(), 0
        while queued or running:
            process = self._process = self._process or _Process(self._arguments)
            if self.is_stopped:
                process.end()
                raise RuntimeError("the worker was stopped")
            if process.wants_job:
                process.wants_job = False
                if queued:
                    number, job = next(self._numbers), queued.pop(0)
                    running[number] = (job, time.monotonic())
                    process.send((number, pickle.dumps(job)))
                    queued = queued or list(itertools.islice(jobs, 1))
                else:
                    process.send(None)
            kind, *details = process.receive(watch.timeout_s)
            last_watch, watch = watch, _Watch(*details) if kind == "watch" else _Watch(watch.number)
            if kind == "want":
                process.wants_job = True
            elif kind == "trial":
                running[details[0]][0].trials[details[1].identity] = details[1]
            elif kind == "done":
                job, _ = running.pop(details[0])
                job.result, job.failure, false_starts = *details[1:], 0
                yield job
            elif kind != "watch" and not self.is_stopped:
                process.end()
                self._process, watch = None, _Watch()
                culprit, _ = running.get(last_watch.number, (None, 0))  # type: ignore[arg-type]
                false_starts = 0 if culprit else false_starts + 1
                if kind == "broken" or false_starts > _MAX_FALSE_STARTS:
                    device = "cpu" if self._arguments[0] is None else self._arguments[0]
                    raise CannotMeasureError(f"cannot measure on device {device}: {' '.join(details)}")
                if culprit and kind != "restart":
                    _blame(culprit, last_watch, kind, *details)
                for job, start_s in running.values():
                    job.elapsed_s += time.monotonic() - start_s
                lost = [job for job, _ in running.values()]
                running.clear()
                queued[:0] = [job for job in lost if not job.failure]
                yield from (job for job in lost if job.failure)


def _blame(job: Job, watch: _Watch, kind: str, detail: str) -> None:
    if kind == "hang" and watch.is_cutoff:
        return
    if watch.suspect and kind != "interrupted":
        job.trials[watch.suspect.identity] = replace(watch.suspect, outcome=kind, detail=detail)
        return
    job.setbacks += 1
    if job.setbacks > _MAX_SETBACKS:
        job.failure = detail


_idle: dict[tuple[Any, ...], list[Worker]] = {}  # by their arguments, and the paths where they find solvers


@contextlib.contextmanager
def borrowed_worker(ordinal: int | None, cache_dir: Path, workers_on_machine: int = 1) -> Iterator[Worker]:
    """A worker that may still be running from an earlier use. An error or an interrupt ends it."""
    key = ordinal, cache_dir, workers_on_machine, *sys.path
    try:
        worker = _idle[key].pop()
    except LookupError:
        worker = Worker(ordinal, cache_dir, workers_on_machine)
    try:
        yield worker
    except BaseException:
        worker.stop()
        raise
    if not worker.is_stopped:
        _idle.setdefault(key, []).append(worker)


@atexit.register
def stop_idle_workers() -> None:
    while _idle:
        for worker in _idle.popitem()[1]:
            worker.stop()


os.register_at_fork(after_in_child=_idle.clear)  # they stay the parent's
