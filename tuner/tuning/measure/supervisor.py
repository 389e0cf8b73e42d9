"""Runs jobs in a worker process, blames its death or silence on the right candidate, and replaces it."""

import atexit
import contextlib
import itertools
import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from perfdb import Trial
from solvers.answers import skip_to_answers
from tuner.forks import fork_safe_lock
from tuner.tuning.measure.job import Job

AnyJob = TypeVar("AnyJob", bound=Job)

_PACKAGES_FOLDER = str(Path(__file__).parents[3])
_TICK_S = 0.1
_MAX_SETBACKS = 1
_MAX_FALSE_STARTS = 3
# Signals that running code brings on itself. Any other comes from outside, and says nothing about a config.
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP)

_live: "weakref.WeakSet[_Process]" = weakref.WeakSet()
# A fork waits for it: a child made while a worker starts would hold its pipes open, unknown to `_live`.
_starting = threading.Lock()


class CannotMeasureError(RuntimeError):
    """The device could not be used, say for lack of memory. It says nothing about any candidate."""


def child_environment() -> dict[str, str]:
    """What a Python process that this one starts needs beside `os.environ`."""
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, (_PACKAGES_FOLDER, *map(str, sys.path)))),
        # BLAS threads spin as they wait: on a busy machine that makes times a hundred times too long.
        "OPENBLAS_NUM_THREADS": os.environ.get("OPENBLAS_NUM_THREADS", "1"),
        "CONVTUNE_RUN": "",  # even under `convtune run`, a worker times PyTorch's own kernels
    }


class _Process:
    """`subprocess`, since fork breaks CUDA and multiprocessing would run an unguarded script again."""

    def __init__(self, arguments: tuple[str, ...], environment: dict[str, str]) -> None:
        with _starting:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", "tuner.tuning.measure.worker", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | environment,
                start_new_session=True,  # Ctrl-C is for the supervisor
            )
            _live.add(self)
        self.wants_job = False
        self._messages: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        assert self._popen.stdout
        with contextlib.suppress(Exception), self._popen.stdout as pipe:
            skip_to_answers(pipe)
            while True:
                self._messages.put(pickle.load(pipe))
        self._popen.kill()
        status = self._popen.wait()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        if status == -signal.SIGKILL:  # which little but the system's out-of-memory killer sends unasked
            kind = "out-of-memory"
        else:
            kind = "interrupted" if status < 0 and -status not in _FAULTS else "fault"
        self._messages.put((kind, f"the worker died: {cause}"))

    def send(self, message: Any) -> None:
        assert self._popen.stdin
        with contextlib.suppress(OSError, ValueError):  # a death is reported by the listener
            self._popen.stdin.write(pickle.dumps(message))
            self._popen.stdin.flush()

    def receive(self, timeout_s: float) -> tuple[Any, ...]:
        """Waiting is counted in ticks, so that time spent suspended does not look like a hang."""
        for _ in itertools.takewhile(lambda tick: tick * _TICK_S < timeout_s, itertools.count()):
            with contextlib.suppress(queue.Empty):
                return self._messages.get(timeout=_TICK_S)
        with contextlib.suppress(ChildProcessError):
            if os.waitid(os.P_PID, self._popen.pid, os.WSTOPPED | os.WNOHANG):
                return ("interrupted", "the worker was suspended")
        return ("hang", f"no answer in {timeout_s:.3g} s")

    def disown(self) -> None:
        """For a forked child. The worker leaves when its stdin closes, which this copy must not prevent."""
        assert self._popen.stdin
        if not self._popen.stdin.closed:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._popen.stdin.fileno(), inheritable=False)

    def kill(self) -> None:
        assert self._popen.stdin
        self._popen.kill()
        self._popen.wait()
        with contextlib.suppress(OSError):
            self._popen.stdin.close()
        self._listener.join(_TICK_S)  # a thread that still runs while Python finalises can abort the process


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
        device = "cpu" if ordinal is None else str(ordinal)
        self._arguments = device, str(cache_dir), str(workers_on_machine)
        self._environment = child_environment()
        self._process: _Process | None = None
        self._is_stopped = False
        self._numbers = itertools.count()

    def can_stand_in_for(self, other: "Worker") -> bool:
        same = (self._arguments, self._environment) == (other._arguments, other._environment)
        return same and not self._is_stopped

    def stop(self) -> None:
        """End the worker for good. Any thread may call this, and a `run` in progress raises."""
        self._is_stopped = True
        if process := self._process:
            process.kill()

    def run(self, jobs: Iterable[AnyJob]) -> Iterator[AnyJob]:
        """Give each job back, with its trials and its result or failure, as soon as it is finished."""
        jobs = iter(jobs)
        queued = list(itertools.islice(jobs, 1))  # one ahead, so that the device never waits for its making
        running: dict[int, tuple[AnyJob, float]] = {}
        watch, false_starts = _Watch(), 0
        while queued or running:
            process = self._process = self._process or _Process(self._arguments, self._environment)
            if self._is_stopped:
                process.kill()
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
            elif kind != "watch" and not self._is_stopped:
                process.kill()
                self._process, watch = None, _Watch()
                culprit, _ = running.get(last_watch.number, (None, 0))  # type: ignore[arg-type]
                false_starts = 0 if culprit else false_starts + 1
                if kind == "broken" or false_starts > _MAX_FALSE_STARTS:
                    raise CannotMeasureError(
                        f"cannot measure on device {self._arguments[0]}: {' '.join(details)}"
                    )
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


_idle: list[Worker] = []
_idle_lock = fork_safe_lock()


@contextlib.contextmanager
def borrowed_worker(ordinal: int | None, cache_dir: Path, workers_on_machine: int = 1) -> Iterator[Worker]:
    """A worker that may still be running from an earlier use. An error or an interrupt ends it."""
    fresh = Worker(ordinal, cache_dir, workers_on_machine)
    with _idle_lock:
        worker = next((each for each in _idle if each.can_stand_in_for(fresh)), fresh)
        if worker is not fresh:
            _idle.remove(worker)
    try:
        yield worker
    except BaseException:
        worker.stop()
        raise
    with _idle_lock:
        _idle.append(worker)


@atexit.register
def stop_idle_workers() -> None:
    with _idle_lock:
        while _idle:
            _idle.pop().stop()


def _leave_workers_to_parent() -> None:
    _starting.release()
    _idle.clear()
    for process in _live:
        process.disown()


os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_leave_workers_to_parent
)
