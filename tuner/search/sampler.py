"""An Optuna sampler that only proposes valid, untried configs.

A trial's parameters are `solver` and that solver's own, each named `SOLVER.PARAMETER`.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from tuner.measure.job import Candidate
from tuner.search.space import Space
from tuner.search.surrogate import Prior, Surrogate

# A kernel takes some hundred times longer to compile than to try. So a compiled config is taken if it
# promises this share of the best one's gain, and nothing is compiled for a smaller gain in log(time).
COMPILED_SHARE = 0.5
LEAST_GAIN_TO_COMPILE = 0.004


def as_params(candidate: Candidate) -> dict[str, Any]:
    solver = candidate.solver.name
    return {"solver": solver} | {f"{solver}.{name}": value for name, value in candidate.config.items()}


class CostSampler(optuna.samplers.BaseSampler):
    """Takes the config with the greatest expected improvement, whichever solver has it."""

    def __init__(
        self, spaces: Sequence[Space], is_compiled: Callable[[Candidate], bool], prior: Prior
    ) -> None:
        self._is_compiled = is_compiled
        self._spaces = {space.solver.name: space for space in spaces}
        self._surrogates = {
            name: Surrogate(space.solver.parameters, space.configs, space.costs_us, prior)
            for name, space in self._spaces.items()
        }
        self.distributions: dict[str, BaseDistribution] = {
            "solver": CategoricalDistribution(list(self._spaces))
        }
        for name, space in self._spaces.items():
            for parameter, values in space.solver.parameters.items():
                self.distributions[f"{name}.{parameter}"] = IntDistribution(min(values), max(values))
        self.best_us = math.inf
        self._least_cost_us = min(space.costs_us.min() for space in spaces)
        self._prospects: dict[str, list[tuple[float, int]]] = {}
        self._proposal: dict[str, Any] | None = None
        self._expected: set[int] = set()
        self._open_solvers = list(self._spaces)

    def drop(self, solvers: Collection[str]) -> None:
        self._open_solvers = [name for name in self._open_solvers if name not in solvers]

    def has_proposal(self, study: optuna.Study) -> bool:
        """Settle the next trial's parameters. False if nothing with a hope is left."""
        self._proposal = self._choose(study)
        return self._proposal is not None

    def _choose(self, study: optuna.Study) -> dict[str, Any] | None:
        for trial in study.get_trials(deepcopy=False, states=(TrialState.RUNNING,)):
            self._expect(trial)
        target_us = self.best_us if self.best_us < math.inf else 2 * self._least_cost_us
        for name in set(self._open_solvers) - self._prospects.keys():
            self._prospects[name] = self._surrogates[name].prospects(target_us, self.best_us < math.inf)
        prospects = [(*each, name) for name in self._open_solvers for each in self._prospects[name]]
        prospects.sort(key=lambda prospect: -prospect[0])
        if not prospects:
            return None
        greatest_gain = prospects[0][0]
        is_worth_compiling = greatest_gain >= LEAST_GAIN_TO_COMPILE or self.best_us == math.inf
        for gain, index, name in prospects:
            if is_worth_compiling and gain < COMPILED_SHARE * greatest_gain:
                break
            if self._is_compiled(self._candidate(name, index)):
                return as_params(self._candidate(name, index))
        return as_params(self._candidate(prospects[0][2], prospects[0][1])) if is_worth_compiling else None

    def _candidate(self, solver: str, index: int) -> Candidate:
        return Candidate(self._spaces[solver].solver, self._spaces[solver].configs[index])

    def _expect(self, trial: FrozenTrial) -> tuple[str, int] | None:
        if "solver" not in trial.params:  # the trial that is being sampled
            return None
        name = trial.params["solver"]
        space = self._spaces[name]
        index = space.indices[tuple(trial.params[f"{name}.{each}"] for each in space.solver.parameters)]
        if trial.number not in self._expected:
            self._expected.add(trial.number)
            self._surrogates[name].expect(index)
            self._prospects.pop(name, None)
        return name, index

    def after_trial(
        self, study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        if (known := self._expect(trial)) and values:
            name, index = known
            self._surrogates[name].observe(index, values[0])
            self._prospects.pop(name, None)
            if values[0] < self.best_us:
                self.best_us = values[0]
                self._prospects.clear()

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        proposal, self._proposal = self._proposal or self._choose(study), None
        return proposal or {}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise RuntimeError("every config that could win has been proposed")
