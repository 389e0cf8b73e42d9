"""An Optuna sampler that only proposes valid, untried configs.

A trial's parameters are `solver` and that solver's own, each named `SOLVER.PARAMETER`.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from solvers.solver import Config, Solver
from tuner.search.space import Space
from tuner.search.surrogate import PRIOR, Prior, Prospect, Surrogate


def as_params(solver: Solver, config: Config) -> dict[str, Any]:
    return {"solver": solver.name} | {f"{solver.name}.{name}": config[name] for name in solver.parameters}


class CostSampler(optuna.samplers.BaseSampler):
    """Takes the config with the greatest expected improvement, whichever solver has it."""

    def __init__(self, spaces: Sequence[Space], prior: Prior = PRIOR) -> None:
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
        self._prospects: dict[str, Prospect | None] = {}
        self._expected: set[int] = set()
        self._open_solvers = list(self._spaces)

    def drop(self, solvers: Collection[str]) -> None:
        self._open_solvers = [name for name in self._open_solvers if name not in solvers]

    def next_params(self, study: optuna.Study) -> dict[str, Any] | None:
        """What the next trial will be, or None if nothing with a hope is left."""
        for trial in study.get_trials(deepcopy=False, states=(TrialState.RUNNING,)):
            self._expect(trial)
        target_us = self.best_us if self.best_us < math.inf else 2 * self._least_cost_us
        prospects = {}
        for name in self._open_solvers:
            if name not in self._prospects:
                self._prospects[name] = self._surrogates[name].prospect(target_us, self.best_us < math.inf)
            if prospect := self._prospects[name]:
                prospects[name] = prospect
        if not prospects:
            return None
        name = max(prospects, key=lambda name: prospects[name].improvement)
        return as_params(self._spaces[name].solver, self._spaces[name].configs[prospects[name].index])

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
        return self.next_params(study) or {}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise RuntimeError("every config that could win has been proposed")
