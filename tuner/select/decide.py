"""The one decision: what runs a problem, why, and until when. It is pure, and needs no GPU.

Every reason why a problem stays with PyTorch is written here. A call that is no problem of ours at all,
such as one in float64, never gets this far: `usage()` then gives the message of the argument check.
"""

import math
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from solvers import registry
from solvers.device import Device
from solvers.plan import Kernel
from solvers.problem import Problem
from tuner.select import sizes
from tuner.select.choice import NoSolverError, NotTunedError, Solution
from tuner.select.stored import Stored
from tuner.settings import Settings

SEARCHING_MODES = ("hybrid", "search", "normal")
PREDICTING_MODES = ("adaptive", "fast")
FOREVER = 2**62
# A shape that has come this often is hot. It is then worth a kernel of its own, and borrows no longer.
HOT_CALLS = 64
# Within this ratio of sizes, a config is borrowed with no prediction. The levels of an image pyramid
# are 4 apart, and each deserves its own.
NEAR_RATIO = 2.0
# From further away, it may cost this much more than the best. A launch hides the microseconds.
SLOWER_RATIO, SLOWER_US = 1.3, 10.0
# A job's few samples cannot tell times this close apart. Ours then serves, as it costs the host less.
JOB_TIE_RATIO = 1.02
# A prediction that costs more floors than this is a shape that no solver was made for, unless it is near its
# solver's own floor.
MAX_FLOORS, MAX_OWN_FLOORS = 16, 3


class Facts(NamedTuple):
    """The defaults describe a caller that only asks, such as `tuner.find`."""

    settings: Settings
    stored: Stored
    has_fallback: bool = False  # PyTorch's kernel can run in place of ours
    is_forced: bool = False
    is_cudnn_enabled: bool = True
    is_capturing: bool = False  # a CUDA graph will repeat whatever runs now
    is_deterministic: bool = False
    is_companion: bool = False  # see `_for_companion`
    has_pytorch_run: bool = False  # this very problem, in this process
    is_hot: bool = False
    is_short_of_memory: bool = False  # a workspace did not fit, and `settings` has a lower limit for it
    compiled: Container[Kernel] | None = None  # None where the caller can wait for the compiler
    other_sizes: Sequence[Solution] = ()  # what was chosen for this layer at other sizes
    searched: Sequence[Solution] | None = None  # what this process's search found, once it has run
    can_search: bool = False
    failures: Mapping[Hashable, str] = {}  # why configs did not load or launch, by `Solution.identity`


class Decision(NamedTuple):
    solution: Solution | None  # None where PyTorch's kernel runs
    reason: str  # the solution's source, or why PyTorch's kernel runs
    max_calls: int = FOREVER  # decide again after so many calls,
    awaited: Solution | None = None  # or when this has been compiled in the background
    needs_search: bool = False  # search first, and then decide again
    is_miss: bool = False  # the problem has no record
    is_borrowed: bool = False  # from a near size, with no look at this one
    lends: Solution | None = None  # what the layer's other sizes may borrow from now on
    best: Solution | None = None  # of ours, also where something else runs
    may_measure: bool = False  # the job may time configs beside PyTorch's kernel, and then decides again
    runners_up: Iterable[Solution] = ()  # worked out on demand


def decide(problem: Problem, device: Device, facts: Facts) -> Decision:
    """Raises NotTunedError in db-only, and NoSolverError where there is neither a solver nor a fallback."""
    mode, stored = facts.settings.find_mode, facts.stored
    if facts.is_companion:
        return _for_companion(problem, device, facts)
    if not facts.is_cudnn_enabled:
        return Decision(None, "cuDNN is switched off")
    if _has_choice(facts) and not device.is_gpu:
        return Decision(None, "PyTorch's CPU kernels are faster")
    if _has_choice(facts) and mode in PREDICTING_MODES and not _is_checked(facts):
        reason = "no kernel has been checked on" if mode == "adaptive" else "no records are shipped for"
        decision = Decision(None, f"untuned, and {reason} {device.name}", is_miss=True, may_measure=True)
    else:
        decision = _from_near_size(problem, device, facts) or _from_ranking(problem, device, facts)
    if decision.may_measure and (mode != "adaptive" or facts.is_deterministic or not _has_choice(facts)):
        decision = decision._replace(may_measure=False)
    is_search_put_off = mode in SEARCHING_MODES and facts.searched is None and _wants_search(facts)
    return decision._replace(max_calls=0) if stored.is_locked or is_search_put_off else decision


