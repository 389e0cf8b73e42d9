"""Which configs a job measures, a few at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from solvers.plan import LibraryCall
from solvers.registry import all_solvers
from tuner.select.choice import Solution
from tuner.select.stored import Stored
from tuner.settings import Settings
from tuner.tuning.search.surrogate import Surrogate

CONFIGS_PER_ROUND = 3
MAX_COST_RATIO = 3.0  # a solver that is expected to be this much slower than the best is not worth a try


def first_round(stored: Stored) -> list[Solution]:
    """What serves now or would, and the other solvers' best. Loading cuBLASLt is left to later rounds."""
    by_solver: dict[str, Solution] = {}
    for solution in (*stored.records, *stored.predictions):
        by_solver.setdefault(solution.solver, solution)
    ranked = [*by_solver.values()]
    rivals = [
        rival
        for rival in ranked[1:]
        if rival.cost_us <= MAX_COST_RATIO * ranked[0].cost_us
        and not any(isinstance(step, LibraryCall) for step in rival.plan.steps)
    ]
    return [*ranked[:1], *rivals][:CONFIGS_PER_ROUND]


def later_round(timed: Sequence[Solution], stored: Stored, settings: Settings) -> list[Solution]:
    """The best so far, a solver that has had no turn, and what the search's surrogate expects most of.

    `timed` starts with the best. A config that failed has an infinite time.
    """
    best, solvers_tried = timed[0], {solution.solver for solution in timed}
    untried = (
        rival
        for rival in stored.predictions
        if rival.solver not in solvers_tried and rival.cost_us <= MAX_COST_RATIO * best.cost_us
    )
    proposed = [*islice(untried, 1), *_most_promising(timed)]
    allowed = [
        solution for solution in proposed if solution.fits(settings) and not stored.is_unsafe(solution)
    ]
    return [best, *allowed[:CONFIGS_PER_ROUND]] if best.time_us != math.inf else allowed[:CONFIGS_PER_ROUND]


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
