"""The find mode `adaptive`: which problems a job measures, with which configs, and when.

A thread looks at the table twice a second. It has configs compiled for the costliest problems, and when
they are ready and the budget allows, it makes a problem's entry expire. The next call of that problem then
comes to Python, and measures on its own operands. The thread stores the result.
"""

import atexit
import contextlib
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from solvers.cuda import pool
from tuner.log import log
from tuner.runtime import table
from tuner.runtime.call import Call
from tuner.runtime.proposals import STAGES, explored, rivals
from tuner.select import records
from tuner.select.choice import Solution
from tuner.select.stored import Stored
from tuner.settings import Settings

SHARE = 0.025  # of the time that the job has been running. The rest of 3% is for what estimates miss
TICK_S = 0.5
MAX_PAUSE_S = 2.0  # a longer gap between calls is idleness, which earns no budget
MAX_SECONDS_PER_TICK = 0.1  # of measurements that start together, so that no request sees a long stall
MIN_CALLS, MIN_AGE_S = 16, 2.0  # a problem keeps coming back once it has come so often, over so long
MAX_PREPARED = 16  # problems whose configs are being compiled or wait for budget
DECAY = 0.9  # of a problem's count of calls in each tick, so that it says how often it comes now
RUNS_PER_SIDE = 4  # a check and three samples
HOST_S_PER_SIDE = 0.002
# PyTorch's first call loads cuDNN, and a first GEMM cuBLASLt. Listing a solver's configs is slow too.
LIBRARY_S, PROPOSAL_S = 0.25, 0.25
NEXT_ROUND_S = 10.0  # from the second round to the third. Each later wait is about twice the last
# An earlier job's result is trusted, but one bad moment must not last: a long job measures it again.
TRUSTED_S, MAX_AGE_S = 600.0, 7 * 86400


class Measurement(NamedTuple):
    # For each config: None where it was wrong, and infinite where it did not load or had no room.
    times_us: Sequence[float | None]
    pytorch_us: float
    is_steady: bool  # False if other work on the GPU disturbed the samples
    first_call_s: float  # how long PyTorch's kernel held the host the first time


Measure = Callable[[Sequence[Solution]], Measurement | None]  # None if now is not the time


@dataclass(eq=False)
class Candidate:
    """A problem that a job may measure."""

    call: Call
    settings: Settings
    due_s: float  # by the scheduler's clock
    entries: list[table.Entry] = field(default_factory=list)
    calls: float = 0
    time_us: float = 0.0  # of one call, as far as is known
    pytorch_has_run: bool = False
    rounds: int = 0
    stage: int = 0  # among `STAGES`
    timed: list[Solution] = field(default_factory=list)  # in any round, the fastest of the last one first
    configs: list[Solution] = field(default_factory=list)  # for the next round
    builds: Sequence[Future[None]] = ()
    is_armed: bool = False  # its next call measures


