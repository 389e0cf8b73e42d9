"""The stored problems that are most like a given one."""

import math
import re
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Protocol

import numpy as np

from perfdb import Entry, Record
from solvers.device import CPU, Device
from solvers.problem import Problem
from solvers.solver import Solver
from tuner.runtime.defaults import with_defaults

MAX_INDEXED_KEYS = 10_000  # for each store, device, direction and type
SIBLING_DISTANCE = 1.0
_SIZES = re.compile(
    r"-n(\d+)-c(\d+)-k(\d+)-g(\d+)-i([\dx]+)-f([\dx]+)-p([\dx]+)-s([\dx]+)-d([\dx]+)(.*)", re.ASCII
)


class Store(Protocol):
    def __hash__(self) -> int: ...

    def devices(self) -> list[str]: ...

    def keys(self, device: str, prefix: str = "", limit: int | None = None) -> list[str]: ...

    def lookup(self, device: str, key: str) -> Entry: ...


class Neighbour:
    """One stored problem's records. Outdated ones count too."""

    def __init__(self, entry: Entry, device: Device) -> None:
        self._key, self._device = entry.key, device
        self._log_errors: dict[str, float | None] = {}
        # By solver, fastest first. The slower ones only save workspace.
        self.records: dict[str, list[Record]] = {}
        for record in with_defaults(entry).records:
            self.records.setdefault(record.solver, []).append(record)

    @cached_property
    def _problem(self) -> Problem | None:
        try:
            return Problem.from_key(self._key)
        except ValueError:
            return None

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


@lru_cache(maxsize=2048)
def _position(key: str) -> list[float]:
    """A point whose L1 distances say how differently two problems run. One unit is twice the channels.

    It is read from the key's text, as building a `Problem` for every stored key would stall the first call.
    """
    match = _SIZES.search(key)
    if not match:
        raise ValueError(f"{key!r} is not a key")
    n, c, k, groups = map(int, match.groups()[:4])
    sizes, taps, pad, stride, dilation = ([*map(int, text.split("x"))] for text in match.groups()[4:9])
    pixels, suffixes, log = math.prod(sizes) / math.prod(stride), match[10], math.log2
    return [
        0.8 * log(n * pixels),
        0.3 * log(pixels),
        log(c / groups),
        log(k / groups),
        0.5 * log(groups),
        0.8 * log(math.prod(taps)),
        0.8 * log(math.prod(stride)),
        0.2 * log(math.prod(dilation)),
        0.3 * log(math.gcd(sizes[-1], 8)),
        0.5 * log(math.gcd(c // groups, k // groups, 8)),
        2.0 * (math.prod(taps) == 1 and not any(pad)),
        3.0 * (groups > 1),
        3.0 * (groups == c > 1),
        5.0 * ("WC-n" in key),
        3.0 * ("tf32" in suffixes),
        0.4 * ("residual" in suffixes),
        0.2 * ("bias" in suffixes),
        1.0 * ("align" in suffixes),
    ]


@lru_cache(maxsize=64)
def _index(
    store: Store, device: Device, prefixes: tuple[str, ...], _epoch: object
) -> tuple[list[tuple[str, str]], np.ndarray]:
    """(device name, key) pairs, and their positions. The last coordinate marks another GPU's records."""
    names, positions = [], []
    for name in store.devices():
        if (name == CPU.name) == device.is_gpu:
            continue
        for key in (key for prefix in prefixes for key in store.keys(name, prefix, MAX_INDEXED_KEYS)):
            try:
                positions.append([*_position(key), SIBLING_DISTANCE * (name != device.name)])
            except (ValueError, TypeError, ArithmeticError):
                continue  # `convtune db check` reports it
            names.append((name, key))
    return names, np.array(positions, dtype=np.float32)


@lru_cache(maxsize=1024)
def _neighbour(store: Store, device: Device, device_name: str, key: str, _epoch: object) -> Neighbour:
    return Neighbour(store.lookup(device_name, key), device)


def nearest(
    problem: Problem, device: Device, stores: Iterable[Store], count: int, epoch: object
) -> Neighbours:
    """A new `epoch` reads the stores again."""
    dtypes = ("fp16", "bf16") if problem.element_bytes == 2 else (problem.dtype,)
    prefixes = tuple(f"{problem.direction}-{dtype}-" for dtype in dtypes)
    here = np.array([*_position(problem.key), 0], dtype=np.float32)
    found: dict[tuple[str, str], tuple[float, Store]] = {}
    for store in stores:
        names, positions = _index(store, device, prefixes, epoch)
        if names:
            distances = np.abs(positions - here).sum(axis=1)
            for row in np.argsort(distances, kind="stable")[:count]:
                found.setdefault(names[row], (float(distances[row]), store))
    closest = sorted(found.items(), key=lambda item: item[1][0])[:count]
    return [(distance, _neighbour(store, device, *name, epoch)) for name, (distance, store) in closest]
