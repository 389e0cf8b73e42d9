"""The find mode `adaptive`: which problems a job measures, with which configs, and when.

A thread looks at the table twice a second. It has configs compiled for the costliest problems, and when
they are ready and the budget allows, it makes a problem's entry expire. The next call of that problem then
comes to Python, and measures on its own operands. The thread stores the result.
"""

import atexit
import math
import os
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from solvers.cuda import pool
from solvers.plan import LibraryCall
from solvers.registry import all_solvers
from tuner.log import log
from tuner.runtime import table
from tuner.runtime.call import Call
from tuner.select import records
from tuner.select.choice import Solution
from tuner.select.stored import Stored
from tuner.settings import Settings
from tuner.tuning.search.surrogate import Surrogate

SHARE = 0.025  # of the time that the job has been running. The rest of 3% is for what estimates miss
TICK_S = 0.5
MAX_PAUSE_S = 2.0  # a longer gap between calls is idleness, which earns no budget
MAX_SECONDS_PER_TICK = 0.1  # of measurements that start together, so that no request sees a long stall
MIN_CALLS, MIN_AGE_S = 16, 2.0  # a problem keeps coming back once it has come so often, over so long
MAX_PREPARED = 24  # problems whose configs are being compiled or wait for budget
CONFIGS_PER_ROUND = 3
MAX_COST_RATIO = 3.0  # a config that is expected to be this much slower than the best is not worth a try
RUNS_PER_SIDE = 4  # a check and three samples
HOST_S_PER_SIDE = 0.002
# PyTorch's first call loads cuDNN, and a first GEMM cuBLASLt. Listing a solver's configs is slow too.
LIBRARY_S, PROPOSAL_S = 0.25, 0.25
NEXT_ROUND_S = 10.0  # and twice as long after each round
# An earlier job's result is trusted, but one bad moment must not last: a long job measures it again.
TRUSTED_S, MAX_AGE_S = 600.0, 7 * 86400


class Measurement(NamedTuple):
    times_us: Sequence[
        float | None
    ]  # for each config, None where it was wrong, and infinite where it did not run
    pytorch_us: float
    is_steady: bool  # False if other work on the GPU disturbed the samples


@dataclass(eq=False)
class Candidate:
    """A problem that a job may measure."""

    call: Call
    settings: Settings
    due_s: float  # by the scheduler's clock
    entries: list[table.Entry] = field(default_factory=list)
    calls: int = 0
    time_us: float = 0.0  # of one call, as far as is known
    pytorch_has_run: bool = False
    rounds: int = 0
    timed: list[Solution] = field(default_factory=list)  # in any round, the fastest of the last one first
    configs: list[Solution] = field(default_factory=list)  # for the next round
    builds: Sequence[Future[None]] = ()
    is_armed: bool = False  # its next call measures


