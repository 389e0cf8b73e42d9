"""`depthwise`: which problems it takes, and which configs are worth trying."""

import bisect
import itertools
import math
from functools import lru_cache
from typing import ClassVar

from solvers.depthwise import launches
from solvers.depthwise.strip import Strip, can_band, max_channels, strip_of
from solvers.depthwise.tiling import MAX_SHARED_BYTES, MAX_TILE_SPAN, Tiling, tiling_of
from solvers.device import Device
from solvers.direct.roles import Roles
from solvers.ops.conv import OPTIONAL_FEATURES, Conv
from solvers.plan import Plan
from solvers.problem import MAX_SIZE
from solvers.solver import APPLICABLE, Applicability, Config, Solver, refuse

MAX_NARROW_CHANNELS = 4
MAX_TAPS = 64
MAX_STRIDE = 8
MAX_REACH = 128
_COLUMNS = (1, 2, 4, 7, 8, 14)
_BANDS = (1, 2, 4, 7)
_CHANNELS = (1, 2, 4, 8)
_TILES_KIB = (6, 12, 24, 48, 80)
_THREADS = (128, 256)
_MAX_CANDIDATES = 48


def _strip(problem: Conv, config: Config) -> Strip:
    return strip_of(problem, config["columns"], config["channels"], config["band"])


def _tiling(problem: Conv, config: Config) -> Tiling:
    return tiling_of(_strip(problem, config), config["tile_kib"] * 1024, config["threads"])


def _smallest_tiling(strip: Strip) -> Tiling:
    return tiling_of(strip, 0, max(_THREADS))


def _fits(strip: Strip) -> bool:
    """Whether a tile of this one strip can run. Any budget then has a tile that can."""
    if not strip.fits_in_registers or strip.teams > max(_THREADS):
        return False
    smallest = _smallest_tiling(strip)
    return smallest.shared_bytes <= MAX_SHARED_BYTES and math.prod(smallest.tiles) <= MAX_SIZE


@lru_cache(maxsize=64)
def _ranked_strips(problem: Conv, banded: bool) -> list[Strip]:
    channels = [count for count in _CHANNELS if count <= max_channels(problem)]
    if banded:
        shapes = itertools.product(_COLUMNS[2:], channels[:3], _BANDS[1:] if can_band(problem) else ())
    else:
        shapes = itertools.product(_COLUMNS, channels, _BANDS[:1])
    return sorted((strip_of(problem, *shape) for shape in shapes), key=lambda strip: strip.plane_instructions)


def _best_strips(problem: Conv, banded: bool, count: int) -> list[Strip]:
    strips = list(itertools.islice(filter(_fits, _ranked_strips(problem, banded)), count))
    return [strip for strip in strips if strip.plane_instructions < 1.6 * strips[0].plane_instructions]


def _config(strip: Strip, tile_kib: int, threads: int, waves: int = 1) -> Config:
    shape = {"columns": strip.columns, "band": strip.band, "channels": strip.channels}
    return {**shape, "tile_kib": tile_kib, "threads": threads, "waves": waves}


class Depthwise(Solver[Conv]):
    """A thread takes `band` rows of `columns` of y for `channels` channels, and a block of up to `threads` a
    tile of about `tile_kib`. Backward-weights is split to fill the GPU `waves` times."""

    name = "depthwise"
    understands = OPTIONAL_FEATURES
    parameters: ClassVar = {
        "columns": _COLUMNS,
        "band": _BANDS,
        "channels": _CHANNELS,
        "tile_kib": _TILES_KIB,
        "threads": _THREADS,
        "waves": (0, 1, 4),
    }

    def is_applicable(self, problem: Conv, device: Device) -> Applicability:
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
        terms = Roles(problem).sources_per_group * problem.taps
        if problem.direction != "bwd-weights" and terms > launches.MAX_TERMS:
            return refuse(f"needs sums of at most {launches.MAX_TERMS} terms")
        if not _best_strips(problem, False, 1):
            return refuse("one strip's inputs must fit in a block's registers and shared memory")
        return APPLICABLE

    def is_valid(self, problem: Conv, device: Device, config: Config) -> bool:
        return (
            config["channels"] <= max_channels(problem)
            and (config["waves"] == 1 or problem.direction == "bwd-weights")
            and (config["band"] == 1 or can_band(problem))
            and _fits(strip := _strip(problem, config))
            and strip.teams <= config["threads"]
        )

    def configs(self, problem: Conv, device: Device) -> list[Config]:
        strips = _best_strips(problem, False, 4) + _best_strips(problem, True, 6)
        return [
            _config(strip, tile_kib, threads, waves)
            for strip in strips
            for tile_kib in _TILES_KIB
            for threads in _THREADS
            if strip.teams <= threads
            for waves in (self.parameters["waves"] if problem.direction == "bwd-weights" else (1,))
        ]

    def candidates(self, problem: Conv, device: Device) -> list[Config]:
        """The cheapest distinct launches. Rows and bands take turns, since costs compare them roughly."""
        distinct: dict[object, Config] = {}
        for config in (self.default_config(problem, device), *super().candidates(problem, device)):
            tiling = _tiling(problem, config)
            splits = launches.split_count(tiling, device, config["waves"])
            shape = (config[name] for name in ("columns", "band", "channels"))
            distinct.setdefault((*shape, *tiling.extents, tiling.members, splits), config)
        places = [itertools.count(), itertools.count()]
        in_turns = sorted(distinct.values(), key=lambda config: next(places[config["band"] > 1]))
        return in_turns[:_MAX_CANDIDATES]

    def default_config(self, problem: Conv, device: Device) -> Config:
        """The cheapest of a few: a call waits for this, and each tiling takes time to work out."""
        strips = _best_strips(problem, False, 1)
        share_kib = problem.total_bytes / 1024 / device.sm_count
        if share_kib < 512 or problem.taps > 9:  # otherwise single rows keep up with memory
            strips += _best_strips(problem, True, 1)
        small_halo = _smallest_tiling(strips[0]).source.moved_bytes < 1024
        sizes_kib = _TILES_KIB[bisect.bisect((32, 64), share_kib) if small_halo else 2 :][:3:2]
        configs = (_config(strip, size_kib, max(_THREADS)) for strip in strips for size_kib in sizes_kib)
        return self.ranked(problem, device, configs)[0]

    def cost_us(self, problem: Conv, device: Device, config: Config) -> float:
        return launches.cost_us(_tiling(problem, config), device, config["waves"])

    def plan(self, problem: Conv, device: Device, config: Config) -> Plan:
        return launches.plan(problem, _tiling(problem, config), device, config["waves"])

    def plan_for_any_size(self, problem: Conv, device: Device, config: Config) -> Plan:
        """With every edge checked, and rows read element by element, as an odd width needs anyway."""
        strip = strip_of(problem, config["columns"], config["channels"], config["band"], any_size=True)
        if not _fits(strip) or strip.teams > config["threads"]:
            return self.plan(problem, device, config)
        tiling = tiling_of(strip, config["tile_kib"] * 1024, config["threads"])
        return launches.plan(problem, tiling, device, config["waves"])
