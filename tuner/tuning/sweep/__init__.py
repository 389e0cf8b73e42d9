"""Tunes many problems on many devices. This process alone writes the database."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Protocol

from perfdb import Database, UserRecords
from solvers.device import Device
from solvers.problem import Problem
from tuner import settings
from tuner.tuning.search.job import SearchJob
from tuner.tuning.search.request import Effort, Request, Tuning


class _EarlierRecords(UserRecords):
    """The database without the problems that a sweep adds, which calls had not had as neighbours."""

    def __init__(self, database: Database) -> None:
        super().__init__(database.path, read_wait_s=database.lock_wait_s)
        self.added: set[tuple[str, str]] = set()

    def keys(self, device: str, prefix: str = "", limit: int | None = None) -> list[str]:
        return [key for key in super().keys(device, prefix, limit) if (device, key) not in self.added]


class Backlog:
    """The problems that each model of device has still to do. Any thread may take from it."""

    def __init__(self, problems: Iterable[Problem], effort: Effort) -> None:
        self._problems, self._effort = list(dict.fromkeys(problems)), effort
        self.settings = settings.current()
        self.database = Database(self.settings.db)
        self._earlier = _EarlierRecords(self.database)
        self.requests: dict[SearchJob, Request] = {}  # of the jobs that are out
        self.settled: deque[Tuning] = deque()  # what needed no worker
        self._queues: dict[str, Iterator[Request]] = {}
        self._lock = threading.Lock()

    def take(self, device: Device) -> SearchJob | None:
        """The next job for a device. The database is read only now, since others may be filling it too."""
        while request := self._next(device):
            stored = self.database.read(device.name, request.problem.key)
            if not (request.refusal or request.is_met_by(stored)):
                # A new reader sees the neighbours that this sweep has tuned since the last job.
                neighbours = UserRecords(self.settings.db, read_wait_s=self.database.lock_wait_s)
                if not stored:
                    self._earlier.added.add((stored.device, stored.key))
                job = request.job(stored, neighbours, self._earlier)
                self.requests[job] = request
                return job
            self.settled.append(request.outcome(stored))
        return None

    def _next(self, device: Device) -> Request | None:
        with self._lock:
            requests = (Request(problem, device, self._effort, self.settings) for problem in self._problems)
            return next(self._queues.setdefault(device.name, requests), None)


class Workers(Protocol):
    def run(self, backlog: Backlog) -> Generator[SearchJob | None, None, None]:
        """Work the backlog off, and yield each finished job. None only says that time has passed."""


def sweep(problems: Iterable[Problem], effort: Effort, workers: Workers) -> Generator[Tuning, None, None]:
    """Tune each problem for each model of device among the workers. What is yielded has been stored."""
    backlog = Backlog(problems, effort)
    backlog.database.prepare()
    with contextlib.closing(workers.run(backlog)) as finished_jobs:
        for job in itertools.chain(finished_jobs, [None]):  # one more turn, for what settled last
            if job:
                request = backlog.requests.pop(job)
                entry = backlog.database.store(request.entry_of(job), afresh=effort.retune)
                settings.renew()
                backlog.settled.append(request.outcome(entry, job))
            while backlog.settled:
                yield backlog.settled.popleft()
