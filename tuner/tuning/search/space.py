"""What one solver offers a search."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from solvers.caching import cached_property
from solvers.device import Device
from solvers.problem import Problem
from solvers.solver import Config, Solver
from tuner.tuning.measure.job import Candidate

_COSTS_COMPUTED = 64


@dataclass(eq=False)
class Space:
    """Valid configs, best-ranked first."""

    solver: Solver
    configs: list[Config]
    costs_us: np.ndarray

    @classmethod
    def of(
        cls,
        solver: Solver,
        problem: Problem,
        device: Device,
        limit_bytes: int | None,
        extras: Sequence[Config],
    ) -> "Space":
        """The solver's candidates and other valid configs, as far as their workspace is within the limit."""
        ranked = solver.candidates(problem, device)
        # The list is sorted by cost, so a long one's costs follow from a few of them.
        ranks = np.arange(len(ranked))
        sampled = ranks
        if len(ranked) > _COSTS_COMPUTED:
            sampled = np.unique(np.geomspace(1, len(ranked), _COSTS_COMPUTED).round().astype(int)) - 1
        sampled_us = [solver.cost_us(problem, device, ranked[rank]) for rank in sampled]
        costs_us = np.interp(ranks, sampled, sampled_us).tolist() if ranked else []
        space = cls(solver, ranked, np.empty(0))
        distinct = {
            space.point(config): (config, cost) for config, cost in zip(ranked, costs_us, strict=True)
        }
        for config in extras:
            if space.point(config) not in distinct:
                distinct[space.point(config)] = (config, solver.cost_us(problem, device, config))
        kept = [
            (config, cost)
            for config, cost in distinct.values()
            if limit_bytes is None or solver.workspace_bytes(problem, device, config) <= limit_bytes
        ]
        return cls(solver, [config for config, _ in kept], np.array([cost for _, cost in kept]))

    def point(self, config: Config) -> tuple[int, ...]:
        return tuple(map(config.__getitem__, self.solver.parameters))

    def candidate(self, index: int) -> Candidate:
        return Candidate(self.solver, self.configs[index])

    def index(self, config: Config) -> int:
        return self.indices[self.point(config)]

    def nearest(self, wish: Config, taken: set[int]) -> int:
        """The index of the closest config that is not taken, in shares of each parameter's log range."""
        if (index := self.indices.get(self.point(wish))) is not None and index not in taken:
            return index
        places = np.arcsinh(list(self.indices))  # a log that also takes zero
        shares = (places - np.arcsinh(self.point(wish))) / np.maximum(np.ptp(places, axis=0), 1e-9)
        distances = np.square(shares).sum(axis=1)
        distances[list(taken)] = np.inf
        return int(distances.argmin())

    @cached_property
    def indices(self) -> dict[tuple[int, ...], int]:
        """Each config's place, by its point."""
        return {self.point(config): index for index, config in enumerate(self.configs)}
