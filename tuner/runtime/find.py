"""`tuner.find`, and the searches that some find modes make a call wait for."""

from collections.abc import Sequence

from solvers.device import Device, named_device
from solvers.problem import Problem, as_problem
from tuner import settings as settings_module
from tuner.devices import callers_ordinal, device_at, ordinals_named
from tuner.forks import fork_safe_lock
from tuner.log import log
from tuner.memo import Memo
from tuner.select.choice import Solution, fastest_first
from tuner.select.decide import SEARCHING_MODES, Decision, Facts, decide
from tuner.select.stored import Stored
from tuner.settings import Settings

# What this process has searched. It stands in for a database that cannot be written.
_searched: Memo[Sequence[Solution]] = Memo(8192)
_searching = fork_safe_lock()


def _search(problem: Problem, device: Device, ordinal: int | None, settings: Settings) -> Sequence[Solution]:
    """Empty if no worker can use the device, as when the caller's job holds all of its memory."""
    from tuner.tuning.api import tune_for_call  # Optuna is slow to load
    from tuner.tuning.measure.supervisor import CannotMeasureError

    try:
        with settings_module.using(settings):  # a backward pass runs in another thread
            found = tune_for_call(problem, device, ordinal, settings.find_mode)
    except CannotMeasureError as error:
        log.warning("%s is not timed: %s", problem, str(error), extra={"topic": "not timed"})
        return []
    return fastest_first([Solution(r.solver, r.config, r.time_us, "user", problem, device) for r in found])


def decide_after_search(problem: Problem, device: Device, ordinal: int | None, facts: Facts) -> Decision:
    if facts.settings.find_mode not in SEARCHING_MODES:
        return decide(problem, device, facts)
    key = problem.key, device.name, *vars(facts.settings).values()
    decision = decide(problem, device, facts._replace(searched=_searched.get(key)))
    if not decision.needs_search:
        return decision
    with _searching:
        if (searched := _searched.get(key)) is None:
            _searched.remember(key, searched := _search(problem, device, ordinal, facts.settings))
            settings_module.renew()
    return decide(problem, device, facts._replace(searched=searched))


def find(problem: Problem | str, device: Device | str | int | None = None) -> list[Solution]:
    """The solutions for a problem, best first. The first is what a call would run under the current settings.

    `device` is a name or a GPU's number: by default the caller's current GPU, or else the CPU.
    A device that is not present cannot be timed, so a miss on it is predicted. This never starts CUDA,
    so the process may still fork.
    """
    parsed, settings = as_problem(problem), settings_module.current()
    name = device.name if isinstance(device, Device) else str(device)
    try:
        ordinal = callers_ordinal() if device is None else ordinals_named(name)[0]
        target, is_present = device_at(ordinal), True
    except ValueError:
        if name.removeprefix("cuda:").isdecimal():
            raise
        ordinal, is_present = None, False
        target = device if isinstance(device, Device) else named_device(name)
    facts = Facts(settings, Stored(parsed, target, settings), can_search=is_present)
    decision = decide_after_search(parsed, target, ordinal, facts)
    assert decision.solution
    return [decision.solution, *decision.runners_up]
