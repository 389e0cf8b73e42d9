"""Random problems that a solver accepts, and configs for them."""

from collections.abc import Iterator
from random import Random
from typing import NamedTuple

from solvers.device import Device
from solvers.problem import Problem
from solvers.reference.base import REFERENCES, SMALL_ELEMENTS
from solvers.solver import Config, Solver, offer

_REFUSALS_IN_A_ROW = 5000
_CHANGES_TRIED = 30


class Case(NamedTuple):
    problem: Problem
    solver: Solver
    config: Config

    def __str__(self) -> str:
        return f"{self.problem} {self.solver.name} {dict(self.config)}"


def applicable_problems(
    solver: Solver, device: Device, seed: int = 0, max_elements: int = SMALL_ELEMENTS
) -> Iterator[Problem]:
    """Random problems that the solver accepts. They only run out if it accepts next to none."""
    chance, refusals = Random(f"{solver.name} {seed}"), 0
    random_problem = REFERENCES[solver.operation].random_problem
    while refusals < _REFUSALS_IN_A_ROW:
        problem, refusals = random_problem(chance, max_elements), refusals + 1
        if offer(solver, problem, device):
            refusals = 0
            yield problem


def sampled_cases(solver: Solver, problem: Problem, device: Device, count: int, seed: int = 0) -> list[Case]:
    """The default config, and then others, up to `count` in all.

    Every second one may lie outside `Solver.configs`, since a prediction borrows any config that is valid.
    """
    listed = solver.configs(problem, device)
    if not listed:
        raise AssertionError(f"{solver.name} applies to {problem}, and has no valid config for it")
    chance, chosen = Random(f"{problem} {seed}"), [solver.default_config(problem, device)]

    def mutated(config: Config) -> Config:
        pick = chance.choice
        return {name: pick((config[name], pick(values))) for name, values in solver.parameters.items()}

    for config in chance.sample(listed, min(count, len(listed))):
        changed = (mutated(config) for _ in range(_CHANGES_TRIED))
        valid = (new for new in changed if new not in listed and solver.is_valid(problem, device, new))
        for sampled in (config, next(valid, config)):
            if sampled not in chosen:
                chosen.append(sampled)
        if len(chosen) >= count:
            break
    return [Case(problem, solver, config) for config in chosen[:count]]
