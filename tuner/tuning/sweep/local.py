"""This machine's devices, one worker each."""

import contextlib
import queue
import threading
from collections.abc import Generator, Sequence

from solvers.device import Device
from tuner.devices import device_at
from tuner.tuning.measure.supervisor import Worker, borrowed_worker
from tuner.tuning.search.job import SearchJob
from tuner.tuning.sweep import Backlog

_POLL_S = 0.1
_JOIN_S = 2.0  # so that Ctrl-C does not wait for a locked database


class LocalWorkers:
    def __init__(self, ordinals: Sequence[int | None]) -> None:
        self._ordinals = ordinals

    def run(self, backlog: Backlog) -> Generator[SearchJob | None, None, None]:
        events: queue.SimpleQueue[SearchJob | BaseException | None] = queue.SimpleQueue()

        def serve(worker: Worker, device: Device) -> None:
            try:
                for job in worker.run(iter(lambda: backlog.take(device), None)):
                    events.put(job)
                events.put(None)
            except BaseException as error:
                events.put(error)

        cache_dir = backlog.settings.cache_dir
        with contextlib.ExitStack() as joining, contextlib.ExitStack() as stack:
            for ordinal in self._ordinals:
                worker = stack.enter_context(borrowed_worker(ordinal, cache_dir, len(self._ordinals)))
                thread = threading.Thread(target=serve, args=(worker, device_at(ordinal)), daemon=True)
                thread.start()
                # Once its worker has stopped: a thread that runs as Python finalises can abort the process.
                joining.callback(thread.join, _JOIN_S)
            # One GPU that cannot be used does not stop the others.
            errors, busy = [], len(self._ordinals)
            while busy:
                try:
                    event = events.get(timeout=_POLL_S)
                except queue.Empty:
                    yield None
                    continue
                if isinstance(event, SearchJob):
                    yield event
                else:
                    busy -= 1
                    errors += [event] if event else []
            if errors:
                yield None
                raise errors[0]
