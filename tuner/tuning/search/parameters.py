"""Configs in Optuna's terms. The parameters are `solver`, and each solver's as `SOLVER.NAME`."""

from collections.abc import Sequence
from typing import Any

from optuna.distributions import CategoricalDistribution, IntDistribution

from solvers.solver import Config


def as_params(solver: str, config: Config) -> dict[str, int | str]:
    return {"solver": solver} | {f"{solver}.{name}": value for name, value in config.items()}


def distributions(configs: Sequence[tuple[str, Config]]) -> dict[str, Any]:
    """The ranges that these solvers' configs span. Sizes tend to double, so they get a log scale."""
    spans: dict[str, set[int]] = {}
    for solver, config in configs:
        for name, value in config.items():
            spans.setdefault(f"{solver}.{name}", set()).add(value)
    return {
        "solver": CategoricalDistribution(sorted({solver for solver, _ in configs})),
        **{name: IntDistribution(min(span), max(span), log=min(span) > 0) for name, span in spans.items()},
    }
