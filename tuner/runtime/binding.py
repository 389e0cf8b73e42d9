"""Chooses for a call and binds it, or says why it stays with the caller's own kernel for now."""

import contextlib
import logging
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from itertools import chain
from typing import Any, NamedTuple

from solvers.cuda import pool
from solvers.problem import Problem
from tuner.runtime import reuse
from tuner.runtime.call import BoundCall, Site
from tuner.runtime.find import NotTunedError, resolve
from tuner.select import misses, records
from tuner.select.choice import Choice, Solution
from tuner.settings import Settings, log

FOREVER = 2**62
EARNING_CALLS = 64  # a shape that has come back this often gets its own best kernel
COMPILING = "its kernel was still compiling"

# Why PyTorch's kernel should run rather than this solution, if it should.
Objection = Callable[[Solution], str | None]


def no_objection(solution: Solution) -> None:
    return None


class Use(NamedTuple):
    """What serves a problem. `source` is a solution's, or the reason why PyTorch runs it."""

    problem: Problem | None
    solver: str
    source: str


class Binding(NamedTuple):
    call: BoundCall | None  # None where PyTorch's kernel runs
    use: Use | None = None  # None for what is not convtune's business
    most_calls: int = FOREVER  # then it is chosen again
    awaited: Sequence[Future[None]] = ()  # and also once these are done

    @property
    def is_provisional(self) -> bool:
        return self.most_calls < FOREVER or bool(self.awaited)


def declined(problem: Problem | None, reason: str) -> Binding:
    log.info("%s: PyTorch's kernel (%s)", problem or "a layer", reason)
    return Binding(None, Use(problem, "pytorch", reason))


def bound(site: Site, solution: Solution, settings: Settings, **limits: Any) -> Binding:
    call = BoundCall(site, solution, settings)
    if log.isEnabledFor(logging.INFO):
        log.info("%s: %s [%s], %s", site.problem, solution.solver, solution.config_text, solution.source)
    return Binding(call, Use(site.problem, solution.solver, solution.source), **limits)


def _choose(site: Site, settings: Settings, may_time: bool) -> Choice:
    """Apply the find mode, and note the problem if it has no record."""
    try:
        choice = resolve(site.problem, site.device, site.ordinal, settings, may_time)
    except NotTunedError:
        misses.note(site.problem, site.device, settings.db)
        raise
    if choice.best.source == "predicted":
        misses.note(site.problem, site.device, settings.db)
    return choice


def _from_near_size(site: Site, layer: Hashable, settings: Settings) -> Binding | None:
    with contextlib.suppress(Exception):  # the usual way will meet it again, and report it
        near = reuse.from_near_size(site, layer, settings)
        if near and not records.has_own(site.problem, site.device, settings):
            misses.note(site.problem, site.device, settings.db, is_passing=True)
            return bound(site, near, settings, most_calls=EARNING_CALLS)
    return None


def _without_waiting(
    site: Site, best: Solution, settings: Settings, has_earned: bool, has_fallback: bool
) -> Binding:
    layer = reuse.layer_key(site, settings, has_fallback)
    lacks_kernels = site.context.uncompiled(best.plan, settings.kernels)
    reused = reuse.nearly_as_good(site, layer, best, settings) if lacks_kernels else None
    limits: dict[str, Any] = {}
    may_settle = lacks_kernels and not has_earned and best.source == "predicted"
    if may_settle and (lasting := reused or reuse.for_varying_sizes(site, layer, best, settings)):
        best, reused, limits = lasting, None, {"most_calls": EARNING_CALLS}
    needed = site.context.uncompiled(best.plan, settings.kernels) if reused or has_fallback else []
    awaited = pool.start(needed, settings.kernels, site.device.architecture)
    for future in awaited:
        if future.done() and (error := future.exception()):
            raise RuntimeError(error)
    if not awaited:
        binding = bound(site, best, settings)
    elif reused:
        binding = bound(site, reused, settings, awaited=awaited)
    else:
        binding = declined(site.problem, COMPILING)._replace(awaited=awaited)
    reuse.remember(layer, best)
    return binding._replace(**limits)


def bind(
    site: Site, settings: Settings, has_earned: bool, objection: Objection | None, waits: bool
) -> Binding:
    """With an `objection` there is PyTorch's kernel to fall back on, and nothing that fails to load raises.

    A call that `waits` gets its best kernel now, as does one where a later switch would do harm.
    """
    is_capturing = site.is_capturing()
    waits |= is_capturing or not site.context or settings.find_mode != "fast" or site.problem.deterministic
    layer = reuse.layer_key(site, settings, objection is not None)
    if not waits and not has_earned and (binding := _from_near_size(site, layer, settings)):
        return binding
    if is_capturing and objection and reuse.from_near_size(site, layer, settings):
        objection = no_objection  # the warm-up ran on ours, and cuDNN may want to time itself on a first call
    choice = _choose(site, settings, may_time=not is_capturing)
    binding, failure = None, None
    # A record may come from another toolchain, or lack its library. Libraries raise what they like.
    for solution in chain([choice.best], choice.others):
        if failure:
            _warn_once(
                site.problem, f"{failure[0]} cannot be loaded, so {solution.solver} is next: {failure[1]}"
            )
        try:
            if reason := objection and objection(solution):
                binding = declined(site.problem, reason)
            elif waits:
                binding = bound(site, solution, settings)
            else:
                binding = _without_waiting(site, solution, settings, has_earned, objection is not None)
            break
        except Exception as error:
            failure = solution.solver, error
    if not binding:
        assert failure
        if not objection:
            raise failure[1]
        _warn_once(site.problem, f"{failure[0]} cannot be loaded, so PyTorch's kernel runs: {failure[1]}")
        binding = declined(site.problem, f"{failure[0]} cannot be loaded")
    return binding if choice.is_final else binding._replace(most_calls=0)


def after_failed_launch(binding: Binding, error: Exception) -> Binding:
    """Libraries load code at its first launch, which a full GPU refuses. If the fault is an earlier kernel's,
    PyTorch's call raises it in PyTorch's own words."""
    if not (binding.call and (use := binding.use) and use.problem):
        return binding
    _warn_once(use.problem, f"{use.solver} cannot be launched, so PyTorch's kernel runs: {error}")
    return declined(use.problem, f"{use.solver} cannot be launched")


_warned: set[str] = set()
_MOST_WARNINGS = 100


def _warn_once(problem: Problem, message: str) -> None:
    """A missing library or compiler fails every layer alike."""
    if message not in _warned and len(_warned) < _MOST_WARNINGS:
        _warned.add(message)
        log.warning("%s: %s", problem, message)
