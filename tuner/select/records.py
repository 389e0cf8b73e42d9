"""The stored records of one problem, checked against today's solvers."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache

from perfdb import UNSAFE_OUTCOMES, Entry, JobRecord, Record, ShippedRecords, Trial, UserRecords
from perfdb.runtime import READ_WAIT_S
from perfdb.snapshot import LOCK_WAIT_S
from solvers import registry
from solvers.device import NAMED_DEVICES, Device
from solvers.problem import Problem
from tuner.memo import Memo
from tuner.select.choice import Solution
from tuner.select.defaults import completed
from tuner.settings import Settings

SHIPPED = ShippedRecords()
# A record this much slower than an outdated one only won because its rival changed version.
# The same goes for a plainer problem's record whose rival cannot run this problem.
LOST_WINNER_RATIO = 1.5


# What this process has measured. It serves at once, and stands in for a database that cannot be written.
_measured_here: Memo[Entry] = Memo(8192)
_user_records = lru_cache(maxsize=16)(UserRecords)


@lru_cache(maxsize=16)
def user_records(settings: Settings) -> UserRecords:
    # db-only has no prediction to go on with, so it waits for a lock as long as tuning does.
    wait_s = LOCK_WAIT_S if settings.find_mode == "db-only" else READ_WAIT_S
    return _user_records(settings.db, read_wait_s=wait_s)


@cache
def _models_with(compute_capability: int) -> set[str]:
    return {each.name for each in NAMED_DEVICES.values() if each.compute_capability == compute_capability}


def ships_records_for(device: Device) -> bool:
    """Whether the shipped records come from this GPU or one of the same architecture."""
    return not _models_with(device.compute_capability).isdisjoint(SHIPPED.devices())


@dataclass(frozen=True)
class Known:
    solutions: list[Solution]  # best first
    has_lost_its_winner: bool
    unsafe: frozenset[tuple[object, ...]]  # the `identity` of configs that were wrong, faulted or hung
    is_own: bool = True  # or else they are a plainer problem's


def known(problem: Problem, device: Device, settings: Settings) -> Known:
    """The records that may serve a call: the problem's own, or else those of a plainer problem."""
    own = _known_by(problem.key, problem, device, settings)
    for plainer in () if own.solutions or own.unsafe else problem.plainer_problems():
        if (borrowed := _known_by(plainer.key, problem, device, settings)).solutions:
            return replace(borrowed, is_own=False)
    return own


def has_own(problem: Problem, device: Device, settings: Settings) -> bool:
    """Whether any record is stored under this very key, usable or not."""
    is_shipped = problem.key in _shipped_keys(SHIPPED, device.name)
    is_measured = (settings.db, device.name, problem.key) in _measured_here
    return is_shipped or is_measured or user_records(settings).has_records(device.name, problem.key)


@lru_cache(maxsize=16)
def _shipped_keys(shipped: ShippedRecords, device_name: str) -> frozenset[str]:
    return frozenset(shipped.keys(device_name))


def remember_job_result(
    problem: Problem, device: Device, settings: Settings, trials: Sequence[Trial], pytorch_us: float | None
) -> None:
    place = settings.db, device.name, problem.key
    timed = (trial.as_record() for trial in trials if trial.time_us)
    now = time.time()
    found = tuple(JobRecord(**vars(record), torch_us=pytorch_us, measured_at=now) for record in timed)
    earlier = _measured_here[place].trials if place in _measured_here else ()
    _measured_here.remember(place, Entry(*place[1:], trials=(*earlier, *trials), job_records=found))


def _known_by(key: str, problem: Problem, device: Device, settings: Settings) -> Known:
    """Only a complete search of the user's outranks a faster record."""
    store, is_own_key = user_records(settings), key == problem.key
    user, here = store.lookup(device.name, key), _measured_here.get((settings.db, device.name, key))
    job_records = (here or user).job_records if is_own_key else ()
    solvers = {solver.name: solver for solver in registry.select(settings.only_solver)}
    pytorch_us = (user.torch_us or SHIPPED.lookup(device.name, key).torch_us) if is_own_key else None

    def is_current(record: Record) -> bool:
        return record.solver in solvers and record.solver_version == solvers[record.solver].version

    def usable(rows: Iterable[Record], source: str) -> list[Solution]:
        solutions = [
            Solution(record.solver, record.config, record.time_us, source, problem, device, *beside(record))
            for record in map(completed, rows)
            if is_current(record)
            and record.identity not in unsafe
            and solvers[record.solver].is_applicable(problem, device)
            and solvers[record.solver].accepts(problem, device, record.config)
        ]
        return [solution for solution in solutions if solution.fits(settings)]

    def beside(record: Record) -> tuple[float | None, float]:
        """PyTorch's time, and when a job measured it. A job's ratio completes a search that lacks one."""
        for job in () if pytorch_us and not isinstance(record, JobRecord) else job_records:
            if completed(job).identity == record.identity:
                return job.torch_us and job.torch_us * record.time_us / job.time_us, job.measured_at
        return pytorch_us, 0

    unsafe: frozenset[tuple[object, ...]] = frozenset()
    own = usable(user.records, "user")
    outdated = solvers.keys() - {record.solver for record in user.records if is_current(record)}
    is_complete = own and user.complete and not any(record.solver in outdated for record in user.records)
    if is_complete and is_own_key and not here:
        return Known(own, False, unsafe)
    shipped = SHIPPED.lookup(device.name, key)
    trials = (*store.lookup(device.name, key, trials=True).trials, *(here.trials if here else ()))
    unsafe = frozenset(completed(trial).identity for trial in trials if trial.outcome in UNSAFE_OUTCOMES)
    own = usable(user.records, "user")
    if own and is_complete and is_own_key:
        return Known(own, False, unsafe)
    solutions = sorted(own + usable(shipped.records, "shipped"), key=lambda solution: solution.time_us or 0)
    # A job has timed the first of these among others, unless a search had timed PyTorch too.
    if not (solutions and pytorch_us) and (measured := usable(job_records, "job")):
        return Known(measured + solutions, False, unsafe)
    outdated -= {solution.solver for solution in solutions}
    lost_us = [
        r.time_us
        for r in user.records + shipped.records
        if (r.solver in outdated and not is_current(r)) or (r.solver in solvers and not is_own_key)
    ]
    best_us = solutions[0].time_us if solutions else None
    return Known(solutions, bool(best_us and lost_us and best_us > LOST_WINNER_RATIO * min(lost_us)), unsafe)
