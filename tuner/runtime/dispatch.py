"""A call that the C library could not serve: gathers the facts, asks `decide`, binds, runs and caches."""

import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from solvers.cuda import pool
from solvers.cuda.driver import CudaError
from solvers.problem import Problem
from tuner.log import log
from tuner.runtime import table
from tuner.runtime.adaptive import scheduler
from tuner.runtime.call import BoundCall, Call
from tuner.runtime.find import decide_after_search
from tuner.runtime.rounds import Measurement
from tuner.runtime.table import Binding, Entry, Use
from tuner.select import misses, sizes
from tuner.select.choice import NoSolverError, NotTunedError, Solution
from tuner.select.decide import Decision, Facts
from tuner.select.stored import Stored
from tuner.settings import Settings


class Invocation(ABC):
    """One call of a public function or of an operator, with its arrays."""

    has_fallback, is_forced, is_cudnn_enabled = False, False, True  # as in `Facts`

    @abstractmethod
    def parts(self) -> Sequence[Call | Binding]:
        """The problems that it consists of. A part that needs no decision is a binding already."""

    @abstractmethod
    def run(self, bound: Sequence[BoundCall | None]) -> Any:
        """Compute each part with its bound call, or else with the fallback."""

    def measure(
        self, index: int, call: Call, settings: Settings, configs: Sequence[Solution]
    ) -> Measurement | None:
        """Check and time one part's configs beside the fallback, on this call's operands."""
        return None

    def publish(self, entry: Entry) -> bool:
        """Fill in what the C library needs to repeat the call. False if the entry must not be cached."""
        return True


def fallback(problem: Problem | None, reason: str) -> Binding:
    log.info("%s: PyTorch's kernel (%s)", problem or "a layer", reason)
    return Binding(use=Use(problem.key if problem else None, "pytorch", reason))


def unusable_gpu(problem: Problem | None, error: Exception) -> Binding:
    """For a driver or a binding that is too old, say."""
    log.warning("layers stay with PyTorch: %s", str(error))
    return fallback(problem, str(error))


def _failed(
    problem: Problem, solution: Solution | BoundCall, verb: str, error: Exception
) -> dict[Hashable, str]:
    """A missing library or compiler fails every layer alike, and gets one warning."""
    reason = f"{solution.solver} cannot be {verb}"
    log.warning("%s: %s: %s", problem, reason, str(error), extra={"topic": (reason, str(error))})
    return {solution.identity: reason}


def _carry_out(decision: Decision, call: Call, settings: Settings) -> Binding:
    if call.is_companion:
        return Binding(BoundCall(call, decision.solution, settings) if decision.solution else None)
    if not (solution := decision.solution):
        scheduler.pytorch_has_run.remember(call.problem.key, True)
        return fallback(call.problem, decision.reason)
    bound = BoundCall(call, solution, settings)
    if log.isEnabledFor(logging.INFO):
        log.info("%s: %s [%s], %s", call.problem, solution.solver, solution.config_text, solution.source)
    return Binding(bound, Use(call.problem.key, solution.solver, decision.reason))


def _bind(call: Call, facts: Facts, layer: Hashable) -> Binding:
    """A record may come from another toolchain, or lack its library. The next best is then tried."""
    problem, device, settings, last_error = call.problem, call.device, facts.settings, None
    while True:
        try:
            decision = decide_after_search(problem, device, call.ordinal, facts)
        except NotTunedError:
            misses.note(problem, device, settings.db)
            raise
        except NoSolverError as error:
            raise last_error or error from None
        if decision.is_miss:
            misses.note(problem, device, settings.db, is_passing=decision.is_borrowed)
        builds, tried = [], decision.awaited
        try:
            if tried:
                if not (builds := pool.start(tried.plan.kernels, settings.kernels, device.architecture)):
                    continue  # they have just been finished
                for build in builds:
                    if build.done():
                        build.result()
            tried = decision.solution
            binding = _carry_out(decision, call, settings)
        except Exception as error:  # libraries raise what they like
            assert tried
            facts = facts._replace(failures={**facts.failures, **_failed(problem, tried, "loaded", error)})
            last_error = error
            continue
        if decision.lends:
            sizes.remember(layer, decision.lends)
        if (best := decision.best) and best.time_us:
            table.times.remember(problem.key, (best.solver, best.time_us, best.pytorch_us))
        if decision.may_measure:
            scheduler.start()
        return Binding(
            *binding[:2], decision.max_calls, builds, call, best, settings if decision.may_measure else None
        )


