"""Which configs a job measures in each round. The budget is small, so the cheapest gains come first."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from solvers.device import Device
from solvers.plan import LibraryCall
from solvers.problem import Problem
from solvers.registry import all_solvers, select
from tuner.runtime.call import Call
from tuner.runtime.offload import Offload
from tuner.select.choice import Solution
from tuner.select.predict import neighbour_configs
from tuner.select.stored import Stored
from tuner.settings import Settings
from tuner.tuning.search.surrogate import Surrogate

CONFIGS_PER_ROUND = 3
MAX_COST_RATIO = 3.0  # a solver that is expected to be this much slower than the best is not worth a try


def likeliest(timed: Sequence[Solution], stored: Stored, settings: Settings) -> list[Solution]:
    """One config, so that every problem is soon compared with PyTorch: what serves now, or would."""
    return [*islice(stored.records or stored.predictions, 1)]


def rivals(timed: Sequence[Solution], stored: Stored, settings: Settings) -> list[Solution]:
    """The other solvers' best, and what won on near problems. Loading cuBLASLt is left to later rounds."""
    best = timed[0]
    near = neighbour_configs(best.problem, best.device, settings=settings)
    borrowed = (replace(best, solver=solver.name, config=config, time_us=None) for solver, config in near)
    return _beside_best(
        timed,
        (
            rival
            for rival in chain(stored.records, _other_solvers(timed, stored), borrowed)
            if not any(isinstance(step, LibraryCall) for step in rival.plan.steps)
        ),
        stored,
        settings,
    )


def explored(timed: Sequence[Solution], stored: Stored, settings: Settings) -> list[Solution]:
    """A solver that has had no turn, and what the search's surrogate expects most of."""
    proposed = [*islice(_other_solvers(timed, stored), 1), *_most_promising(timed)]
    return _beside_best(timed, proposed, stored, settings)


# The last one repeats. `timed` starts with the best so far, and a config that failed has an infinite time.
STAGES = likeliest, rivals, explored


def propose(
    offload: Offload, stage: int, timed: Sequence[Solution], call: Call, settings: Settings
) -> list[Solution]:
    """The solvers go by name, so that the child chooses among those that this process has."""
    names = ",".join(f"={solver.name}" for solver in select(settings.only_solver))
    settings = settings.changed(only_solver=names)
    return offload(_propose, stage, _without_plans(timed), call.problem, call.device, settings)


def _propose(
    stage: int, timed: Sequence[Solution], problem: Problem, device: Device, settings: Settings
) -> list[Solution]:
    return _without_plans(STAGES[stage](timed, Stored(problem, device, settings), settings))


def _without_plans(solutions: Sequence[Solution]) -> list[Solution]:
    """A plan may hold functions, which cannot be pickled."""
    return [replace(solution) for solution in solutions]


def _other_solvers(timed: Sequence[Solution], stored: Stored) -> Iterable[Solution]:
    tried, max_cost_us = {solution.solver for solution in timed}, MAX_COST_RATIO * timed[0].cost_us
    return (s for s in stored.predictions if s.solver not in tried and s.cost_us <= max_cost_us)


def _beside_best(
    timed: Sequence[Solution], proposed: Iterable[Solution], stored: Stored, settings: Settings
) -> list[Solution]:
    """The best so far is timed again with the new ones, since times from different moments do not compare."""
    tried, new = {solution.identity for solution in timed}, list[Solution]()
    for solution in proposed:
        if solution.identity not in tried and solution.fits(settings) and not stored.is_unsafe(solution):
            tried.add(solution.identity)
            new.append(solution)
        if len(new) == CONFIGS_PER_ROUND:
            break
    return [timed[0], *new] if new and timed[0].time_us != math.inf else new


def _most_promising(timed: Sequence[Solution]) -> list[Solution]:
    """Among the configs of the best one's solver."""
    best = timed[0]
    problem, device, solver = best.problem, best.device, all_solvers()[best.solver]
    known = {solution.identity: solution for solution in reversed(timed) if solution.solver == solver.name}
    every = [replace(best, config=config, time_us=None) for config in solver.configs(problem, device)]
    space = [*known.values(), *(solution for solution in every if solution.identity not in known)]
    costs_us = np.array([solution.cost_us for solution in space])
    surrogate = Surrogate(solver.parameters, [solution.config for solution in space], costs_us)
    for index, solution in enumerate(known.values()):
        surrogate.expect(index)
        surrogate.observe(index, solution.time_us or math.inf)
    best_us = best.time_us if best.time_us != math.inf else None
    prospects = surrogate.prospects(best_us or best.cost_us, may_give_up=bool(best_us))
    return [space[index] for _, index in sorted(prospects, reverse=True)]
