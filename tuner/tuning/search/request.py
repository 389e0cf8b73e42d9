"""The caller's side of a search: what is left to do for a problem, and what came of it."""

import io
import math
import threading
from collections import Counter
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from itertools import islice

from perfdb import Entry, Record, Search, Trial
from solvers import registry
from solvers.caching import cached_property
from solvers.device import Device
from solvers.problem import Problem
from solvers.solver import Config, Solver
from tuner.select import records
from tuner.select.choice import fastest_first
from tuner.select.defaults import completed, with_defaults
from tuner.select.neighbours import Store
from tuner.select.predict import neighbour_configs, predict
from tuner.settings import Settings, current, log, using
from tuner.tuning.measure.job import HANG_TIMEOUT_S, Candidate, pytorch_runs
from tuner.tuning.search.job import DEFAULT_TRIALS, SearchJob

NEIGHBOUR_HINTS = 4


def pickled_sampler(sampler: object) -> bytes | None:
    """cloudpickle also carries a class that the user's script defines, which a worker could not import."""
    if sampler in (None, "default"):
        return None
    import cloudpickle
    from optuna.samplers import BaseSampler, RandomSampler, TPESampler

    if sampler in ("tpe", "random"):
        sampler = TPESampler() if sampler == "tpe" else RandomSampler()
    if not isinstance(sampler, BaseSampler):
        error = ValueError if isinstance(sampler, str) else TypeError
        raise error(f"sampler must be default, tpe, random or an Optuna sampler object, not {sampler!r}")

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: object) -> object:
            """Optuna's genetic samplers hold a lock. The copy gets a new one."""
            is_lock = isinstance(value, type(threading.Lock()))
            return (threading.Lock, ()) if is_lock else super().reducer_override(value)

    Pickler(pickled := io.BytesIO()).dump(sampler)
    return pickled.getvalue()


@dataclass(frozen=True, kw_only=True)
class Effort:
    """How hard to search each problem."""

    trials: int = DEFAULT_TRIALS
    time_limit_s: float | None = None
    hang_timeout_s: float = HANG_TIMEOUT_S
    retune: bool = False
    # By default on a GPU, if PyTorch is installed: without its time, a record would overrule a faster kernel.
    with_torch: bool | None = None
    sampler: bytes | None = None  # from `pickled_sampler`

    def __post_init__(self) -> None:
        if type(self.trials) is not int:
            raise TypeError(f"trials must be an integer, not {self.trials!r}")
        if not 1 <= self.trials < 2**31:
            raise ValueError(f"trials must be between 1 and 2^31, not {self.trials}")
        for name, seconds in (("time_limit", self.time_limit_s), ("hang_timeout", self.hang_timeout_s)):
            if isinstance(seconds, bool) or not isinstance(seconds, int | float | None):
                raise TypeError(f"{name} must be a number of seconds, not {seconds!r}")
            if seconds is not None and not 0 < seconds < 1e9:
                raise ValueError(f"{name} must be above 0 and below 1e9 seconds, not {seconds}")


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """What tuning did for one problem on one model of device."""

    problem: Problem
    device: str
    status: str  # tuned, cached or failed
    solver: str | None = None
    config: Config | None = None
    time_us: float | None = None
    default_us: float | None = None  # of the best-ranked config
    before_us: float | None = None  # of what calls ran before, if this search timed it
    torch_us: float | None = None
    trials: int = 0  # run this time
    failed_trials: dict[str, int] = field(default_factory=dict)  # of those, by outcome
    reason: str | None = None  # why it failed