def _for_companion(problem: Problem, device: Device, facts: Facts) -> Decision:
    """For a small kernel with nothing to choose, such as a bias's gradient, that runs only beside another of
    ours. It is part of that layer's call, so it has no records, misses or row in `usage()` of its own."""
    if _has_choice(facts) and not facts.stored.ships_for_architecture:
        return Decision(None, f"no kernel has been checked on {device.name}")
    for solver in registry.applicable(problem, device, facts.settings.only_solver):
        only = Solution(solver.name, {}, None, "predicted", problem, device)
        if solver.parameters or only.identity in facts.failures or not only.fits(facts.settings):
            continue
        if _may_switch(facts) and not _is_compiled(only, facts):
            return Decision(None, "its kernel was still compiling", awaited=only)
        return Decision(only, only.source)
    return Decision(None, "no solver can run it")


def _has_choice(facts: Facts) -> bool:
    return facts.has_fallback and not facts.is_forced


def _is_checked(facts: Facts) -> bool:
    """Whether our kernels are known to be right here: on this architecture, or for this very problem."""
    stored = facts.stored
    if stored.ships_for_architecture:
        return True
    if facts.settings.find_mode == "fast":
        return bool(stored.records)
    return bool(_records(facts)) and stored.are_records_own


def _may_switch(facts: Facts) -> bool:
    """Whether something else may run until the best is compiled. A switch changes the rounding."""
    must_wait = facts.is_forced or facts.is_capturing or facts.is_deterministic or facts.compiled is None
    return facts.settings.find_mode in PREDICTING_MODES and not must_wait


def _is_compiled(solution: Solution, facts: Facts) -> bool:
    return all(kernel in (facts.compiled or ()) for kernel in solution.plan.kernels)


def _ready(problem: Problem, device: Device, facts: Facts, max_ratio: float) -> Iterator[Solution]:
    """Other sizes' configs that can run this one at once."""
    for solution in sizes.borrowed(problem, device, facts.other_sizes, max_ratio):
        is_allowed = solution.identity not in facts.failures and solution.fits(facts.settings)
        if is_allowed and _is_compiled(solution, facts):
            yield solution


def _from_near_size(problem: Problem, device: Device, facts: Facts) -> Decision | None:
    if facts.is_hot or not _may_switch(facts):
        return None
    near = next(_ready(problem, device, facts, NEAR_RATIO), None)
    if not near or facts.stored.has_record:
        return None
    return Decision(near, near.source, HOT_CALLS, is_miss=True, is_borrowed=True)


def _records(facts: Facts) -> Sequence[Solution]:
    """A record that leads only because its rival is gone is worse than a prediction."""
    is_outranked = facts.stored.has_lost_its_winner and facts.settings.find_mode != "db-only"
    return () if is_outranked else facts.stored.records


def _is_tuned(records: Sequence[Solution]) -> bool:
    """A job measures only a few configs, so a search can still do better."""
    return bool(records) and records[0].source != "job"


def _wants_search(facts: Facts) -> bool:
    return facts.settings.find_mode == "normal" or not _is_tuned(_records(facts))


def _from_ranking(problem: Problem, device: Device, facts: Facts) -> Decision:
    mode, records = facts.settings.find_mode, _records(facts)
    if mode in SEARCHING_MODES and _wants_search(facts):
        if facts.searched is None and facts.can_search and not facts.is_capturing:
            return Decision(None, "it is being searched", needs_search=True)
        records = facts.searched or records
    if mode == "db-only" and not records:
        if facts.has_fallback and facts.is_short_of_memory:
            return Decision(None, "its workspace does not fit in memory")
        if facts.has_fallback and problem.operation != "conv":
            return Decision(None, "untuned, and the find mode is db-only", is_miss=True)
        raise NotTunedError(_why_untuned(problem, device, facts))
    ranking = (
        solution
        for solution in records or facts.stored.predictions
        if solution.identity not in facts.failures
    )
    if not (best := next(ranking, None)):
        reason = next(reversed([*facts.failures.values()]), None) or _why_no_solver(problem, device, facts)
        if not facts.has_fallback:
            raise NoSolverError(reason)
        return Decision(None, reason)
    if why := _why_pytorch_is_faster(best, facts):
        decision = Decision(None, why)
    elif _may_switch(facts):
        decision = _without_waiting(best, facts)
    else:
        decision = Decision(best, best.source)
    is_settled = _is_tuned(records) and best.pytorch_us and not best.measured_at
    may_measure = not (is_settled or decision.awaited) and decision.max_calls == FOREVER
    return decision._replace(
        is_miss=not _is_tuned(records), best=best, may_measure=may_measure, runners_up=ranking
    )


