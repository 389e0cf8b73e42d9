"""`depthwise`: which problems it takes, and which configs are worth trying."""

import bisect
import itertools
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import ClassVar

from solvers.depthwise import launches
from solvers.depthwise.strip import Strip, most_channels, strip_of
from solvers.depthwise.tiling import MAX_SHARED_BYTES, MAX_TILE_SPAN, Tiling, tiling_of
from solvers.device import Device
from solvers.direct.roles import Roles
from solvers.plan import Plan
from solvers.problem import MAX_SIZE, Problem
from solvers.solver import APPLICABLE, Applicability, Config, Solver, refuse

MAX_NARROW_CHANNELS = 4
MAX_TAPS = 64
MAX_STRIDE = 8
MAX_REACH = 128
_COLUMNS = (1, 2, 4, 7, 8, 14)
_CHANNELS = (1, 2, 4, 8)
_TILES_KIB = (6, 12, 24, 48, 80)
_THREADS = (128, 256)
_STRIPS_TRIED = 4


def _tiling(problem: Problem, config: Config) -> Tiling:
    return tiling_of(
        problem, config["columns"], config["channels"], config["tile_kib"] * 1024, config["threads"]
    )


def _fits(strip: Strip) -> bool:
    """Whether a tile of this one strip can run. Any budget then has a tile that can."""
    problem = strip.roles.problem
    rows = problem.elements(strip.roles.result) // problem.shape(strip.roles.result)[4]
    return (
        strip.fits_in_registers
        and strip.teams <= max(_THREADS)
        and rows * strip.count // strip.channels <= MAX_SIZE  # blocks, at most
        and tiling_of(problem, strip.columns, strip.channels, 0, max(_THREADS)).shared_bytes
        <= MAX_SHARED_BYTES
    )


@lru_cache(maxsize=64)
def _ranked_strips(problem: Problem) -> list[Strip]:
    widest = most_channels(problem)
    shapes = itertools.product(_COLUMNS, [count for count in _CHANNELS if count <= widest])
    return sorted((strip_of(problem, *shape) for shape in shapes), key=lambda strip: strip.row_instructions)


def _best_strips(problem: Problem) -> Iterator[Strip]:
    return filter(_fits, _ranked_strips(problem))


def _config(strip: Strip, tile_kib: int, threads: int, waves: int = 1) -> Config:
    return {
        "columns": strip.columns,
        "channels": strip.channels,
        "tile_kib": tile_kib,
        "threads": threads,
        "waves": waves,
    }


class Depthwise(Solver):
    """A thread takes `columns` of y for `channels` channels, and a block of up to `threads` a tile of about
    `tile_kib`. Backward-weights is split into enough blocks to fill the GPU `waves` times."""

    name = "depthwise"
    parameters: ClassVar[Mapping[str, tuple[int, ...]]] = {
        "columns": _COLUMNS,
        "channels": _CHANNELS,
        "tile_kib": _TILES_KIB,
        "threads": _THREADS,
        "waves": (1, 4),
    }

    def is_applicable(self, problem: Problem, device: Device) -> Applicability:
        if device.compute_capability < 80:
            return refuse("needs a GPU from sm_80 on")
        if min(problem.c, problem.k) > MAX_NARROW_CHANNELS * problem.groups:
            return refuse(f"needs groups of at most {MAX_NARROW_CHANNELS} input or output channels")
        if max(problem.filter) > MAX_TAPS:
            return refuse(f"needs at most {MAX_TAPS} taps along each axis")
        if max(problem.stride) > MAX_STRIDE:
            return refuse(f"needs strides of at most {MAX_STRIDE}")
        if max((problem.filter[2] - 1) * problem.dilation[2], problem.pad[2]) > MAX_REACH:
            return refuse(f"needs the filter and the padding to reach at most {MAX_REACH} columns")
        if max(problem.strides("x")[0], problem.strides("y")[0], problem.elements("w")) > MAX_TILE_SPAN:
            return refuse("needs 32-bit offsets within one image and within w")
        terms = Roles.of(problem).sources_per_group * problem.taps
        if problem.direction != "bwd-weights" and terms > launches.MAX_TERMS:
            return refuse(f"needs sums of at most {launches.MAX_TERMS} terms")
        if next(_best_strips(problem), None) is None:
            return refuse("one strip's inputs must fit in a block's registers and shared memory")
        return APPLICABLE

    def is_valid(self, problem: Problem, device: Device, config: Config) -> bool:
        return (
            config["channels"] <= most_channels(problem)
            and (config["waves"] == 1 or problem.direction == "bwd-weights")
            and _fits(strip := strip_of(problem, config["columns"], config["channels"]))
            and strip.teams <= config["threads"]
        )

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        strips = list(itertools.islice(_best_strips(problem), _STRIPS_TRIED))
        return [
            _config(strip, tile_kib, threads, waves)
            for strip in strips
            if strip.row_instructions < 1.6 * strips[0].row_instructions
            for tile_kib in _TILES_KIB
            for threads in _THREADS
            if strip.teams <= threads
            for waves in (self.parameters["waves"] if problem.direction == "bwd-weights" else (1,))
        ]

    def candidates(self, problem: Problem, device: Device) -> list[Config]:
        """Configs that come to the same launch are tried once."""
        distinct: dict[object, Config] = {}
        for config in (self.default_config(problem, device), *super().candidates(problem, device)):
            tiling = _tiling(problem, config)
            splits = launches.split_count(tiling, device, config["waves"])
            distinct.setdefault((tiling.strip, *tiling.extents, tiling.members, splits), config)
        return list(distinct.values())

    def default_config(self, problem: Problem, device: Device) -> Config:
        """The cheapest of three tile sizes: a call waits for this, and each tiling takes time to work out."""
        strip = next(_best_strips(problem))
        share_kib = problem.total_bytes / 1024 / device.sm_count
        small_halo = (
            tiling_of(problem, strip.columns, strip.channels, 0, _THREADS[1]).source.moved_bytes < 1024
        )
        sizes_kib = _TILES_KIB[bisect.bisect((32, 256), share_kib) if small_halo else 2 :][:3]
        threads = _THREADS[strip.teams > 4]
        return self.ranked(problem, device, (_config(strip, kib, threads) for kib in sizes_kib))[0]

    def cost_us(self, problem: Problem, device: Device, config: Config) -> float:
        return launches.cost_us(_tiling(problem, config), device, config["waves"])

    def plan(self, problem: Problem, device: Device, config: Config) -> Plan:
        return launches.plan(_tiling(problem, config), device, config["waves"])
