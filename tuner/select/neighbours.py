"""The stored problems that are most like a given one."""

import itertools
import math
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, Protocol, TypeVar

import numpy as np

from perfdb.runtime import Timing
from solvers.caching import cached_property
from solvers.device import CPU, Device
from solvers.problem import Problem
from solvers.registry import all_solvers
from solvers.solver import Solver
from tuner.memo import Memo

SIBLING_DISTANCE = 1.0
CLOSE_DISTANCE = 4.0  # beyond it, what won or lost on the neighbours says little
_NEVER_CLOSE = CLOSE_DISTANCE + 0.1  # a difference that is enough by itself
_HALVES = ("fp16", "bf16")
# For each type, those whose records it borrows, and how far off they count. Few 8-bit problems are ever
# tuned, and a 16-bit one's tile is a better start than none.
_LENDERS: dict[str, dict[tuple[str, ...], float]] = {
    "fp32": {("fp32",): 0},
    "fp16": {_HALVES: 0},
    "bf16": {_HALVES: 0},
    "int8": {("int8",): 0, _HALVES: _NEVER_CLOSE},
    "fp8": {("fp8",): 0, _HALVES: _NEVER_CLOSE},
}
_PARTS = re.compile(r"-n(\d+)-(c\d+-k\d+-g\d+)-i([\dx]+)-(f.*)", re.ASCII)
_WINDOW = re.compile(r"f([\dx]+)-p([\dx]+)-s([\dx]+)-d([\dx]+)(.*)", re.ASCII)
Value = TypeVar("Value")


class Store(Protocol):
    unanswered: int

    def __hash__(self) -> int: ...

    def devices(self) -> list[str]: ...

    def keys(self, device: str, prefix: str = "", limit: int | None = None) -> list[str]: ...

    def timings(self, device: str, key: str) -> list[Timing]: ...


class Neighbour:
    """One stored problem's records. Outdated ones count too."""

    def __init__(self, key: str, timings: list[Timing], device: Device) -> None:
        self._key, self._device = key, device
        self._log_errors: dict[str, float | None] = {}
        # By solver, fastest first. The slower ones only save workspace.
        self.records: dict[str, list[Timing]] = {}
        for name, config, time_us in timings:
            if solver := all_solvers().get(name):
                completed = dict(sorted({**solver.defaults, **config}.items()))
                self.records.setdefault(name, []).append(Timing(name, completed, time_us))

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


def _numbers(text: str) -> list[int]:
    return [*map(int, text.split("x"))]


@lru_cache(maxsize=1024)
def _channel_coordinates(text: str) -> tuple[float, ...]:
    c, k, groups = (int(part[1:]) for part in text.split("-"))
    return (
        math.log2(c / groups),
        math.log2(k / groups),
        0.5 * math.log2(groups),
        0.5 * math.log2(math.gcd(c // groups, k // groups, 8)),
        3.0 * (groups > 1),
        3.0 * (groups == c > 1),
    )


@lru_cache(maxsize=1024)
def _window_coordinates(text: str) -> tuple[int, int, tuple[float, ...]]:
    """Input pixels for each output pixel, the taps, and the coordinates of all that follows a key's input."""
    *per_axis, suffixes = _WINDOW.findall(text)[0]
    taps, pad, stride, dilation = map(_numbers, per_axis)
    coordinates = (
        0.8 * math.log2(math.prod(taps)),
        0.8 * math.log2(math.prod(stride)),
        0.2 * math.log2(math.prod(dilation)),
        2.0 * (math.prod(taps) == 1 and not any(pad)),
        3.0 * ("tf32" in suffixes),
        0.4 * ("residual" in suffixes),
        0.2 * ("bias" in suffixes),
        1.0 * ("align" in suffixes),
        1.0 * ("outint8" in suffixes or "outfp8" in suffixes),
    )
    return math.prod(stride), math.prod(taps), coordinates


def _position(key: str) -> tuple[float, ...]:
    """A point whose L1 distances say how differently two problems run. One unit is twice the channels.

    It is read from the key's text, as building a `Problem` for every stored key would stall the first call.
    Many keys share their channels or their window, so those parts are cached.
    """
    n, channels, image, window = _PARTS.findall(key)[0]
    sizes, (step, taps, window_coordinates) = _numbers(image), _window_coordinates(window)
    pixels = math.prod(sizes) / step
    is_channels_last = "WC-n" in key
    # TMA and cuBLASLt's fast kernels read a 1x1 layer's planes in place, if each is a multiple of 16 bytes.
    has_ragged_planes = taps == step == 1 and math.prod(sizes) % (4 if "-fp32-" in key else 8) > 0
    return (
        0.8 * math.log2(int(n) * pixels),
        0.3 * math.log2(pixels),
        0.3 * math.log2(math.gcd(sizes[-1], 8)),
        _NEVER_CLOSE * (has_ragged_planes and not is_channels_last),
        5.0 * is_channels_last,
        *_channel_coordinates(channels),
        *window_coordinates,
    )


def _index(
    store: Store, device: Device, prefixes: tuple[str, ...]
) -> tuple[list[tuple[str, str]], np.ndarray]:
    """(device name, key) pairs, and a column with each one's position. The last row marks another GPU."""
    names, positions = [], []
    for name in store.devices():
        if (name == CPU.name) == device.is_gpu:
            continue
        for key in (key for prefix in prefixes for key in store.keys(name, prefix)):
            try:
                positions.append((*_position(key), SIBLING_DISTANCE * (name != device.name)))
            except (ValueError, LookupError, ArithmeticError):
                continue  # `convtune db check` reports it
            names.append((name, key))
    return names, np.array(positions, dtype=np.float32).T.copy()


def _neighbour(store: Store, device: Device, device_name: str, key: str) -> Neighbour:
    return Neighbour(key, store.timings(device_name, key), device)


_memos: dict[object, Memo[Any]] = {_index: Memo(64), _neighbour: Memo(1024)}


def _cached(read: Callable[..., Value], epoch: object, store: Store, *arguments: Any) -> Value:
    """What a locked store gave is not kept."""
    key, unanswered = (epoch, store, *arguments), store.unanswered
    if (value := _memos[read].get(key)) is None:
        value = read(store, *arguments)
        if store.unanswered == unanswered:
            _memos[read].remember(key, value)
    return value


def nearest(
    problem: Problem, device: Device, stores: Iterable[Store], count: int, epoch: object
) -> Neighbours:
    """A new `epoch` reads the stores again."""
    here = np.array([*_position(problem.key), 0], dtype=np.float32)[:, None]
    found: dict[tuple[str, str], tuple[float, Store]] = {}
    for store, (dtypes, type_distance) in itertools.product(stores, _LENDERS[problem.dtype].items()):
        prefixes = tuple(f"{problem.direction}-{dtype}-" for dtype in dtypes)
        names, positions = _cached(_index, epoch, store, device, prefixes)
        if names:
            distances = np.abs(positions - here).sum(axis=0) + type_distance
            last = min(count, len(names)) - 1
            for row in np.flatnonzero(distances <= np.partition(distances, last)[last]):
                found.setdefault(names[row], (float(distances[row]), store))
    closest = sorted(found.items(), key=lambda item: item[1][0])[:count]
    return [
        (distance, _cached(_neighbour, epoch, store, device, *name)) for name, (distance, store) in closest
    ]