def _why_pytorch_is_faster(best: Solution, facts: Facts) -> str | None:
    problem, device = best.problem, best.device
    if not _has_choice(facts):
        return None
    # The warm-up before this capture ran on ours. cuDNN may time itself on a first call, which would fail.
    if facts.is_capturing and not facts.has_pytorch_run and any(_ready(problem, device, facts, NEAR_RATIO)):
        return None
    tie_ratio = JOB_TIE_RATIO if best.measured_at else 1
    if best.time_us and best.pytorch_us and tie_ratio * best.pytorch_us < best.time_us:
        return f"PyTorch measured {best.pytorch_us:.1f} us against {best.time_us:.1f}"
    if best.time_us or facts.settings.only_solver:
        return None
    if best.solver == "direct" and len(registry.applicable(problem, device, None)) == 1:
        return "untuned, and only the direct solver applies"
    own_floor_us = registry.all_solvers()[best.solver].floor_us(problem, device)
    if best.cost_us > max(MAX_FLOORS * problem.floor_us(device), MAX_OWN_FLOORS * own_floor_us):
        return "untuned, and the prediction is far from the floor"
    return None


def _without_waiting(best: Solution, facts: Facts) -> Decision:
    """What runs while the best is being compiled, unless this size is not worth a kernel of its own yet."""
    if _is_compiled(best, facts):
        return Decision(best, best.source, lends=best)
    ready = _ready(best.problem, best.device, facts, math.inf)
    stopgap = next((s for s in ready if s.cost_us <= SLOWER_RATIO * best.cost_us + SLOWER_US), None)
    max_calls = FOREVER
    if best.source == "predicted" and not facts.is_hot and (shared := stopgap or _for_any_size(best, facts)):
        best, stopgap, max_calls = shared, None, HOT_CALLS
    if stopgap:
        return Decision(stopgap, stopgap.source, awaited=best, lends=best)
    if facts.has_fallback and not _is_compiled(best, facts):
        return Decision(None, "its kernel was still compiling", max_calls, awaited=best, lends=best)
    return Decision(best, best.source, max_calls, lends=best)


def _for_any_size(best: Solution, facts: Facts) -> Solution | None:
    """What to compile in place of the best, if the layer has already run at another size."""
    if not any(other.problem != best.problem and _is_compiled(other, facts) for other in facts.other_sizes):
        return None
    general = sizes.ForAnySize(best.solver, best.config, None, best.source, best.problem, best.device)
    return general if general.plan.kernels != best.plan.kernels and general.fits(facts.settings) else None


def _limits(settings: Settings) -> str:
    named = {"only_solver": settings.only_solver, "workspace_limit": settings.workspace_limit}
    given = " and ".join(f"{name}={value!r}" for name, value in named.items() if value is not None)
    return f" with {given}" if given else ""


def _why_untuned(problem: Problem, device: Device, facts: Facts) -> str:
    if facts.stored.is_locked:
        return f"cannot look {problem} up: the database {facts.settings.db} stays locked"
    return (
        f"the find mode is db-only, and there is no record of {problem} on {device.name}"
        f"{_limits(facts.settings)}: tune that key, or run `convtune tune --misses` once a call has met it"
    )


def _why_no_solver(problem: Problem, device: Device, facts: Facts) -> str:
    reasons = (
        f"{solver.name}: {solver.is_applicable(problem, device).reason or 'no config is within the limit'}"
        for solver in registry.select(facts.settings.only_solver)
        if solver.operation == problem.operation
    )
    limits = _limits(facts.settings)
    return f"nothing runs {problem} on {device.name}{limits} ({'; '.join(reasons) or 'no solver is for it'})"
