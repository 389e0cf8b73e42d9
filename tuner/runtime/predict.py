"""Chooses for a problem that has no record, from its neighbours' records and the solvers' costs."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from solvers import registry
from solvers.device import Device
from solvers.problem import Problem
from solvers.solver import Config, Solver
from tuner import settings as settings_module
from tuner.runtime import records
from tuner.runtime.choice import Solution
from tuner.runtime.neighbours import Store, nearest
from tuner.settings import Settings

NEIGHBOURS = 6
CLOSE_DISTANCE = 4.0  # beyond it, the cost ranking's own favourite is worth the time to find
PRIOR_WEIGHT = 0.02  # how firmly a solver's cost is believed before any record corrects it
WINNER_DISCOUNT = 0.25  # a config that all neighbours measured best beats one that only costs this much less
COMPILED_MARGIN = 1.05  # a kernel this near the best is taken if that saves compiling


@dataclass(frozen=True)
class _Candidate:
    estimate_us: float
    solver: Solver
    config: Config


class _Estimator:
    """Costs for one problem, corrected by what was measured on its neighbours."""

    def __init__(
        self,
        problem: Problem,
        device: Device,
        settings: Settings,
        stores: Sequence[Store] = (),
        count: int = NEIGHBOURS,
    ) -> None:
        self.problem, self.device = problem, device
        neighbours = nearest(
            problem, device, stores or (records.user_records(settings), records.SHIPPED), count, settings
        )
        self.is_close = bool(neighbours) and neighbours[0][0] <= CLOSE_DISTANCE
        self._weights: dict[str, float] = defaultdict(lambda: PRIOR_WEIGHT)
        self._errors: dict[str, float] = defaultdict(float)
        self._votes: dict[str, dict[tuple[tuple[str, int], ...], float]] = defaultdict(dict)
        for distance, evidence in neighbours:
            for record in evidence:
                name, config = record.solver.name, tuple(sorted(record.config.items()))
                vote = 0.0 if record.log_error is None else 1 / (0.5 + distance) ** 2
                self._weights[name] += vote
                self._errors[name] += vote * (record.log_error or 0)
                self._votes[name][config] = self._votes[name].get(config, 0) + vote
        self._shared_error = sum(self._errors.values()) / (sum(self._weights.values()) or 1)

    def candidate(self, solver: Solver, config: Config) -> _Candidate:
        weight = self._weights[solver.name]
        log_error = (self._errors[solver.name] + PRIOR_WEIGHT * self._shared_error) / weight
        support = self._votes[solver.name].get(tuple(sorted(config.items())), 0) / weight
        cost_us = solver.cost_us(self.problem, self.device, config)
        return _Candidate(cost_us * math.exp(log_error) / (1 + WINNER_DISCOUNT * support), solver, config)

    def borrowed(self, solver: Solver) -> list[_Candidate]:
        """The neighbours' configs that are valid here."""
        configs = map(dict, self._votes[solver.name])
        return [self.candidate(solver, c) for c in configs if solver.accepts(self.problem, self.device, c)]

    def default(self, solver: Solver) -> _Candidate:
        return self.candidate(solver, solver.default_config(self.problem, self.device))

    def every(self, solver: Solver) -> Iterator[_Candidate]:
        for config in solver.ranked(self.problem, self.device, solver.configs(self.problem, self.device)):
            yield self.candidate(solver, config)


def _estimate_us(candidate: _Candidate) -> float:
    return candidate.estimate_us


def neighbour_configs(
    problem: Problem, device: Device, limit: int = 8, stores: Sequence[Store] = ()
) -> list[tuple[Solver, Config]]:
    """Near problems' winners that are valid for this one, the most promising first: seeds for a search."""
    settings = settings_module.current()
    estimator = _Estimator(problem, device, settings, stores, max(NEIGHBOURS, limit))
    solvers = registry.applicable(problem, device, settings.only_solver)
    candidates = sorted((each for solver in solvers for each in estimator.borrowed(solver)), key=_estimate_us)
    return [(candidate.solver, candidate.config) for candidate in candidates[:limit]]


def predict(
    problem: Problem,
    device: Device,
    settings: Settings,
    unsafe: Collection[tuple[object, ...]] = (),
    stores: Sequence[Store] = (),
) -> list[Solution]:
    """Each applicable solver's likeliest config within the workspace limit, best first. Nothing is timed."""
    estimator = _Estimator(problem, device, settings, stores)

    def solution(candidate: _Candidate) -> Solution:
        return Solution(candidate.solver.name, candidate.config, None, "predicted", problem, device)

    def is_allowed(candidate: _Candidate) -> bool:
        identity = (candidate.solver.name, candidate.solver.version, *sorted(candidate.config.items()))
        return identity not in unsafe and solution(candidate).fits(settings)

    def fallback(solver: Solver) -> list[_Candidate]:
        default = estimator.default(solver)
        allowed = default if is_allowed(default) else next(filter(is_allowed, estimator.every(solver)), None)
        return [allowed] if allowed else []

    candidates, defaulted = [], set()
    for solver in registry.applicable(problem, device, settings.only_solver):
        borrowed = list(filter(is_allowed, estimator.borrowed(solver)))
        candidates += borrowed or fallback(solver)
        if not borrowed:
            defaulted.add(solver.name)
    if not candidates:
        return []
    leader = min(candidates, key=_estimate_us).solver
    if not estimator.is_close and leader.name not in defaulted:
        candidates += fallback(leader)
    candidates.sort(key=_estimate_us)
    solutions = list(map(solution, candidates))
    rivals = solutions[
        : sum(c.estimate_us <= COMPILED_MARGIN * candidates[0].estimate_us for c in candidates)
    ]
    compiled = (rival for rival in rivals if len(rivals) == 1 or rival.is_compiled(settings))
    by_solver: dict[str, Solution] = {}
    for each in (next(compiled, rivals[0]), *solutions):
        by_solver.setdefault(each.solver, each)
    return list(by_solver.values())
