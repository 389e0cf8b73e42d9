"""The find mode `adaptive`: which problems a job measures, with which configs, and when.

A thread looks at the table twice a second. It has configs compiled for the costliest problems, and when
they are ready and the budget allows, it makes a problem's entry expire. The next call of that problem then
comes to Python, and measures on its own operands. A child process proposes configs and stores results.
"""

import atexit
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from perfdb import Trial
from solvers.cuda import pool
from solvers.plan import LibraryCall
from tuner.log import log
from tuner.memo import Memo
from tuner.runtime import table
from tuner.runtime.budget import Budget
from tuner.runtime.call import Call
from tuner.runtime.offload import Offload
from tuner.runtime.proposals import STAGES, explored, propose, rivals
from tuner.runtime.rounds import HOST_S_PER_SIDE, NEXT_ROUND_S, Candidate, Gains, Measurement
from tuner.select import records
from tuner.select.choice import Solution
from tuner.select.decide import JOB_TIE_RATIO
from tuner.settings import Settings

TICK_S = 0.5
MAX_SECONDS_PER_TICK = 0.02  # budget that has been saved up is spent slowly, so that no step stands out
MIN_CALLS, MIN_TICKS = 16, 6  # a problem keeps coming back after so many calls, and then in so many ticks
MAX_PREPARED = 24  # problems whose configs are being compiled or wait for budget
DECAY = 0.9  # of a problem's count of calls in each tick, so that it says how often it comes now
LIBRARY_CALL_S = 0.02  # cuBLASLt loads code for each new GEMM
PROPOSAL_S = 0.25  # listing a solver's configs, where no child process can do it
# An earlier job's result is trusted, but one bad moment must not last: a long job measures it again.
TRUSTED_S, MAX_AGE_S = 600.0, 7 * 86400

Measure = Callable[[Sequence[Solution]], Measurement | None]  # None if now is not the time


