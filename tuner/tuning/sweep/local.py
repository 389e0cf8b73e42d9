"""This machine's devices, one worker each."""

import contextlib
import queue
import threading
from collections.abc import Generator, Iterator, Sequence

from solvers.device import CPU, Device, named_device
from tuner.tuning.measure.supervisor import Worker, borrowed_worker
from tuner.tuning.search.job import SearchJob
from tuner.tuning.search.request import Request
from tuner.tuning.sweep import Backlog, Work
from tuner.tuning.sweep.gpus import current_ordinal, visible_gpus

_POLL_S = 0.1


def device_at(ordinal: int | None) -> Device:
    return CPU if ordinal is None else visible_gpus()[ordinal]


def callers_ordinal() -> int | None:
    """The GPU that this thread has made current, or else the first, or else the CPU."""
    return current_ordinal() if visible_gpus() else None


def ordinals_named(name: str | None) -> list[int | None]:
    """The devices to measure on: every GPU or else the CPU (None), one model's GPUs, or those numbered."""
    gpus: list[int | None] = list(range(len(visible_gpus())))
    if name is None:
        return gpus or [None]
    if name.lower() == CPU.name:
        return [None]
    numbers = [word.strip().removeprefix("cuda:") for word in name.split(",")]
    if all(number.isdecimal() for number in numbers):
        if missing := [number for number in map(int, numbers) if number not in gpus]:
            raise ValueError(f"there is no GPU {missing[0]}: {len(gpus)} visible")
        return list(dict.fromkeys(map(int, numbers)))
    present = [ordinal for ordinal in gpus if device_at(ordinal).name.lower() == name.lower()]
    present = present or [ordinal for ordinal in gpus if device_at(ordinal) == named_device(name)]
    if not present:
        raise ValueError(f"measuring needs the device itself, and no {named_device(name).name} is visible")
    return present


class LocalWorkers:
    def __init__(self, ordinals: Sequence[int | None]) -> None:
        self._ordinals = ordinals

    def run(self, backlog: Backlog) -> Generator[Work | None, None, None]:
        events: queue.SimpleQueue[Work | BaseException | None] = queue.SimpleQueue()

        def serve(worker: Worker, device: Device) -> None:
            requests: dict[SearchJob, Request] = {}

            def jobs() -> Iterator[SearchJob]:
                while taken := backlog.take(device):
                    requests[taken[1]] = taken[0]
                    yield taken[1]

            try:
                for job in worker.run(jobs()):
                    events.put((requests.pop(job), job))
                events.put(None)
            except BaseException as error:
                events.put(error)

        with contextlib.ExitStack() as stack:
            for ordinal in self._ordinals:
                lent = borrowed_worker(ordinal, backlog.settings.cache_dir, len(self._ordinals))
                arguments = (stack.enter_context(lent), device_at(ordinal))
                threading.Thread(target=serve, args=arguments, daemon=True).start()
            # One GPU that cannot be used does not stop the others.
            errors, busy = [], len(self._ordinals)
            while busy:
                try:
                    event = events.get(timeout=_POLL_S)
                except queue.Empty:
                    yield None
                    continue
                if isinstance(event, tuple):
                    yield event
                else:
                    busy -= 1
                    errors += [event] if event else []
            if errors:
                yield None
                raise errors[0]
