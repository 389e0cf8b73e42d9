"""Chooses for a problem that has no record, from its neighbours' records and the solvers' costs."""

import itertools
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
from tuner.runtime.neighbours import Neighbour, Store, nearest
from tuner.settings import Settings

NEIGHBOURS = 6
CLOSE_DISTANCE = 4.0  # beyond it, the cost ranking's own favourite is worth the time to find
PRIOR_WEIGHT = 0.02  # how firmly a solver's cost is believed before any record corrects it
WINNER_DISCOUNT = 0.25  # a config that all neighbours measured best beats one that only costs this much less
BEATEN_RATIO = 1.25  # a solver that every neighbour measured this much slower than another comes last
COMPILED_MARGIN = 1.05  # a kernel this near the best is taken if that saves compiling


@dataclass(frozen=True)
class _Candidate:
    estimate_us: float
    solver: Solver
    config: Config


Neighbours = list[tuple[float, Neighbour]]


def _neighbours(
    problem: Problem, device: Device, settings: Settings, stores: Sequence[Store], count: int
) -> Neighbours:
    return nearest(
        problem, device, stores or (records.user_records(settings), records.SHIPPED), count, settings
    )


def _vote(distance: float) -> float:
    return 1 / (0.5 + distance) ** 2


def _corrections(solvers: Sequence[Solver], neighbours: Neighbours) -> dict[str, float]:
    """The factors that bring the solvers' costs to what was measured. A lone solver needs none."""
    if len(solvers) == 1:
        return {solvers[0].name: 1.0}
    weights, errors = dict.fromkeys(solvers, PRIOR_WEIGHT), dict.fromkeys(solvers, 0.0)
    for solver, (distance, neighbour) in itertools.product(solvers, neighbours):
        if (log_error := neighbour.log_error(solver)) is not None:
            weights[solver] += _vote(distance)
            errors[solver] += _vote(distance) * log_error
    shared_error = sum(errors.values()) / (sum(weights.values()) or 1)
    return {
        each.name: math.exp((errors[each] + PRIOR_WEIGHT * shared_error) / weights[each]) for each in solvers
    }


class _Estimator:
    """Some solvers' costs for one problem, corrected by what was measured on its neighbours."""

    def __init__(
        self, problem: Problem, device: Device, solvers: Sequence[Solver], neighbours: Neighbours
    ) -> None:
        self.problem, self.device = problem, device
        self._corrections = _corrections(solvers, neighbours)
        self._votes: dict[str, dict[tuple[tuple[str, int], ...], float]] = {}
        for solver in solvers:
            votes = self._votes[solver.name] = defaultdict(float)
            for distance, neighbour in neighbours:
                for place, record in enumerate(neighbour.records.get(solver.name, ())):
                    votes[tuple(record.config.items())] += 0 if place else _vote(distance)

    def candidate(self, solver: Solver, config: Config) -> _Candidate:
        votes = self._votes[solver.name]
        support = votes.get(tuple(sorted(config.items())), 0) / (PRIOR_WEIGHT + sum(votes.values()))
        cost_us = solver.cost_us(self.problem, self.device, config) * self._corrections[solver.name]
        return _Candidate(cost_us / (1 + WINNER_DISCOUNT * support), solver, config)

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
    solvers = registry.applicable(problem, device, settings.only_solver)
    neighbours = _neighbours(problem, device, settings, stores, max(NEIGHBOURS, limit))
    estimator = _Estimator(problem, device, solvers, neighbours)
    candidates = sorted((each for solver in solvers for each in estimator.borrowed(solver)), key=_estimate_us)
    return [(candidate.solver, candidate.config) for candidate in candidates[:limit]]


def _is_close(neighbours: Neighbours) -> bool:
    return bool(neighbours) and neighbours[0][0] <= CLOSE_DISTANCE


def _beaten(solvers: Sequence[Solver], neighbours: Neighbours) -> set[str]:
    measured, close = set[str](), set[str]()
    for _, neighbour in neighbours if _is_close(neighbours) else ():
        times_us = {
            each.name: found[0].time_us for each in solvers if (found := neighbour.records.get(each.name))
        }
        measured.update(times_us)
        close.update(name for name, us in times_us.items() if us <= BEATEN_RATIO * min(times_us.values()))
    return measured - close


def predict(
    problem: Problem,
    device: Device,
    settings: Settings,
    unsafe: Collection[tuple[object, ...]] = (),
    stores: Sequence[Store] = (),
) -> Iterator[Solution]:
    """Each applicable solver's likeliest config within the workspace limit, best first. Nothing is timed.

    A call seldom takes more than the first, so the solvers that stand no chance are only scored on demand.
    """
    solvers = registry.applicable(problem, device, settings.only_solver)
    neighbours = _neighbours(problem, device, settings, stores, NEIGHBOURS)
    # The records that beat a solver may be ones that the limit or a failed trial rules out here.
    beaten = set() if unsafe or settings.workspace_limit is not None else _beaten(solvers, neighbours)
    for is_beaten in (False, True):
        group = [solver for solver in solvers if (solver.name in beaten) == is_beaten]
        yield from _ranked(problem, device, settings, unsafe, group, neighbours)


def _ranked(
    problem: Problem,
    device: Device,
    settings: Settings,
    unsafe: Collection[tuple[object, ...]],
    solvers: Sequence[Solver],
    neighbours: Neighbours,
) -> list[Solution]:
    estimator = _Estimator(problem, device, solvers, neighbours)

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
    for solver in solvers:
        borrowed = list(filter(is_allowed, estimator.borrowed(solver)))
        candidates += borrowed or fallback(solver)
        if not borrowed:
            defaulted.add(solver.name)
    if not candidates:
        return []
    leader = min(candidates, key=_estimate_us).solver
    if not _is_close(neighbours) and leader.name not in defaulted:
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
