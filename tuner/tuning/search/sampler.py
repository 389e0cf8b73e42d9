"""The default Optuna sampler, which only proposes valid, untried configs."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import optuna

from tuner.tuning.measure.job import Candidate
from tuner.tuning.search.parameters import as_params
from tuner.tuning.search.space import Space
from tuner.tuning.search.surrogate import Surrogate

# A kernel takes some hundred times longer to compile than to try. So a compiled config is taken if it
# promises this share of the best one's gain, and nothing is compiled for a smaller gain in log(time).
COMPILED_SHARE = 0.5
MIN_GAIN_TO_COMPILE = 0.004


class CostSampler(optuna.samplers.BaseSampler):
    """Takes the config with the greatest expected improvement, whichever solver has it."""

    def __init__(self, spaces: Sequence[Space], is_compiled: Callable[[Candidate], bool]) -> None:
        self._is_compiled = is_compiled
        self._spaces = {space.solver.name: space for space in spaces}
        self._surrogates = {
            name: Surrogate(space.solver.parameters, space.configs, space.costs_us)
            for name, space in self._spaces.items()
        }
        self.best_us = math.inf
        self._least_cost_us = min(space.costs_us.min() for space in spaces)
        self._prospects: dict[str, list[tuple[float, int]]] = {}
        self._proposal: dict[str, Any] = {}

    def has_proposal(self, solvers: Collection[str]) -> bool:
        """Settle the next trial's parameters, for one of these solvers. False if nothing has a hope."""
        chosen = self._choose(solvers)
        self._proposal = as_params(chosen.solver.name, chosen.config) if chosen else {}
        return chosen is not None

    def _choose(self, solvers: Collection[str]) -> Candidate | None:
        target_us = self.best_us if self.best_us < math.inf else 2 * self._least_cost_us
        for name in set(solvers) - self._prospects.keys():
            self._prospects[name] = self._surrogates[name].prospects(target_us, self.best_us < math.inf)
        prospects = [(gain, index, name) for name in solvers for gain, index in self._prospects[name]]
        prospects.sort(key=lambda prospect: -prospect[0])
        if not prospects:
            return None
        greatest_gain = prospects[0][0]
        is_worth_compiling = greatest_gain >= MIN_GAIN_TO_COMPILE or self.best_us == math.inf
        least_gain = COMPILED_SHARE * greatest_gain if is_worth_compiling else 0
        close = [self._spaces[name].candidate(index) for gain, index, name in prospects if gain >= least_gain]
        return next(filter(self._is_compiled, close), close[0] if is_worth_compiling else None)

    def expect(self, candidate: Candidate) -> None:
        name = candidate.solver.name
        self._surrogates[name].expect(self._spaces[name].index(candidate.config))
        self._prospects.pop(name, None)

    def observe(self, candidate: Candidate, time_us: float) -> None:
        name = candidate.solver.name
        self._surrogates[name].observe(self._spaces[name].index(candidate.config), time_us)
        self._prospects.pop(name, None)
        if time_us < self.best_us:
            self.best_us = time_us
            self._prospects.clear()

    def infer_relative_search_space(self, *_: Any, **__: Any) -> dict[str, Any]:
        return {}

    sample_relative = infer_relative_search_space

    def sample_independent(self, study: Any, trial: Any, param_name: str, param_distribution: Any) -> Any:
        return self._proposal[param_name]