class Scheduler:
    def __init__(self) -> None:
        self.candidates: dict[Hashable, Candidate] = {}
        self.budget, self._gains, self._served = Budget(), Gains(), 0
        self.pytorch_has_run: Memo[bool] = Memo(table.MAX_ENTRIES)  # by key. A first call sets cuDNN up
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
                self.budget.spent_s += time.thread_time() - start_s

    def _store_results(self) -> None:
        while self._unstored:
            self._offload(_store, *self._unstored.pop(0))

    def tick(self, now_s: float) -> None:
        self._store_results()
        entries = table.snapshot()
        served = sum(entry.data.served for entry in entries)
        if served == self._served:
            if now_s > self.budget.active_at_s + NEXT_ROUND_S:
                self._offload.close()
            return
        self._served = served
        self.budget.earn(now_s)
        self._watch(entries)
        recurring = [candidate for candidate in self.candidates.values() if candidate.calls > DECAY]
        clock_s = self.budget.clock_s
        soon = [candidate for candidate in recurring if candidate.due_s <= clock_s + NEXT_ROUND_S]
        if not soon:
            self._offload.close()
        elif not all(candidate.best for candidate in soon):  # their first round will wait for the child
            self._offload.start()
        due = [candidate for candidate in soon if candidate.due_s <= clock_s and candidate.ticks >= MIN_TICKS]
        due.sort(key=self._saving_per_cost, reverse=True)
        left_s = self.budget.left_s
        self._prepare_some(due[:MAX_PREPARED], left_s - self._arm(due, left_s))

    def _saving_per_cost(self, candidate: Candidate) -> float:
        gain = self._gains.expected(candidate, is_costly=self._is_new_to_pytorch(candidate))
        return candidate.calls * candidate.time_us * gain / self._cost_s(candidate)

    def _arm(self, due: Sequence[Candidate], left_s: float) -> float:
        """Gives the time that the armed problems will take."""
        promised_s = sum(self._cost_s(candidate) for candidate in due if candidate.is_armed)
        for candidate in (candidate for candidate in due if candidate.configs and not candidate.is_armed):
            if all(build.done() for build in candidate.builds):
                needed_s = self._cost_s(candidate) + self.budget.reserve_s * self._pays_setup(candidate)
                if promised_s + needed_s > left_s or promised_s > MAX_SECONDS_PER_TICK:
                    break  # cheaper ones must not use up what it is waiting for
                promised_s += self._cost_s(candidate)
                candidate.is_armed = True
                candidate.expire()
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
        due_s = self.budget.clock_s + (TRUSTED_S if is_trusted else 0)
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
            candidate.end_round(self.budget.clock_s)
        elif not configs:
            candidate.due_s = math.inf
        kernels = [kernel for config in configs for kernel in config.plan.kernels]
        candidate.builds = pool.start(kernels, settings.kernels, call.device.architecture)
        steps = (step for config in configs if config is not candidate.best for step in config.plan.steps)
        candidate.loading_s = LIBRARY_CALL_S * sum(isinstance(step, LibraryCall) for step in steps)
        candidate.configs = configs
        candidate.time_us = max([candidate.time_us, *(c.time_us or c.cost_us for c in configs[:1])])

    def _cost_s(self, candidate: Candidate) -> float:
        return candidate.round_s + self.budget.first_call_s * self._pays_setup(candidate)

    def _pays_setup(self, candidate: Candidate) -> bool:
        """Whether to budget for PyTorch's first call, which is not charged if its kernel goes on to serve."""
        return self._is_new_to_pytorch(candidate) and not self._gains.favour_pytorch(candidate)

    def _is_new_to_pytorch(self, candidate: Candidate) -> bool:
        return candidate.call.problem.key not in self.pytorch_has_run

    def is_armed(self, call: Call, settings: Settings) -> bool:
        candidate = self.candidates.get(_key(call, settings))
        return bool(candidate and candidate.is_armed)

    def measure(self, call: Call, settings: Settings, run: Measure) -> None:
        """Called as the entry of an armed problem expires."""
        if not (candidate := self.candidates.get(_key(call, settings))):
            return
        configs = [config for config in candidate.configs if config.is_compiled(settings)]
        candidate.end_round(self.budget.clock_s)
        if configs and (measurement := run(configs)):
            if self._is_new_to_pytorch(candidate):
                self.pytorch_has_run.remember(call.problem.key, True)
                pytorch_wins = JOB_TIE_RATIO * measurement.pytorch_us < measurement.best_us
                self.budget.note_first_call(measurement.first_call_s, pytorch_wins)
            self._keep(candidate, configs, measurement)
            candidate.expire()

    def _keep(self, candidate: Candidate, configs: Sequence[Solution], measurement: Measurement) -> None:
        problem, device, settings = candidate.call.problem, candidate.call.device, candidate.settings
        trials = []
        for config, time_us in zip(configs, measurement.times_us, strict=True):
            if time_us is None:
                text = "%s: %s [%s] disagreed with PyTorch, and will never run it"
                log.warning(text, problem, config.solver, config.config_text, extra={"topic": text})
            if time_us != math.inf:
                trials.append(config.as_trial(time_us))
        wrong = [trial for trial in trials if trial.outcome != "ok"]
        # A disturbed result serves only for want of a better one. It is taken again, and not handed on.
        if trials and (measurement.is_steady or wrong or not candidate.timed):
            records.remember_job_result(problem, device, settings, trials, measurement.pytorch_us)
        if measurement.is_steady or len(wrong) == len(trials):
            self._gains.note(candidate, measurement)
            candidate.advance(configs, measurement)
        else:
            candidate.rounds = min(candidate.rounds, 2)
        if lasting := trials if measurement.is_steady else wrong:
            self._unstored.append((settings, device.name, problem.key, lasting, measurement.pytorch_us))


def _store(
    settings: Settings, device_name: str, key: str, trials: Sequence[Trial], pytorch_us: float
) -> None:
    records.user_records(settings).store_job_result(device_name, key, trials, pytorch_us)


def _key(call: Call, settings: Settings) -> Hashable:
    return call.problem, call.ordinal, settings


scheduler = Scheduler()
os.register_at_fork(after_in_child=scheduler.__init__)  # type: ignore[misc]  # the parent keeps its thread
atexit.register(scheduler.stop)
