"""The find modes: what runs a problem, given what is stored."""

import logging
from collections.abc import Hashable
from dataclasses import replace

from solvers import registry
from solvers.device import Device, named_device
from solvers.problem import Problem, as_problem
from tuner import settings as settings_module
from tuner.forks import fork_safe_lock
from tuner.memo import Memo
from tuner.select import records
from tuner.select.choice import Choice, NotTunedError, Solution, cheapest_launch_first
from tuner.select.predict import predict
from tuner.settings import Settings

TIMING_MODES = ("hybrid", "search", "normal")

# What this process has timed. It stands in for a database that cannot be written.
_timed: Memo[list[Solution]] = Memo(8192)
_timing = fork_safe_lock()
# What was predicted while the database was locked. Calls come back for as long as it is.
_provisional: Memo[list[Solution]] = Memo(2048)


class NoSolverError(ValueError):
    """The solver filter or the workspace limit leaves nothing that can run the problem."""


def _limits(settings: Settings) -> str:
    named = {"only_solver": settings.only_solver, "workspace_limit": settings.workspace_limit}
    given = " and ".join(f"{name}={value!r}" for name, value in named.items() if value is not None)
    return f" with {given}" if given else ""


def _choice(solutions: list[Solution], is_final: bool = True) -> Choice:
    best, *others = cheapest_launch_first(solutions, [each.time_us or 0 for each in solutions])
    return Choice(best, others, is_final)


def _predicted(
    problem: Problem, device: Device, settings: Settings, known: records.Known, is_locked: bool
) -> Choice:
    solutions = predict(problem, device, settings, known.unsafe)
    if is_locked:
        key = problem.key, device.name, settings
        _provisional.remember(key, kept := _provisional.get(key) or list(solutions))
        solutions = iter(kept)
    if best := next(solutions, None):
        return Choice(best, solutions)
    reasons = (
        f"{solver.name}: {solver.is_applicable(problem, device).reason or 'no config is within the limit'}"
        for solver in registry.select(settings.only_solver)
    )
    raise NoSolverError(f"nothing runs {problem} on {device.name}{_limits(settings)} ({'; '.join(reasons)})")


def _timed_key(problem: Problem, device: Device, settings: Settings) -> Hashable:
    return problem.key, device.name, *vars(settings).values()


def _time(problem: Problem, device: Device, ordinal: int | None, settings: Settings) -> list[Solution]:
    """Empty if no worker can use the device, as when the caller's job holds all of its memory."""
    from tuner.tuning.api import tune_for_call
    from tuner.tuning.measure.supervisor import CannotMeasureError

    key = _timed_key(problem, device, settings)
    with _timing, settings_module.using(settings):  # a backward pass runs in another thread
        if (solutions := _timed.get(key)) is None:
            try:
                found = tune_for_call(problem, device, ordinal, settings.find_mode)
            except CannotMeasureError as error:
                level = logging.INFO if [] in _timed.values() else logging.WARNING
                settings_module.log.log(level, "%s is not timed: %s", problem, error)
                found = []
            solutions = [Solution(r.solver, r.config, r.time_us, "user", problem, device) for r in found]
            _timed.remember(key, solutions)
            settings_module.renew()
    return solutions


def resolve(
    problem: Problem, device: Device, ordinal: int | None, settings: Settings, may_time: bool
) -> Choice:
    """A choice that was made without a locked database is not final."""
    mode = settings.find_mode
    timed = _timed.get(_timed_key(problem, device, settings)) if mode in TIMING_MODES else None
    if timed and mode == "normal":
        return _choice(timed)
    store = records.user_records(settings)
    unanswered = store.unanswered
    known = records.known(problem, device, settings)
    is_locked = store.unanswered != unanswered
    if mode == "db-only":
        if known.solutions:
            return _choice(known.solutions, not is_locked)
        if is_locked:
            raise NotTunedError(f"cannot look {problem} up: the database {settings.db} stays locked")
        raise NotTunedError(
            f"the find mode is db-only, and there is no record of {problem} on {device.name}"
            f"{_limits(settings)}: `convtune tune --misses` makes one"
        )
    hits = ([] if known.is_overshadowed else known.solutions) or timed
    if hits and mode != "normal":
        return _choice(hits, not is_locked)
    choice = _choice(hits) if hits else _predicted(problem, device, settings, known, is_locked)
    if mode in TIMING_MODES and may_time:
        timed = _time(problem, device, ordinal, settings)
        return _choice(timed) if timed else choice
    return replace(choice, is_final=mode == "fast" and store.unanswered == unanswered)


def find(problem: Problem | str, device: Device | str | int | None = None) -> list[Solution]:
    """The solutions for a problem, best first. The first is what a call would run under the current settings.

    `device` is a name or a GPU's number: by default the caller's current GPU, or else the CPU.
    A device that is not present cannot be timed, so a miss on it is predicted. This never starts CUDA,
    so the process may still fork.
    """
    from tuner.devices import callers_ordinal, device_at, ordinals_named

    parsed = as_problem(problem)
    name = device.name if isinstance(device, Device) else str(device)
    try:
        ordinal = callers_ordinal() if device is None else ordinals_named(name)[0]
        target, is_present = device_at(ordinal), True
    except ValueError:
        if name.removeprefix("cuda:").isdecimal():
            raise
        ordinal, is_present = None, False
        target = device if isinstance(device, Device) else named_device(name)
    choice = resolve(parsed, target, ordinal, settings_module.current(), is_present)
    return [choice.best, *choice.others]