class Scheduler:
    def __init__(self) -> None:
        self.candidates: dict[Hashable, Candidate] = {}
        self.clock_s = self.spent_s = 0.0  # how long the job has been making calls, and measuring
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
        # Every problem has a first round before any has a second. Costly ones go first.
        due = [each for each in self.candidates.values() if each.due_s <= self.clock_s and each.calls]
        due.sort(key=lambda each: (each.rounds, -each.calls * each.time_us))
        armed_s = 0.0
        for candidate in due[:MAX_PREPARED]:
            left_s = SHARE * self.clock_s - self.spent_s - armed_s
            if not candidate.configs:
                start_s = time.thread_time()
                if left_s > (PROPOSAL_S if candidate.timed else HOST_S_PER_SIDE):
                    self._prepare(candidate)
                armed_s += time.thread_time() - start_s
            elif all(build.done() for build in candidate.builds):
                cost_s = self._cost_s(candidate)
                if cost_s > left_s or armed_s > MAX_SECONDS_PER_TICK:
                    break  # cheaper ones must not use up what it is waiting for
                armed_s += cost_s
                candidate.is_armed = True
                _expire(candidate)

    def _watch(self, entries: Sequence[table.Entry]) -> None:
        earlier, self.candidates = self.candidates, {}
        for known in earlier.values():
            known.entries, known.calls, known.is_armed = [], 0, False
        for entry in entries:
            calls, entry.served_at_last_tick = (
                entry.data.served - entry.served_at_last_tick,
                entry.data.served,
            )
            for binding in entry.bindings:
                if not (binding.call and (settings := binding.measure_under)):
                    continue
                key = binding.call.problem, binding.call.ordinal, settings
                candidate = self.candidates.get(key) or earlier.get(key)
                if not candidate and entry.data.served >= MIN_CALLS:
                    candidate = self._admit(binding.call, settings, binding.best)
                if candidate:
                    self.candidates[key] = candidate
                    candidate.entries.append(entry)
                    candidate.calls += calls
                    candidate.pytorch_has_run |= not binding.bound

    def _admit(self, call: Call, settings: Settings, best: Solution | None) -> Candidate:
        is_trusted = best and time.time() - best.measured_at < MAX_AGE_S
        due_s = self.clock_s + (TRUSTED_S if is_trusted else MIN_AGE_S)
        time_us = (best.time_us or best.cost_us) if best else call.problem.floor_us(call.device)
        return Candidate(call, settings, due_s, time_us=time_us)

    def _prepare(self, candidate: Candidate) -> None:
        call, settings = candidate.call, candidate.settings
        stored = Stored(call.problem, call.device, settings)
        configs = _proposals(candidate, stored) if candidate.timed else _likeliest(stored)
        if not configs:
            candidate.due_s = math.inf
        kernels = [kernel for config in configs for kernel in config.plan.kernels]
        candidate.builds = pool.start(kernels, settings.kernels, call.device.architecture)
        candidate.configs = configs

    def _cost_s(self, candidate: Candidate) -> float:
        times_us = [candidate.time_us, *(config.time_us or config.cost_us for config in candidate.configs)]
        sides_s = sum(HOST_S_PER_SIDE + RUNS_PER_SIDE * time_us / 1e6 for time_us in times_us)
        return sides_s + (0 if candidate.pytorch_has_run else self._library_s)

    def measure(self, call: Call, settings: Settings, run: Callable[[Sequence[Solution]], object]) -> None:
        """Called as an entry expires. `run` gives a `Measurement`, or None if now is not the time."""
        candidate = self.candidates.get((call.problem, call.ordinal, settings))
        if not (candidate and candidate.is_armed):
            return
        configs = [config for config in candidate.configs if config.is_compiled(settings)]
        candidate.is_armed, candidate.configs = False, []
        candidate.due_s = self.clock_s + NEXT_ROUND_S * 2**candidate.rounds
        candidate.rounds += 1
        if configs and isinstance(measurement := run(configs), Measurement):
            self._keep(candidate, configs, measurement)
            _expire(candidate)

    def charge(self, seconds: float, first_call_s: float | None = None) -> None:
        """`first_call_s` is the part that PyTorch's first call of the problem took."""
        self.spent_s += seconds
        if first_call_s is not None:
            self._library_s = (self._library_s + first_call_s) / 2

    def _keep(self, candidate: Candidate, configs: Sequence[Solution], measurement: Measurement) -> None:
        problem, device, store = candidate.call.problem, candidate.call.device, candidate.settings
        trials = []
        for config, time_us in zip(configs, measurement.times_us, strict=True):
            if time_us is None:
                text = "%s: %s [%s] disagreed with PyTorch, and will never run it"
                log.warning(text, problem, config.solver, config.config_text, extra={"topic": text})
            if time_us != math.inf:  # it did not load, or had no room
                trials.append(config.as_trial(time_us))
        records.remember_job_result(problem, device, store, trials, measurement.pytorch_us)
        timed = [_timed(config, us) for config, us in zip(configs, measurement.times_us, strict=True)]
        candidate.timed = [*sorted(timed, key=lambda each: each.time_us or 0), *candidate.timed]
        candidate.pytorch_has_run = True
        if not measurement.is_steady:  # it serves for now, but is measured again and not handed on
            candidate.timed, candidate.rounds = [], min(candidate.rounds, 2)
            trials = [trial for trial in trials if trial.outcome != "ok"]
        if trials:
            database = records.user_records(store)
            self._unstored.append(
                lambda: database.store_job_result(device.name, problem.key, trials, measurement.pytorch_us)
            )


def _timed(config: Solution, time_us: float | None) -> Solution:
    return Solution(config.solver, config.config, time_us or math.inf, "job", config.problem, config.device)


def _expire(candidate: Candidate) -> None:
    for entry in candidate.entries:
        entry.data.max_served = 0


def _likeliest(stored: Stored) -> list[Solution]:
    """What serves now or would, and the other solvers' best. Loading a library is left to later rounds."""
    ranked: dict[str, Solution] = {}
    for solution in (*stored.records, *stored.predictions):
        ranked.setdefault(solution.solver, solution)
    if not ranked:
        return []
    first, *others = ranked.values()
    rivals = [
        other
        for other in others
        if other.cost_us <= MAX_COST_RATIO * first.cost_us
        and not any(isinstance(step, LibraryCall) for step in other.plan.steps)
    ]
    return [first, *rivals][:CONFIGS_PER_ROUND]


def _proposals(candidate: Candidate, stored: Stored) -> list[Solution]:
    """The fastest so far, solvers that have had no turn, and what the search's surrogate expects most of."""
    best, settings = candidate.timed[0], candidate.settings
    problem, device, solver = best.problem, best.device, all_solvers()[best.solver]
    tried = {solution.identity: solution for solution in reversed(candidate.timed)}
    own = [solution for solution in tried.values() if solution.solver == solver.name]
    untried = (
        Solution(solver.name, c, None, "predicted", problem, device) for c in solver.configs(problem, device)
    )
    space = [*own, *(solution for solution in untried if solution.identity not in tried)]
    costs_us = np.array([solver.cost_us(problem, device, solution.config) for solution in space])
    surrogate = Surrogate(solver.parameters, [solution.config for solution in space], costs_us)
    for index, solution in enumerate(own):
        surrogate.expect(index)
        surrogate.observe(index, solution.time_us or math.inf)
    has_time = best.time_us != math.inf
    prospects = surrogate.prospects((has_time and best.time_us) or best.cost_us, may_give_up=has_time)
    solvers_tried = {solution.solver for solution in tried.values()}
    others = [
        other
        for other in stored.predictions
        if other.solver not in solvers_tried and other.cost_us <= MAX_COST_RATIO * best.cost_us
    ]
    proposed = [*others[:1], *(space[index] for _, index in sorted(prospects, reverse=True))]
    allowed = [each for each in proposed if each.fits(settings) and not stored.is_unsafe(each)]
    return [*[best] * has_time, *allowed[:CONFIGS_PER_ROUND]]


scheduler = Scheduler()
os.register_at_fork(after_in_child=scheduler.__init__)  # type: ignore[misc]  # the parent keeps its thread
atexit.register(scheduler.stop)
