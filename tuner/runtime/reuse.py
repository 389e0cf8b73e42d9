"""Configs that serve one size of a layer, for its other sizes.

Sizes are a kernel's run-time arguments, so such a config is ready at once. That keeps the set of kernels
small where every request has a new length, and spares a new size the prediction.
"""

import math
from collections.abc import Hashable, Iterator
from itertools import islice
from operator import itemgetter

from solvers.caching import cached_property
from solvers.plan import Plan
from solvers.problem import Problem
from solvers.registry import all_solvers
from tuner.memo import Memo
from tuner.runtime.call import Site
from tuner.select.choice import Solution
from tuner.settings import Settings

NEAR_RATIO = 2.0  # in pixels. The levels of a pyramid are 4 apart, and each deserves its own prediction
# Farther away, a reused config may cost this much more than the best. A launch hides the microseconds.
SLOWER_RATIO, SLOWER_US = 1.3, 10.0
_MOST_SIZES = 32  # remembered for each layer
_MOST_TRIED = 4

_chosen: Memo[list[tuple[float, Solution]]] = Memo(4096)  # for each layer, with `_log_pixels`


class ForAnySize(Solution):
    """The same config, with kernels that leave more of the sizes to run time."""

    @cached_property
    def plan(self) -> Plan:
        return all_solvers()[self.solver].plan_for_any_size(self.problem, self.device, self.config)


def layer_key(site: Site, settings: Settings, has_fallback: bool) -> Hashable:
    """All but the sizes. A caller with a fallback only accepts some configs, so it has its own."""
    return settings, site.ordinal, has_fallback, site.problem.without_sizes


def _log_pixels(problem: Problem) -> float:
    return math.log(problem.size)


def remember(layer: Hashable, solution: Solution) -> None:
    others = [each for each in _chosen.get(layer, ()) if each[1].problem != solution.problem]
    _chosen.remember(layer, [(_log_pixels(solution.problem), solution), *others][:_MOST_SIZES])


def _ready(site: Site, layer: Hashable, settings: Settings, most_distance: float) -> Iterator[Solution]:
    """The nearest sizes' configs that are valid here and need no compiler."""
    problem, device, size = site.problem, site.device, _log_pixels(site.problem)
    chosen = sorted([(abs(other - size), each) for other, each in _chosen.get(layer, ())], key=itemgetter(0))
    distinct = {(each.solver, *each.config.values()): each for far, each in chosen if far <= most_distance}
    for each in islice(distinct.values(), _MOST_TRIED):
        solver = all_solvers()[each.solver]
        if solver.is_applicable(problem, device) and solver.is_valid(problem, device, each.config):
            for kind in (Solution, ForAnySize):
                solution = kind(each.solver, each.config, None, "predicted", problem, device)
                if solution.fits(settings) and _is_compiled(site, solution, settings):
                    yield solution
                    break


def _is_compiled(site: Site, solution: Solution, settings: Settings) -> bool:
    return not site.context.uncompiled(solution.plan, settings.kernels)


def for_varying_sizes(site: Site, layer: Hashable, best: Solution, settings: Settings) -> Solution | None:
    """What to compile in place of the best, if the layer has already run at another size."""
    others = (each for _, each in _chosen.get(layer, ()) if each.problem != site.problem)
    if any(_is_compiled(site, each, settings) for each in others):
        general = ForAnySize(best.solver, best.config, None, best.source, best.problem, best.device)
        return general if general.plan.kernels != best.plan.kernels and general.fits(settings) else None
    return None


def from_near_size(site: Site, layer: Hashable, settings: Settings) -> Solution | None:
    return next(_ready(site, layer, settings, math.log(NEAR_RATIO)), None)


def nearly_as_good(site: Site, layer: Hashable, best: Solution, settings: Settings) -> Solution | None:
    ready = _ready(site, layer, settings, math.inf)
    return next((each for each in ready if each.cost_us <= SLOWER_RATIO * best.cost_us + SLOWER_US), None)