@dataclass(frozen=True)
class Request:
    """One problem on one model of device, under the settings in force when it was made."""

    problem: Problem
    device: Device
    effort: Effort
    settings: Settings = field(default_factory=current)

    @cached_property
    def solvers(self) -> dict[str, Solver]:
        chosen = registry.applicable(self.problem, self.device, self.settings.only_solver)
        return {solver.name: solver for solver in chosen}

    @cached_property
    def _versions(self) -> dict[str, int]:
        return {name: solver.version for name, solver in self.solvers.items()}

    @property
    def refusal(self) -> str | None:
        """Why there is nothing to search."""
        if self.solvers:
            return None
        reasons = (
            f"{solver.name}: {solver.is_applicable(self.problem, self.device).reason}"
            for solver in registry.select(self.settings.only_solver)
            if solver.operation == self.problem.operation or self.settings.only_solver
        )
        return f"no solver applies ({'; '.join(reasons)})"

    def usable(self, entry: Entry) -> list[Record]:
        """The records that a call could run, fastest first."""
        return [
            record
            for record in with_defaults(entry).current_records(self._versions)
            if self.settings.allows_workspace(record.workspace_bytes)
            and self.solvers[record.solver].accepts(self.problem, self.device, record.config)
        ]

    def _like_searches(self, entry: Entry) -> list[Search]:
        """The stored searches that looked where this one would."""
        if not (usable := self.usable(entry)):
            return []
        limits = {self.settings.workspace_limit}
        if usable[0] == completed(entry.records[0]):
            limits.add(None)
        searches = (search for search in entry.searches if search.workspace_limit_bytes in limits)
        return [search for search in searches if self._versions.items() <= search.solvers.items()]

    @property
    def _wants_torch(self) -> bool | None:
        """None leaves it to the worker, which may be on another machine: there, if PyTorch is installed."""
        if not pytorch_runs(self.problem) or (self.effort.with_torch is None and not self.device.is_gpu):
            return False
        return self.effort.with_torch

    def is_met_by(self, entry: Entry) -> bool:
        effort, wants_torch = self.effort, self._wants_torch
        lacks_torch = not entry.torch_us and (find_spec("torch") if wants_torch is None else wants_torch)
        if effort.retune or lacks_torch:
            return False
        return any(
            (search.trial_budget or 0) >= effort.trials
            and (search.time_limit_s or math.inf) >= (effort.time_limit_s or math.inf)
            for search in self._like_searches(entry)
        )

    def _running(self, store: Store) -> list[Candidate]:
        """What calls have run so far, if anything can."""
        place = self.problem, self.device, self.settings
        known = records.known(*place)
        recorded = () if known.has_lost_its_winner else fastest_first(known.solutions)
        solutions = recorded or predict(*place, known.unsafe, (store, records.SHIPPED))
        return [Candidate(self.solvers[best.solver], best.config) for best in islice(solutions, 1)]

    def job(
        self, stored: Entry, store: Store, earlier_store: Store | None = None, *, one_per_solver: bool = False
    ) -> SearchJob:
        """A search that goes on from the stored trials. With `one_per_solver`, what passed is timed again.

        The first hint is what calls ran with `earlier_store`, so that tuning can only improve on it.
        """
        if self.effort.retune:
            stored = Entry(stored.device, stored.key)
        trials = [completed(trial) for trial in stored.trials if not one_per_solver or trial.outcome != "ok"]
        is_continued = self._like_searches(stored) and not one_per_solver
        spent = sum(trial.identity[:2] in self._versions.items() for trial in trials) if is_continued else 0
        known = self.usable(stored) + self.usable(records.SHIPPED.lookup(self.device.name, self.problem.key))
        hints = [Candidate(self.solvers[record.solver], record.config) for record in known]
        hints = self._running(earlier_store or store) + hints[: None if one_per_solver else NEIGHBOUR_HINTS]
        with using(self.settings):
            near = neighbour_configs(self.problem, self.device, NEIGHBOUR_HINTS, (store, records.SHIPPED))
        return SearchJob(
            problem=self.problem,
            hang_timeout_s=self.effort.hang_timeout_s,
            time_limit_s=self.effort.time_limit_s,
            trials={trial.identity: trial for trial in trials},
            solvers=list(self.solvers.values()),
            hints=hints + [Candidate(*pair) for pair in near],
            trial_budget=self.effort.trials,
            allowance=self.effort.trials - spent,
            is_filtered=len(self.solvers) < len(registry.applicable(self.problem, self.device)),
            workspace_limit_bytes=self.settings.workspace_limit,
            one_per_solver=one_per_solver,
            with_torch=self._wants_torch,
            sampler=self.effort.sampler,
            stored_records=[] if one_per_solver else self.usable(stored),
            stored_trials=len(trials),
        )

    def entry_of(self, job: SearchJob) -> Entry:
        """What to store. A job that broke off still leaves its trials, so that none is tried again."""
        for warning in job.result.warnings if job.result else ():
            log.warning("%s: %s", self.problem, warning, extra={"topic": warning})
        winners, searches = (job.result.records, (job.result.search,)) if job.has_winner else ((), ())
        return Entry(self.device.name, self.problem.key, winners, searches, tuple(job.trials.values()))

    def outcome(self, entry: Entry, job: SearchJob | None = None) -> Tuning:
        """The report on all that is known after `job`, or without one."""
        new_trials = list(job.trials.values())[job.stored_trials :] if job else []
        failed = [trial for trial in new_trials if trial.outcome != "ok"]
        tuning = Tuning(
            problem=self.problem,
            device=self.device.name,
            status="failed",
            trials=len(new_trials),
            failed_trials=dict(Counter(trial.outcome for trial in failed)),
        )
        usable = self.usable(entry)
        if not usable or (job and not job.has_winner):
            example = "".join(f": {trial.solver} {trial.outcome}, {trial.detail}" for trial in failed[:1])
            reason = self.refusal or (job and job.failure) or f"no candidate passed{example}"
            return replace(tuning, reason=reason)
        search = job.result.search if job else self._like_searches(entry)[0]
        before = job.hints[0] if job and job.hints else usable[0]
        rows: list[Record | Trial] = [*usable, *entry.trials]
        return replace(
            tuning,
            status="tuned" if new_trials else "cached",
            solver=usable[0].solver,
            config=usable[0].config,
            time_us=usable[0].time_us,
            default_us=search.default_us,
            before_us=next((row.time_us for row in rows if row.identity == before.identity), None),
            torch_us=entry.torch_us,
        )