def _new_entry(invocation: Invocation, settings: Settings, **known: Any) -> Entry:
    bindings: list[Binding] = []
    for part in invocation.parts():
        if isinstance(part, Binding):
            bindings.append(part)
            continue
        if part.is_companion and not bindings[-1].bound:
            bindings.append(Binding())
            continue
        # A caller with a fallback accepts only some configs, so it keeps a list of its own.
        layer = settings, part.ordinal, invocation.has_fallback, part.problem.without_sizes
        try:
            facts = Facts(
                settings,
                Stored(part.problem, part.device, settings),
                invocation.has_fallback,
                invocation.is_forced,
                invocation.is_cudnn_enabled,
                part.is_capturing(),
                part.is_deterministic,
                part.is_companion,
                part.problem.key in scheduler.pytorch_has_run,
                compiled=part.compiled_kernels(settings),
                other_sizes=sizes.chosen.get(layer, ()),
                can_search=True,
                **known,
            )
            bindings.append(_bind(part, facts, layer))
        except (RuntimeError, ImportError, OSError) as error:
            if not invocation.has_fallback:
                raise
            bindings.append(unusable_gpu(part.problem, error))
    return Entry(bindings)


def _renewed(invocation: Invocation, expired: Entry, settings: Settings) -> Entry:
    """Measures first, where that is what the entry expired for."""
    calls = enumerate(binding.call if binding.measure_under else None for binding in expired.bindings)
    armed = [(index, call) for index, call in calls if call and scheduler.is_armed(call, settings)]
    with scheduler.budget.charging() if armed else contextlib.nullcontext():
        for index, call in armed:
            scheduler.measure(call, settings, partial(invocation.measure, index, call, settings))
        return _new_entry(invocation, settings, is_hot=expired.is_hot)


def serve(invocation: Invocation, key: Hashable, settings: Settings, epoch: int) -> Any:
    """Run a call with its cached entry, or with a new one."""
    cached, failures = table.entries.get(key), dict[Hashable, str]()
    if cached and cached.is_usable():
        entry = cached
    else:
        entry = _renewed(invocation, cached, settings) if cached else _new_entry(invocation, settings)
    while True:
        ours = [binding.bound for binding in entry.bindings if binding.bound and binding.use]
        try:
            result = invocation.run(entry.bound)
            break
        except CudaError as error:
            # cuBLASLt loads code at its first launch, which a full GPU refuses. If the fault is an
            # earlier kernel's, PyTorch's call raises it in the end, in PyTorch's own words.
            if not (ours and invocation.has_fallback):
                raise
            for bound in ours:
                failures |= _failed(bound.call.problem, bound, "launched", error)
            entry = _new_entry(invocation, settings, is_hot=True, failures=failures)
        except Exception as error:
            workspace_bytes = max((bound.workspace_bytes for bound in ours), default=0)
            if not (workspace_bytes and isinstance(error, ours[0].call.library.out_of_memory)):
                raise
            mode = "db-only" if settings.find_mode == "db-only" else "fast"  # a search needs memory too
            settings = replace(settings, workspace_limit=workspace_bytes // 2, find_mode=mode)
            try:
                entry = _new_entry(invocation, settings, is_hot=True, is_short_of_memory=True)
            except (NoSolverError, NotTunedError):
                raise error from None
    table.count_call(entry)
    if entry is not cached:
        table.add(key if invocation.publish(entry) else None, entry, epoch)
    return result
