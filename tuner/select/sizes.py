"""Configs that were chosen for one size of a layer, for its other sizes.

Sizes are a kernel's run-time arguments, so such a config is ready at once. That keeps the set of kernels
small where every request has a new length, and spares a new size the prediction.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from operator import itemgetter

from solvers.caching import cached_property
from solvers.device import Device
from solvers.plan import Plan
from solvers.problem import Problem
from solvers.registry import all_solvers
from tuner.memo import Memo
from tuner.select.choice import Solution

MAX_SIZES = 32  # remembered for each layer
MAX_TRIED = 4  # distinct configs, while a call waits

chosen: Memo[Sequence[Solution]] = Memo(4096)  # for each layer, the latest first


class ForAnySize(Solution):
    """The same config, with kernels that leave more of the sizes to run time."""

    @cached_property
    def plan(self) -> Plan:
        return all_solvers()[self.solver].plan_for_any_size(self.problem, self.device, self.config)


def remember(layer: Hashable, solution: Solution) -> None:
    others = [other for other in chosen.get(layer, ()) if other.problem != solution.problem]
    chosen.remember(layer, [solution, *others][:MAX_SIZES])


def borrowed(
    problem: Problem, device: Device, other_sizes: Sequence[Solution], max_ratio: float
) -> Iterator[Solution]:
    """The configs of sizes within this ratio that are valid here, the nearest size's first."""
    size = problem.size
    ratios = [(max(ratio := other.problem.size / size, 1 / ratio), other) for other in other_sizes]
    near = (other for ratio, other in sorted(ratios, key=itemgetter(0)) if ratio <= max_ratio)
    for other in islice({other.identity: other for other in near}.values(), MAX_TRIED):
        solver = all_solvers()[other.solver]
        if solver.is_applicable(problem, device) and solver.is_valid(problem, device, other.config):
            for kind in (Solution, ForAnySize):
                solution = kind(other.solver, other.config, None, "predicted", problem, device)
                vars(solution)["identity"] = other.identity  # one copy for all of its sizes
                yield solution
