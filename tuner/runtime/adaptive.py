"""The find mode `adaptive`: which problems a job measures, with which configs, and when.

A thread looks at the table twice a second. It has configs compiled for the costliest problems, and when
they are ready and the budget allows, it makes a problem's entry expire. The next call of that problem then
comes to Python, and measures on its own operands. A child process proposes configs and stores results.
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
from typing import Any, NamedTuple

from perfdb import Trial
from solvers.cuda import pool
from solvers.plan import LibraryCall
from tuner.log import log
from tuner.memo import Memo
from tuner.runtime import table
from tuner.runtime.call import Call
from tuner.runtime.offload import Offload
from tuner.runtime.proposals import STAGES, explored, propose, rivals
from tuner.select import records
from tuner.select.choice import Solution
from tuner.select.decide import JOB_TIE_RATIO
from tuner.settings import Settings

SHARE = 0.027  # of the time that the job has been running. The rest of 3% is for what estimates miss
TICK_S = 0.5
MAX_PAUSE_S = 2.0  # a longer gap between calls is idleness, which earns no budget
MAX_SECONDS_PER_TICK = 0.02  # budget that has been saved up is spent slowly, so that no step stands out
MIN_CALLS, MIN_TICKS = 16, 6  # a problem keeps coming back after so many calls, and then in so many ticks
MAX_PREPARED = 24  # problems whose configs are being compiled or wait for budget
DECAY = 0.9  # of a problem's count of calls in each tick, so that it says how often it comes now
RUNS_PER_SIDE = 4  # a check and three samples
HOST_S_PER_SIDE = 0.004  # with its share of loading the kernel and of deciding again
# PyTorch's first call of a problem sets cuDNN up. That mostly takes milliseconds, but it may load or compile
# kernels. So beside the usual time, the budget must have a reserve for the worst of the recent ones.
FIRST_CALL_S, MIN_RESERVE_S = 0.1, 0.5
LIBRARY_CALL_S = 0.02  # cuBLASLt loads code for each new GEMM
PROPOSAL_S = 0.25  # listing a solver's configs, where no child process can do it
NARROW_WIN = 0.8  # of the other side's time
MAX_GAIN = 3.0  # that one result can promise for other problems of its kind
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
    ticks: int = 0  # in which it was called
    time_us: float = 0.0  # of one call, as far as is known
    is_ours: bool = False  # whether our kernel serves it
    best: Solution | None = None  # of ours, as in `Decision`
    rounds: int = 0
    stage: int = 0  # among `STAGES`
    timed: list[Solution] = field(default_factory=list)  # in any round, the fastest of the last one first
    configs: list[Solution] = field(default_factory=list)  # for the next round
    builds: Sequence[Future[None]] = ()
    loading_s: float = 0.0  # of the libraries that they call
    is_armed: bool = False  # its next call measures

    @property
    def has_lasted(self) -> bool:
        return self.ticks >= MIN_TICKS


class Scheduler:
    def __init__(self) -> None:
        self.candidates: dict[Hashable, Candidate] = {}
        self.clock_s = self.spent_s = 0.0  # how long the job has been making calls, and measuring
        self.excused_s = 0.0  # time within measurements that the job would have spent anyway
        self._served, self._active_at_s = 0, math.inf
        self._first_call_s, self._reserve_s = FIRST_CALL_S, MIN_RESERVE_S
        self.pytorch_has_run: Memo[bool] = Memo(table.MAX_ENTRIES)  # by key. A first call sets cuDNN up
        # By `_kind`. Each starts with a hopeful one, so that every kind gets its turn.
        self._gains: dict[Hashable, list[float]] = defaultdict(lambda: [1.0])
        self._offload = Offload()
        self._unstored: list[tuple[Any, ...]] = []  # the arguments of `_store`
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
        self._offload.cancel()
        if self._thread and self._thread.is_alive():
            self._thread.join()
        self._store_results()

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

    def _store_results(self) -> None:
        while self._unstored:
            self._offload(_store, *self._unstored.pop(0))

    def tick(self, now_s: float) -> None:
        self._store_results()
        entries = table.snapshot()
        served = sum(entry.data.served for entry in entries)
        if served == self._served:
            if now_s > self._active_at_s + NEXT_ROUND_S:
                self._offload.close()
            return
        self.clock_s += min(max(0, now_s - self._active_at_s), MAX_PAUSE_S)
        self._served, self._active_at_s = served, now_s
        self._watch(entries)
        recurring = [candidate for candidate in self.candidates.values() if candidate.calls > DECAY]
        soon = [candidate for candidate in recurring if candidate.due_s <= self.clock_s + NEXT_ROUND_S]
        if not soon:
            self._offload.close()
        elif not all(candidate.best for candidate in soon):  # their first round will wait for the child
            self._offload.start()
        due = [candidate for candidate in soon if candidate.due_s <= self.clock_s and candidate.has_lasted]
        due.sort(key=self._rank)
        left_s = SHARE * self.clock_s - self.spent_s
        self._prepare_some(due[:MAX_PREPARED], left_s - self._arm(due, left_s))

    def _rank(self, candidate: Candidate) -> tuple[int, float]:
        """Every problem has a first round before any has a second. First goes the one that promises to save
        most for each second of measuring, judging by its time and by what others of its kind have gained."""
        gains = self._gains[_kind(candidate)]
        saving_us = candidate.calls * candidate.time_us * sum(gains) / len(gains)
        return candidate.rounds, -saving_us / self._cost_s(candidate)

    def _arm(self, due: Sequence[Candidate], left_s: float) -> float:
        """Gives the time that the armed problems will take."""
        promised_s = sum(self._cost_s(candidate) for candidate in due if candidate.is_armed)
        for candidate in (candidate for candidate in due if candidate.configs and not candidate.is_armed):
            if all(build.done() for build in candidate.builds):
                needed_s = self._cost_s(candidate) + self._reserve_s * self._is_new_to_pytorch(candidate)
                if promised_s + needed_s > left_s or promised_s > MAX_SECONDS_PER_TICK:
                    break  # cheaper ones must not use up what it is waiting for
                promised_s += self._cost_s(candidate)
                candidate.is_armed = True
                _expire(candidate)
        return promised_s

    def _prepare_some(self, due: Sequence[Candidate], left_s: float) -> None:
        spent_at_s, next_tick_s = time.thread_time() + left_s, time.monotonic() + TICK_S
        for candidate in (candidate for candidate in due if not candidate.configs):
            is_slow = STAGES[candidate.stage] is explored and self._offload.has_failed
            needed_s = PROPOSAL_S if is_slow else HOST_S_PER_SIDE
            if time.thread_time() + needed_s > spent_at_s or time.monotonic() > next_tick_s:
                break
            self._prepare(candidate)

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
                calls = sum(calls for _, _, calls in uses)
                candidate.calls = DECAY * candidate.calls + calls
                candidate.ticks += calls > 0
                candidate.is_armed &= candidate.calls > DECAY
                candidate.is_ours, candidate.best = bool(uses[0][1].bound), uses[0][1].best
        self.candidates = candidates

    def _admit(self, binding: table.Binding) -> Candidate:
        call, settings, best = binding.call, binding.measure_under, binding.best
        assert call and settings
        is_trusted = best and time.time() - best.measured_at < MAX_AGE_S
        due_s = self.clock_s + (TRUSTED_S if is_trusted else 0)
        time_us = (best.time_us or best.cost_us) if best else call.problem.floor_us(call.device)
        return Candidate(call, settings, due_s, time_us=time_us)

    def _prepare(self, candidate: Candidate) -> None:
        call, settings = candidate.call, candidate.settings
        if candidate.best and not candidate.stage:
            configs = [candidate.best]
        else:
            configs = propose(self._offload, candidate.stage, candidate.timed, call, settings)
        if not configs and STAGES[candidate.stage] is rivals:
            candidate.stage += 1
            self._end_round(candidate)
        elif not configs:
            candidate.due_s = math.inf
        kernels = [kernel for config in configs for kernel in config.plan.kernels]
        candidate.builds = pool.start(kernels, settings.kernels, call.device.architecture)
        steps = (step for config in configs if config is not candidate.best for step in config.plan.steps)
        candidate.loading_s = LIBRARY_CALL_S * sum(isinstance(step, LibraryCall) for step in steps)
        candidate.configs = configs
        candidate.time_us = max([candidate.time_us, *(c.time_us or c.cost_us for c in configs[:1])])

    def _cost_s(self, candidate: Candidate) -> float:
        side_s = HOST_S_PER_SIDE + RUNS_PER_SIDE * candidate.time_us / 1e6
        set_up_s = self._first_call_s * self._is_new_to_pytorch(candidate) + candidate.loading_s
        return (1 + max(1, len(candidate.configs))) * side_s + set_up_s

    def _is_new_to_pytorch(self, candidate: Candidate) -> bool:
        return candidate.call.problem.key not in self.pytorch_has_run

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
            if self._is_new_to_pytorch(candidate):
                self.pytorch_has_run.remember(call.problem.key, True)
                self._note_first_call(measurement)
            self._keep(candidate, configs, measurement)
            _expire(candidate)

    def _note_first_call(self, measurement: Measurement) -> None:
        """Where PyTorch's kernel serves from now on, the job's next call would have set it up anyway."""
        ours_us = min(time_us or math.inf for time_us in measurement.times_us)
        first_call_s = measurement.first_call_s
        charged_s = 0 if JOB_TIE_RATIO * measurement.pytorch_us < ours_us else first_call_s
        self.excused_s += first_call_s - charged_s
        self._first_call_s = (self._first_call_s + first_call_s) / 2
        self._reserve_s = max(MIN_RESERVE_S, DECAY * self._reserve_s, charged_s)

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
        # A disturbed result serves only for want of a better one. It is taken again, and not handed on.
        if trials and (measurement.is_steady or wrong or not candidate.timed):
            records.remember_job_result(problem, device, settings, trials, measurement.pytorch_us)
        if measurement.is_steady or len(wrong) == len(trials):
            if not candidate.stage:
                self._gains[_kind(candidate)].append(_gain(candidate, measurement))
            candidate.timed = [*sorted(timed, key=lambda solution: solution.time_us or 0), *candidate.timed]
            candidate.stage = min(candidate.stage + 1, len(STAGES) - 1)
        else:
            candidate.rounds = min(candidate.rounds, 2)
        if lasting := trials if measurement.is_steady else wrong:
            self._unstored.append((settings, device.name, problem.key, lasting, measurement.pytorch_us))


def _store(
    settings: Settings, device_name: str, key: str, trials: Sequence[Trial], pytorch_us: float
) -> None:
    records.user_records(settings).store_job_result(device_name, key, trials, pytorch_us)


def _kind(candidate: Candidate) -> Hashable:
    problem, best = candidate.call.problem, candidate.best
    return problem.operation, problem.direction, best.solver if best else None


def _gain(candidate: Candidate, first_round: Measurement) -> float:
    """How much longer the serving side took than the other. A narrow win counts a little, as a sign that
    others of its kind may lose."""
    ours_us, pytorch_us = first_round.times_us[0] or math.inf, first_round.pytorch_us
    ratio = ours_us / pytorch_us if candidate.is_ours else pytorch_us / ours_us
    return min(max(0, ratio - NARROW_WIN), MAX_GAIN)


def _key(call: Call, settings: Settings) -> Hashable:
    return call.problem, call.ordinal, settings


def _expire(candidate: Candidate) -> None:
    for entry in candidate.entries:
        entry.data.max_served = 0


scheduler = Scheduler()
os.register_at_fork(after_in_child=scheduler.__init__)  # type: ignore[misc]  # the parent keeps its thread
atexit.register(scheduler.stop)