class Scheduler:
    def __init__(self) -> None:
        self.candidates: dict[Hashable, Candidate] = {}
        self.clock_s = self.spent_s = 0.0  # how long the job has been making calls, and measuring
        self.excused_s = 0.0  # time within measurements that the job would have spent anyway
        self._served, self._active_at_s = 0, math.inf
        self._library_s = LIBRARY_S
        self._unstored: list[Callable[[], object]] = []
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if not self._thread:
            self._thread = threading.Thread(target=self._run, name="convtune-adaptive", daemon=True)
            try:
                self._thread.start()
            except RuntimeError:  # no thread can start once the main one has ended
                self._stopping.set()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread and self._thread.is_alive():
            self._thread.join()
        self._store()

    def _run(self) -> None:
        # On the wall clock's beat, so that ranks which wait for each other measure at the same time.
        while not self._stopping.wait(TICK_S - time.time() % TICK_S):
            start_s = time.thread_time()  # it holds the GIL for about as long
            try:
                self.tick(time.monotonic())
            except Exception as error:  # a plug-in's cost, say
                log.warning("measuring in this job has stopped: %r", error)
                return
            finally:
                self.spent_s += time.thread_time() - start_s

    def _store(self) -> None:
        while self._unstored:
            self._unstored.pop(0)()

    def tick(self, now_s: float) -> None:
        self._store()
        entries = table.snapshot()
        served = sum(entry.data.served for entry in entries)
        if served == self._served:
            return
        self.clock_s += min(max(0, now_s - self._active_at_s), MAX_PAUSE_S)
        self._served, self._active_at_s = served, now_s
        self._watch(entries)
        # Every problem has a first round before any has a second. First go those that take most of the
        # job's time for each second that measuring them takes.
        due = [c for c in self.candidates.values() if c.due_s <= self.clock_s and c.calls > DECAY]
        due.sort(key=lambda c: (c.rounds, not c.configs, -c.calls * c.time_us / self._cost_s(c)))
        promised_s = sum(self._cost_s(candidate) for candidate in due if candidate.is_armed)
        for candidate in (candidate for candidate in due[:MAX_PREPARED] if not candidate.is_armed):
            left_s = SHARE * self.clock_s - self.spent_s - promised_s
            if not candidate.configs:
                start_s = time.thread_time()
                if left_s > (PROPOSAL_S if STAGES[candidate.stage] is explored else HOST_S_PER_SIDE):
                    self._prepare(candidate)
                promised_s += time.thread_time() - start_s
            elif all(build.done() for build in candidate.builds):
                if self._cost_s(candidate) > left_s or promised_s > MAX_SECONDS_PER_TICK:
                    break  # cheaper ones must not use up what it is waiting for
                promised_s += self._cost_s(candidate)
                candidate.is_armed = True
                _expire(candidate)

    def _watch(self, entries: Sequence[table.Entry]) -> None:
        """Brings the candidates level with the table."""
        found: dict[Hashable, list[tuple[table.Entry, table.Binding, int]]] = defaultdict(list)
        for entry in entries:
            calls = entry.data.served - entry.served_at_last_tick
            entry.served_at_last_tick += calls
            for binding in entry.bindings:
                if binding.call and binding.measure_under:
                    found[_key(binding.call, binding.measure_under)].append((entry, binding, calls))
        candidates = {}
        for key, uses in found.items():
            if key in self.candidates or sum(entry.data.served for entry, _, _ in uses) >= MIN_CALLS:
                candidate = candidates[key] = self.candidates.get(key) or self._admit(uses[0][1])
                candidate.entries = [entry for entry, _, _ in uses]
                candidate.calls = DECAY * candidate.calls + sum(calls for _, _, calls in uses)
                candidate.is_armed &= candidate.calls > DECAY
                candidate.pytorch_has_run |= any(not binding.bound for _, binding, _ in uses)
        self.candidates = candidates

    def _admit(self, binding: table.Binding) -> Candidate:
        call, settings, best = binding.call, binding.measure_under, binding.best
        assert call and settings
        is_trusted = best and time.time() - best.measured_at < MAX_AGE_S
        due_s = self.clock_s + (TRUSTED_S if is_trusted else MIN_AGE_S)
        time_us = (best.time_us or best.cost_us) if best else call.problem.floor_us(call.device)
        return Candidate(call, settings, due_s, time_us=time_us)

    def _prepare(self, candidate: Candidate) -> None:
        call, settings = candidate.call, candidate.settings
        stored = Stored(call.problem, call.device, settings)
        configs = STAGES[candidate.stage](candidate.timed, stored, settings)
        if not configs and STAGES[candidate.stage] is rivals:
            candidate.stage += 1
            self._end_round(candidate)
        elif not configs:
            candidate.due_s = math.inf
        kernels = [kernel for config in configs for kernel in config.plan.kernels]
        candidate.builds = pool.start(kernels, settings.kernels, call.device.architecture)
        candidate.configs = configs
        candidate.time_us = max([candidate.time_us, *(c.time_us or c.cost_us for c in configs[:1])])

    def _cost_s(self, candidate: Candidate) -> float:
        side_s = HOST_S_PER_SIDE + RUNS_PER_SIDE * candidate.time_us / 1e6
        first_call_s = 0 if candidate.pytorch_has_run else self._library_s
        return (1 + max(1, len(candidate.configs))) * side_s + first_call_s

    def _end_round(self, candidate: Candidate) -> None:
        candidate.is_armed, candidate.configs = False, []
        candidate.due_s = self.clock_s + NEXT_ROUND_S * (2**candidate.rounds - 1)
        candidate.rounds += 1

    def is_armed(self, call: Call, settings: Settings) -> bool:
        candidate = self.candidates.get(_key(call, settings))
        return bool(candidate and candidate.is_armed)

    @contextlib.contextmanager
    def charging(self) -> Iterator[None]:
        start_s = time.perf_counter() - self.excused_s
        try:
            yield
        finally:
            self.spent_s += max(0, time.perf_counter() - self.excused_s - start_s)

    def measure(self, call: Call, settings: Settings, run: Measure) -> None:
        """Called as the entry of an armed problem expires."""
        if not (candidate := self.candidates.get(_key(call, settings))):
            return
        configs = [config for config in candidate.configs if config.is_compiled(settings)]
        self._end_round(candidate)
        if configs and (measurement := run(configs)):
            if not candidate.pytorch_has_run:
                self._library_s = (self._library_s + measurement.first_call_s) / 2
                # Where PyTorch's kernel serves from now on, the job's next call would have set it up.
                if all(measurement.pytorch_us < (time_us or math.inf) for time_us in measurement.times_us):
                    self.excused_s += measurement.first_call_s
            self._keep(candidate, configs, measurement)
            _expire(candidate)

    def _keep(self, candidate: Candidate, configs: Sequence[Solution], measurement: Measurement) -> None:
        problem, device, settings = candidate.call.problem, candidate.call.device, candidate.settings
        trials, timed = [], []
        for config, time_us in zip(configs, measurement.times_us, strict=True):
            if time_us is None:
                text = "%s: %s [%s] disagreed with PyTorch, and will never run it"
                log.warning(text, problem, config.solver, config.config_text, extra={"topic": text})
            if time_us != math.inf:
                trials.append(config.as_trial(time_us))
            timed.append(replace(config, time_us=time_us or math.inf))
        wrong = [trial for trial in trials if trial.outcome != "ok"]
        candidate.pytorch_has_run = True
        # A disturbed result serves only for want of a better one. It is taken again, and not handed on.
        if trials and (measurement.is_steady or wrong or not candidate.timed):
            records.remember_job_result(problem, device, settings, trials, measurement.pytorch_us)
        if measurement.is_steady:
            candidate.timed = [*sorted(timed, key=lambda solution: solution.time_us or 0), *candidate.timed]
            candidate.stage = min(candidate.stage + 1, len(STAGES) - 1)
        else:
            candidate.rounds = min(candidate.rounds, 2)
        if lasting := trials if measurement.is_steady else wrong:
            store = records.user_records(settings).store_job_result
            self._unstored.append(partial(store, device.name, problem.key, lasting, measurement.pytorch_us))


def _key(call: Call, settings: Settings) -> Hashable:
    return call.problem, call.ordinal, settings


def _expire(candidate: Candidate) -> None:
    for entry in candidate.entries:
        entry.data.max_served = 0


scheduler = Scheduler()
os.register_at_fork(after_in_child=scheduler.__init__)  # type: ignore[misc]  # the parent keeps its thread
atexit.register(scheduler.stop)
