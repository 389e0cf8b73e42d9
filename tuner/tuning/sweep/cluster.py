"""The workers of a Dask cluster. Each takes one problem at a time, on the first GPU that it can see."""

import contextlib
import logging
import pickle
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Generator
from typing import Any

from solvers.device import Device
from tuner import settings
from tuner.devices import device_at, ordinals_named
from tuner.tuning.measure.supervisor import borrowed_worker
from tuner.tuning.search.job import SearchJob
from tuner.tuning.sweep import Backlog

MAX_LOSSES = 3  # of workers that were on one problem
ORPHAN_WAIT_S = 600.0  # for another worker of the same model, once all the others are idle
_POLL_S = 0.2
_CONNECT_TIMEOUT_S = 15
_ANSWER_TIMEOUT_S = 60


def _identify(device_name: str | None) -> Device | None:
    """Runs on a Dask worker. None if it lacks the device that was asked for."""
    with contextlib.suppress(ValueError):
        return device_at(ordinals_named(device_name)[0])
    return None


def _run(pickled_job: bytes, device_name: str | None) -> SearchJob:
    """Runs on a Dask worker, which has its own kernel cache and never opens the database."""
    job: SearchJob = pickle.loads(pickled_job)  # not by Dask, whose worker would die of a missing plug-in
    with borrowed_worker(ordinals_named(device_name)[0], settings.current().cache_dir) as worker:
        (finished,) = worker.run([job])
    return finished


class DaskWorkers:
    """Workers may join and leave at any time. With `device_name`, only those that have one are used."""

    def __init__(self, address: str, device_name: str | None = None) -> None:
        self._address, self._device_name = address, device_name

    def run(self, backlog: Backlog) -> Generator[SearchJob | None, None, None]:
        try:
            from distributed import Client
            from distributed.comm import get_address_host_port
        except ImportError:
            raise ImportError("--scheduler needs Dask: install convtune[cluster]") from None

        try:
            get_address_host_port(self._address)  # a client takes half a minute to give a bad one up
        except ValueError as error:
            raise ValueError(f"--scheduler must be an address such as tcp://HOST:8786: {error}") from None
        # A client that loses its scheduler logs tracebacks as it closes. The error that follows says why.
        logging.getLogger("distributed.client").addFilter(lambda record: not record.exc_info)
        with Client(self._address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False) as client:
            dispatcher = _Dispatcher(client, backlog, self._device_name)
            while not dispatcher.is_finished:
                yield from dispatcher.turn()
                yield None


class _Dispatcher:
    """Tasks are pinned to workers, since a job is made for one model of device."""

    def __init__(self, client: Any, backlog: Backlog, device_name: str | None) -> None:
        self._client, self._backlog, self._device_name = client, backlog, device_name
        self._devices: dict[str, Device | None] = {}  # by worker; None for one that is not used
        self._tasks: dict[str, tuple[Any, SearchJob | None]] = {}  # a job, or _identify
        self._orphans: dict[str, list[SearchJob]] = defaultdict(list)  # by model
        self._losses: Counter[SearchJob] = Counter()
        self._unfinished_models: set[str] = set()
        self._has_started = False
        self._something_finished = threading.Event()
        self._busy_at_s = time.monotonic()

    @property
    def is_finished(self) -> bool:
        return self._has_started and not (self._tasks or self._unfinished_models)

    def turn(self) -> Generator[SearchJob, None, None]:
        self._something_finished.clear()
        present = self._present()
        for address in list(self._tasks):
            future, _ = self._tasks[address]
            if future.done() or address not in present:
                yield from self._collect(address)
        # A worker that comes back at its old address is a new one, perhaps with another device.
        self._devices = {address: self._devices[address] for address in present & self._devices.keys()}
        for address in present - self._tasks.keys():
            self._assign(address)
        if self._tasks:
            self._busy_at_s = time.monotonic()
            self._something_finished.wait(_POLL_S)
        elif not self.is_finished:
            self._wait_for_workers(present)

    def _present(self) -> set[str]:
        """A scheduler that is frozen or cut off leaves its connection open."""
        try:
            return set(self._client.nthreads(callback_timeout=_ANSWER_TIMEOUT_S))
        except TimeoutError:
            raise RuntimeError(f"the scheduler has not answered for {_ANSWER_TIMEOUT_S} s") from None

    def _wait_for_workers(self, present: set[str]) -> None:
        """The first worker is waited for without end, since its job may still be in a queue."""
        if present and not self._has_started:
            raise RuntimeError(f"no worker of the cluster can tune on {self._device_name or 'its device'}")
        if self._has_started and time.monotonic() - self._busy_at_s > ORPHAN_WAIT_S:
            raise RuntimeError(f"no worker is left for {', '.join(sorted(self._unfinished_models))}")
        time.sleep(_POLL_S)

    def _assign(self, address: str) -> None:
        if address not in self._devices:
            self._tasks[address] = (self._submit(address, _identify), None)
        elif device := self._devices[address]:
            self._has_started = True
            orphans = self._orphans[device.name]
            if job := (orphans.pop() if orphans else self._backlog.take(device)):
                self._unfinished_models.add(device.name)
                self._tasks[address] = (self._submit(address, _run, pickle.dumps(job)), job)
            else:
                self._unfinished_models.discard(device.name)

    def _submit(self, address: str, *call: Any) -> Any:
        future = self._client.submit(*call, self._device_name, workers=[address], pure=False)
        future.add_done_callback(lambda _: self._something_finished.set())
        return future

    def _collect(self, address: str) -> Generator[SearchJob, None, None]:
        future, job = self._tasks.pop(address)
        try:
            result = self._result(future, address)
        except Exception as error:
            settings.log.warning("leaving out the worker at %s: %s", address, str(error) or repr(error))
            self._devices[address] = None
            if job:
                yield from self._hand_on(job, error)
        else:
            if job:
                vars(job).update(vars(result))  # a copy has come back
                yield job
            else:
                self._devices[address] = result
        finally:
            future.cancel()

    def _result(self, future: Any, address: str) -> Any:
        """A worker can also be lost between finishing and handing over."""
        while address in self._present():
            with contextlib.suppress(TimeoutError):
                return future.result(timeout=10 * _POLL_S)
        raise ConnectionError("it is gone")

    def _hand_on(self, job: SearchJob, error: Exception) -> Generator[SearchJob, None, None]:
        self._losses[job] += 1
        if self._losses[job] < MAX_LOSSES:
            model = self._backlog.requests[job].device.name
            self._orphans[model].append(job)
            self._unfinished_models.add(model)
        else:
            job.failure = f"{MAX_LOSSES} workers were lost on it, the last with {error!r}"
            yield job
