#!/usr/bin/env python3
"""Fit the implicit GEMM's cost model to the trials of Hopper GPUs, and write its constants to cost_fit.json.

`convtune tune WORKLOAD --db trials.db` makes the input. If that covers only some kinds of layer,
--shipped keeps the constants right for the others.

Regret is how much slower a problem's cheapest trial was than its fastest.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

sys.path.insert(0, str(Path(__file__).parents[2]))

from perfdb import Record, Trial, UserRecords
from solvers.device import NAMED_DEVICES, Device
from solvers.igemm import cost
from solvers.igemm.line_tiles import LineTiling
from solvers.igemm.solver import ImplicitGemm
from solvers.problem import Problem
from solvers.registry import select
from solvers.solver import Config, Solver
from tuner.select.defaults import completed
from tuner.select.records import SHIPPED

DEVICES = [device for device in NAMED_DEVICES.values() if device.compute_capability == 90]
SOLVERS = {solver.name: solver for solver in select("igemm")}
ABSOLUTE_WEIGHT = 0.5  # of a problem's common error, beside that of the errors which misrank its configs
ANCHOR_WEIGHT = 0.6  # keeps a constant in place where few trials speak of it, or only winners

Cost = Callable[[cost.Fit], float]
Timed = list[tuple[Cost, float]]


def cost_of(solver: Solver, problem: Any, device: Device, config: Config) -> Cost:
    if isinstance(solver, ImplicitGemm):
        return partial(cost.cost_us, solver.tiling(problem, device, config))
    return LineTiling(problem, device, config).cost_us


def timed_costs(key: str, device: Device, rows: Iterable[Record | Trial]) -> Timed:
    problem = Problem.from_key(key)
    return [
        (cost_of(solver, problem, device, row.config), row.time_us)
        for row in map(completed, rows)
        if row.time_us and (solver := SOLVERS.get(row.solver)) and solver.accepts(problem, device, row.config)
    ]


def read_times(databases: list[Path], with_shipped: bool) -> list[Timed]:
    problems = [
        timed_costs(key, device, store.lookup(device.name, key, trials=True).trials)
        for store in map(UserRecords, databases)
        for device in DEVICES
        for key in store.keys(device.name)
    ]
    for device in DEVICES if with_shipped else ():
        entries = SHIPPED.entries(device.name)
        problems += [timed_costs(entry.key, device, entry.records) for entry in entries]
    return [timed for timed in problems if timed]


def residuals(problems: list[Timed], fit: cost.Fit) -> np.ndarray:
    parts = []
    for timed in problems:
        times_us = np.array([time_us for _, time_us in timed])
        errors = np.log([cost_us(fit) for cost_us, _ in timed] / times_us)
        weights = np.sqrt(times_us.min() / times_us)
        parts.append(weights * (errors - (1 - ABSOLUTE_WEIGHT) * np.average(errors, weights=weights)))
    return np.concatenate(parts)


def describe(problems: list[Timed], fit: cost.Fit) -> str:
    picks = [min(timed, key=lambda pair: pair[0](fit)) for timed in problems]
    regrets = [pick[1] / min(t for _, t in timed) - 1 for pick, timed in zip(picks, problems, strict=True)]
    errors = [abs(np.log(cost_us(fit) / time_us)) for cost_us, time_us in picks]
    return f"mean regret {np.mean(regrets):.1%}, worst {max(regrets):.0%}, mean error {np.mean(errors):.1%}"


def fit_of(values: list[float]) -> cost.Fit:
    return cost.Fit(**dict(zip(vars(cost.FIT), values, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("databases", nargs="+", type=Path, metavar="DATABASE")
    parser.add_argument("--shipped", action="store_true", help="the shipped records' times count too")
    arguments = parser.parse_args()
    problems, start = read_times(arguments.databases, arguments.shipped), np.log([*vars(cost.FIT).values()])
    if not problems:
        parser.error("there are no implicit-GEMM trials from an H100 or H200")
    print(f"{sum(map(len, problems))} trials. Before: {describe(problems, cost.FIT)}")

    def objective(logs: np.ndarray) -> np.ndarray:
        fit = fit_of(np.exp(logs).tolist())
        return np.concatenate([residuals(problems, fit), ANCHOR_WEIGHT * (logs - start)])

    solution = least_squares(objective, start, loss="soft_l1", f_scale=0.05, max_nfev=12)
    fit = fit_of([float(f"{value:.3g}") for value in np.exp(solution.x)])
    print(f"After: {describe(problems, fit)}")
    cost.FIT_PATH.write_text(json.dumps(vars(fit), indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
