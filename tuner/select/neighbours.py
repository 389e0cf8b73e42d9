"""The stored problems that are most like a given one."""

import itertools
import math
from collections.abc import Hashable, Iterable
from functools import lru_cache

import numpy as np

from perfdb.runtime import ShippedRecords, Timing, UserRecords
from solvers.caching import cached_property
from solvers.device import CPU, Device
from solvers.problem import Problem, problem_named
from solvers.registry import all_solvers
from solvers.solver import Solver

SIBLING_DISTANCE = 1.0
Store = UserRecords | ShippedRecords


class Neighbour:
    """One stored problem's records. Outdated ones count too."""

    def __init__(self, device_name: str, key: str, timings: list[Timing], device: Device) -> None:
        self.device_name, self.key, self._device = device_name, key, device
        self._log_errors: dict[str, float | None] = {}
        # By solver, fastest first. The slower ones only save workspace.
        self.records: dict[str, list[Timing]] = {}
        for name, config, time_us in timings:
            if solver := all_solvers().get(name):
                completed = dict(sorted({**solver.defaults, **config}.items()))
                self.records.setdefault(name, []).append(Timing(name, completed, time_us))

    @cached_property
    def _problem(self) -> Problem | None:
        return problem_named(self.key)

    def log_error(self, solver: Solver) -> float | None:
        """log(measured time / cost), for the solver's fastest config that it still accepts."""
        if solver.name not in self._log_errors:
            problem, device, records = self._problem, self._device, self.records.get(solver.name, [])
            errors = (
                math.log(record.time_us / solver.cost_us(problem, device, record.config))
                for record in records
                if problem
                and solver.is_applicable(problem, device)
                and solver.accepts(problem, device, record.config)
            )
            self._log_errors[solver.name] = next(errors, None)
        return self._log_errors[solver.name]


Neighbours = list[tuple[float, Neighbour]]  # with their distances, nearest first


@lru_cache(maxsize=64)
def _index(
    store: Store, _epoch: Hashable, device: Device, kind: type[Problem], prefixes: tuple[str, ...]
) -> tuple[list[tuple[str, str]], np.ndarray]:
    """(device name, key) pairs, and a column with each one's position. The last row marks another GPU."""
    names, positions = [], []
    for name in store.devices():
        if (name == CPU.name) == device.is_gpu:
            continue
        for key in (key for prefix in prefixes for key in store.keys(name, prefix)):
            try:
                positions.append((*kind.position(key), SIBLING_DISTANCE * (name != device.name)))
            except (ValueError, LookupError, ArithmeticError):
                continue  # `convtune db check` reports it
            names.append((name, key))
    return names, np.array(positions, dtype=np.float32).T.copy()


@lru_cache(maxsize=1024)
def _neighbour(store: Store, _epoch: Hashable, device: Device, device_name: str, key: str) -> Neighbour:
    return Neighbour(device_name, key, store.timings(device_name, key), device)


def nearest(
    problem: Problem, device: Device, stores: Iterable[Store], count: int, epoch: Hashable
) -> Neighbours:
    """A new `epoch` reads the stores again. So does a store whose last read went unanswered, for a lock."""
    here = np.array([*problem.position(problem.key), 0], dtype=np.float32)[:, None]
    found: dict[tuple[str, str], tuple[float, Store]] = {}
    for store, (prefixes, added_distance) in itertools.product(stores, problem.neighbour_prefixes().items()):
        names, positions = _index(store, (epoch, store.unanswered), device, type(problem), prefixes)
        if names:
            distances = np.abs(positions - here).sum(axis=0) + added_distance
            last = min(count, len(names)) - 1
            for row in np.flatnonzero(distances <= np.partition(distances, last)[last]):
                found.setdefault(names[row], (float(distances[row]), store))
    closest = sorted(found.items(), key=lambda item: item[1][0])[:count]
    return [
        (distance, _neighbour(store, (epoch, store.unanswered), device, *name))
        for name, (distance, store) in closest
    ]
