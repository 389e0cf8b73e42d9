"""Guesses at a config's time: its solver's cost, corrected by what was measured on near problems."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from solvers.device import Device
from solvers.problem import Problem
from solvers.solver import Config, Solver
from tuner.select.neighbours import Neighbours

PRIOR_WEIGHT = 1.0  # how firmly a solver's cost is believed before any record corrects it
WINNER_DISCOUNT = 0.15  # a config that all neighbours measured best beats one that only costs this much less
MAX_ORDERED_VALUES = 16  # a parameter with more holds identifiers, and a step along it means nothing


@dataclass(frozen=True)
class Estimate:
    time_us: float
    solver: Solver
    config: Config


def _vote(distance: float) -> float:
    return 1 / (0.5 + distance) ** 2


def _corrections(solvers: Sequence[Solver], neighbours: Neighbours) -> dict[str, float]:
    """The factors that bring the solvers' costs to what was measured. A lone solver needs none.

    Only the nearest problem is asked: each is costed anew while a call waits, and more gain nothing.
    """
    if len(solvers) == 1:
        return {solvers[0].name: 1.0}
    weights, errors = dict.fromkeys(solvers, PRIOR_WEIGHT), dict.fromkeys(solvers, 0.0)
    for distance, neighbour in neighbours[:1]:
        for solver in solvers:
            if (log_error := neighbour.log_error(solver)) is not None:
                weights[solver] += _vote(distance)
                errors[solver] += _vote(distance) * log_error
    shared_error = sum(errors.values()) / (sum(weights.values()) or 1)
    return {
        solver.name: math.exp((errors[solver] + PRIOR_WEIGHT * shared_error) / weights[solver])
        for solver in solvers
    }


class Estimator:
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

    def estimate(self, solver: Solver, config: Config) -> Estimate:
        votes = self._votes[solver.name]
        support = votes.get(tuple(sorted(config.items())), 0) / (PRIOR_WEIGHT + sum(votes.values()))
        cost_us = solver.cost_us(self.problem, self.device, config) * self._corrections[solver.name]
        return Estimate(cost_us / (1 + WINNER_DISCOUNT * support), solver, config)

    def borrowed(self, solver: Solver) -> Iterator[Estimate]:
        """The neighbours' configs that are valid here, those with the most votes first."""
        votes = self._votes[solver.name]
        configs = map(dict, sorted(votes, key=votes.__getitem__, reverse=True))
        return (self.estimate(solver, c) for c in configs if solver.accepts(self.problem, self.device, c))

    def default(self, solver: Solver) -> Estimate:
        return self.estimate(solver, solver.default_config(self.problem, self.device))

    def every(self, solver: Solver) -> Iterator[Estimate]:
        for config in solver.ranked(self.problem, self.device, solver.configs(self.problem, self.device)):
            yield self.estimate(solver, config)

    def adapted(self, start: Estimate, is_allowed: Callable[[Estimate], bool]) -> Estimate:
        """Move each parameter in turn to the value next to it, where that promises a gain."""
        best, solver = start, start.solver
        for name, values in solver.parameters.items():
            if len(values) > MAX_ORDERED_VALUES:
                continue
            place = values.index(best.config[name])
            for value in (*values[:place][-1:], *values[place + 1 :][:1]):
                config = {**best.config, name: value}
                if solver.is_valid(self.problem, self.device, config):
                    moved = self.estimate(solver, config)
                    if moved.time_us < best.time_us and is_allowed(moved):
                        best = moved
        return best
