"""The worker process. It runs jobs on one device, and turns to the next while one waits for the compiler.

It sends the supervisor these messages:

    ("want",)                                    answered with (number, pickled job), or None
    ("watch", number, suspect, timeout_s, is_cutoff)
    ("trial", number, trial)
    ("done", number, result, failure)
    ("restart",), ("broken", why)                the last words of a worker
"""

import contextlib
import math
import os
import pickle
import queue
import signal
import threading
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from solvers.cuda import pool
from solvers.cuda.compiler import KernelCache
from tuner.tuning.measure.bench import Bench, SpoiledContext, describe
from tuner.tuning.measure.job import Job, Steps
from tuner.tuning.measure.rig import ROTATED_BYTES

IDLE_EXIT_S = 20.0  # an unused worker gives its share of the GPU back
MAX_OPEN_JOBS = 24
MAX_COMPILERS = 32
SHARED_MEMORY_SHARE = 1 / 8  # of the GPU's free memory, for jobs that are open side by side


class _Channel:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        """The connection closes however the supervisor ends, and this process goes too, even in a hang."""
        with contextlib.suppress(Exception):
            while True:
                self._inbox.put(self._connection.recv())
        os._exit(0)

    def send(self, *message: Any) -> None:
        try:
            self._connection.send(message)
        except OSError:
            os._exit(0)

    def ask_for_job(self) -> tuple[int, bytes] | None:
        self.send("want")
        try:
            return self._inbox.get(timeout=IDLE_EXIT_S)
        except queue.Empty:
            self.send("restart")
            os._exit(0)


@dataclass
class _OpenJob:
    number: int
    job: Job
    bench: Bench
    steps: Steps
    awaited: list[Future[None]] = field(default_factory=list)

    @property
    def memory_bytes(self) -> float:
        """A rough bound. A job with a time limit has the worker to itself."""
        is_limited = self.job.time_limit_s is not None
        return math.inf if is_limited else self.job.timed * ROTATED_BYTES + 4 * self.job.problem.total_bytes


class _Scheduler:
    def __init__(self, channel: _Channel, ordinal: int | None, kernels: KernelCache) -> None:
        self._channel, self._kernels, self._gpu = channel, kernels, None
        if ordinal is not None:
            from tuner.tuning.measure.gpu import Gpu

            self._gpu = Gpu(ordinal, kernels)
        self._room_bytes = SHARED_MEMORY_SHARE * self._gpu.free_bytes if self._gpu else 0
        self._open: list[_OpenJob] = []
        self._may_ask = True

    def turn(self) -> None:
        admitted, held_bytes = self._open[:1], 0.0
        for job in self._open:
            held_bytes += job.memory_bytes
            if held_bytes <= self._room_bytes and job is not self._open[0]:
                admitted.append(job)
        for job in admitted:
            if not job.awaited or any(build.done() for build in job.awaited):
                return self._advance(job)
        has_room = held_bytes <= self._room_bytes and len(self._open) < MAX_OPEN_JOBS
        if not self._open or (self._may_ask and has_room and pool.backlog_per_compiler() < 2):
            return self._open_next()
        self._wait(admitted)

    def _wait(self, jobs: list[_OpenJob]) -> None:
        bench = jobs[0].bench
        limit_s = max(bench.time_left_s(), 0) if bench.has_fallback else math.inf
        builds = [build for job in jobs for build in job.awaited]
        if not wait(builds, min(limit_s, threading.TIMEOUT_MAX), FIRST_COMPLETED).done:
            for job in jobs:
                job.awaited = []

    def _open_next(self) -> None:
        offer = self._channel.ask_for_job()
        self._may_ask = offer is not None
        if offer:
            number, data = offer
            try:
                job = pickle.loads(data)
                bench = Bench(job, self._gpu, self._kernels, partial(self._tell, number))
                self._open.append(_OpenJob(number, job, bench, job.steps(bench)))
            except Exception as error:
                self._channel.send("done", number, None, describe(error))

    def _tell(self, number: int, kind: str, *details: Any) -> None:
        self._channel.send(kind, number, *details)

    def _advance(self, running: _OpenJob) -> None:
        self._tell(running.number, "watch", None, math.inf, False)
        try:
            running.awaited = next(running.steps)
            return
        except StopIteration as stop:
            self._tell(running.number, "done", stop.value, None)
        except Exception as error:
            self._tell(running.number, "done", None, describe(error))
        if self._gpu and not self._gpu.is_sound():
            raise SpoiledContext
        self._open.remove(running)
        running.bench.close()


def serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that the supervisor sees a signal, and not a crash
    ordinal, cache_dir, workers_on_machine = connection.recv()
    channel = _Channel(connection)
    try:
        pool.resize(min(MAX_COMPILERS, pool.usable_cores() // workers_on_machine - 1))
        scheduler = _Scheduler(channel, ordinal, KernelCache(cache_dir))
        while True:
            scheduler.turn()
    except SpoiledContext:
        channel.send("restart")
    except Exception as error:
        channel.send("broken", describe(error))
    os._exit(1)  # without waiting for compiler threads
