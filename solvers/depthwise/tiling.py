"""Cuts a problem into tiles that fit in shared memory, and a tile into its threads' shares."""

import bisect
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from solvers.depthwise.box import Box
from solvers.depthwise.strip import Strip, balanced
from solvers.dtypes import ELEMENT_BYTES
from solvers.plan import ceil_div, has_channel_terms, round_up
from solvers.problem import MAX_SIZE

IMAGE, CHANNEL, DEPTH, HEIGHT, WIDTH = range(5)
# Offsets inside a tile are 32-bit, with room for a strip or a vector past the end.
MAX_TILE_SPAN = MAX_SIZE - 2**16
MAX_SHARED_BYTES = 96 * 1024  # every GPU from sm_80 on gives a block this much
_LINE_BYTES = 16
_TERMS_BYTES = 8  # `ChannelTerms`
_CACHE_LINE_BYTES = 128


class Tiling:
    """`extents` are the tile's in the result, along (n, channel, depth, height, width)."""

    def __init__(self, strip: Strip, budget_bytes: int, max_threads: int) -> None:
        self.strip, self.roles, self.problem = strip, strip.roles, strip.roles.problem
        problem, roles = self.problem, self.roles
        self.sums_weights = problem.direction == "bwd-weights"
        self.sizes, self._source_sizes = problem.shape(roles.result), problem.shape(roles.source)
        self._spans = [
            (taps - 1) * step + 1 for taps, step in zip(problem.filter, problem.dilation, strict=True)
        ]
        self._result_element_bytes = ELEMENT_BYTES[problem.result_dtype]
        # Small planes go in sets that make a long run, and that fill whole sectors if they are written.
        plane_bytes = math.prod(self.sizes[DEPTH:]) * self._result_element_bytes
        sector_planes = 1 if self.sums_weights else 32 // math.gcd(32, plane_bytes)
        self._plane_set = round_up(ceil_div(384, plane_bytes), sector_planes)
        self.filter_rows = roles.sources_per_group * problem.filter[0] * problem.filter[1]
        self.filter_pitch = problem.filter[2] if problem.channels_last else round_up(problem.filter[2], 4)
        self._channel_filter_bytes = 0 if self.sums_weights else 4 * self.filter_rows * self.filter_pitch

        self.extents = self._fit(budget_bytes, max_threads // strip.teams * strip.channels)
        self.tiles = list(map(ceil_div, self.sizes, self.extents))
        self.pixel_tiles = math.prod(self.tiles) // self.tiles[CHANNEL]
        self.lines_per_plane = self.extents[HEIGHT] // strip.result_height
        self.lines = self.extents[IMAGE] * self.extents[DEPTH] * self.lines_per_plane
        self.strips = self.extents[WIDTH] // strip.result_width
        self.channel_lanes = self.extents[CHANNEL] // strip.channels
        max_members = max_threads // (self.channel_lanes * strip.teams)
        self.line_lanes = balanced(self.lines, max(1, max_members // self.strips))
        self.members = balanced(self.strips * self.line_lanes, max_members)
        self.threads = round_up(self.channel_lanes * strip.teams * self.members, 32)

        # In shared memory: the line table, the source's box, perhaps the result's, the filters, and perhaps
        # the channels' terms. Those are outside the budget, so that a scale leaves a config's tiles alone.
        self.source = Box(problem, roles.source, self._source_extents(self.extents))
        self.result = Box(problem, roles.result, self.extents)
        self.holds_result = strip.staged or self.sums_weights
        self._source_start_bytes = round_up(_LINE_BYTES * self.lines, _CACHE_LINE_BYTES)
        source_bytes = round_up(self.source.shared_bytes, _CACHE_LINE_BYTES)
        self._result_start_bytes = self._source_start_bytes + source_bytes
        self.filter_start_bytes = self._result_start_bytes + self.holds_result * self.result.shared_bytes
        end_bytes = self.filter_start_bytes + self.extents[CHANNEL] * self._channel_filter_bytes
        self.terms_start_bytes = round_up(end_bytes, 16)
        if has_channel_terms(problem):
            end_bytes = self.terms_start_bytes + _TERMS_BYTES * self.extents[CHANNEL]
        self.shared_bytes = max(end_bytes, self.sums_weights * 4 * strip.sums * (self.threads + 1))

    def _source_extents(self, extents: Sequence[int]) -> list[int]:
        """The most of the source that a tile needs, wherever it lies."""
        channels, per_group = extents[CHANNEL], self.roles.results_per_group
        straddles = channels % per_group > 0 and per_group % channels > 0
        groups = ceil_div(channels - 1, per_group) + 1 if straddles else ceil_div(channels, per_group)
        needed = [extents[IMAGE], groups * self.roles.sources_per_group]
        for extent, span, stride in zip(extents[DEPTH:], self._spans, self.problem.stride, strict=True):
            read = (extent + span - 2) // stride + 1 if self.roles.backward else (extent - 1) * stride + span
            needed.append(read)
        return list(map(min, needed, self._source_sizes))

    def _tile_bytes(self, extents: Sequence[int]) -> int:
        """The result counts even where it bypasses shared memory, so that a budget also bounds the work."""
        return (
            math.prod(self._source_extents(extents)) * self.problem.element_bytes
            + math.prod(extents) * self._result_element_bytes
            + extents[CHANNEL] * self._channel_filter_bytes
            + extents[IMAGE] * extents[DEPTH] * extents[HEIGHT] // self.strip.result_height * _LINE_BYTES
        )

    def _growth(self, budget_bytes: int) -> list[tuple[int, int]]:
        """The axes in the order that they grow, each with a cap."""
        problem, element_bytes = self.problem, self.problem.element_bytes
        whole = self.sizes
        if problem.channels_last:
            # A cache line of channels, or less where a large filter's halo would leave no room for pixels.
            channels = _CACHE_LINE_BYTES // element_bytes
            if whole[CHANNEL] < 2 * channels:
                channels = whole[CHANNEL]
            square = [min(size, side) for size, side in zip(whole[DEPTH:], (2, 7, 7), strict=True)]
            while channels * element_bytes > 16 and self._tile_bytes([1, channels, *square]) > budget_bytes:
                channels = 1 << (channels - 1).bit_length() - 1
        else:
            channels = min(self.roles.results_per_group, 8)
        pixels = budget_bytes / (2 * element_bytes * channels)
        side = int(pixels ** (1 / max(1, sum(size > 1 for size in whole[DEPTH:]))))
        rest = [(axis, whole[axis]) for axis in (HEIGHT, WIDTH, DEPTH)]
        if problem.channels_last:
            first = [(CHANNEL, channels), (WIDTH, max(side * 3 // 2, 14)), (DEPTH, side // 2)]
            return [*first, *rest, (IMAGE, whole[IMAGE]), (CHANNEL, whole[CHANNEL])]
        # Small planes: enough channels for long runs, and then images, which share those channels' filters.
        planes = [(CHANNEL, max(channels, self._plane_set)), (IMAGE, whole[IMAGE]), (CHANNEL, whole[CHANNEL])]
        if self.strip.staged:
            return [*((axis, whole[axis]) for axis in (WIDTH, HEIGHT, DEPTH)), *planes]
        first = [(CHANNEL, channels), (WIDTH, max(side, 1024 // element_bytes)), (DEPTH, side // 4)]
        return [*first, *rest, *planes]

    def _evened(self, axis: int, size: int, most: int, unit: int) -> int:
        """Equal tiles of at most `most` units. A tile's channels keep to whole cache lines or sectors."""
        step = 1
        if axis == CHANNEL and self.problem.channels_last and most < size:
            unit_bytes = unit * self.problem.element_bytes
            line, sector = _CACHE_LINE_BYTES // unit_bytes, 32 // unit_bytes
            step = line if line <= most and size % line == 0 else sector if sector <= most else 1
        elif axis == CHANNEL and self._plane_set <= most < size:
            step = self._plane_set
        return balanced(ceil_div(size, step), most // step) * step

    def _fit(self, budget_bytes: int, max_channels: int) -> list[int]:
        """Grow the tile from one strip, which may itself be over the budget."""
        problem = self.problem
        units = (1, self.strip.channels, 1, self.strip.result_height, self.strip.result_width)
        image_elements = max(problem.strides(name)[0] for name in "xy")
        limits = {IMAGE: MAX_TILE_SPAN // image_elements, CHANNEL: max_channels}
        extents = list(units)
        for axis, cap in self._growth(budget_bytes) if budget_bytes else ():
            unit, size = units[axis], ceil_div(self.sizes[axis], units[axis])
            least, most = extents[axis] // unit, min(size, ceil_div(min(cap, limits.get(axis, cap)), unit))
            if most <= least:
                continue

            def tile_bytes(count: int, axis: int = axis) -> int:
                return self._tile_bytes([*extents[:axis], count * units[axis], *extents[axis + 1 :]])

            if tile_bytes(least + 1) > budget_bytes:
                most = least
            elif tile_bytes(most) > budget_bytes:
                most = least + bisect.bisect_right(range(least + 1, most), budget_bytes, key=tile_bytes)
            extents[axis] = max(least, self._evened(axis, size, most, unit)) * unit
            if axis == IMAGE and extents[axis] < size:
                break
            # A staged result must stay one run in each image.
            if self.strip.staged and axis >= DEPTH and extents[axis] < self.sizes[axis]:
                break
        return extents

    def _axis_params(self, axis: int) -> dict[str, int]:
        """The `TileAxis` of tile.cuh."""
        scale, shift, divisor, factor = 1, 0, 1, 1
        if axis == CHANNEL:
            divisor, factor = self.roles.results_per_group, self.roles.sources_per_group
        elif axis >= DEPTH:
            stride, pad = self.problem.stride[axis - DEPTH], self.problem.pad[axis - DEPTH]
            if self.roles.backward:
                shift, divisor = pad - self._spans[axis - DEPTH] + stride, stride
            else:
                scale, shift = stride, -pad
        sizes = {"tiles": self.tiles[axis], "extent": self.extents[axis], "size": self.sizes[axis]}
        return {**sizes, "scale": scale, "shift": shift, "divisor": divisor, "factor": factor}

    @property
    def boxes(self) -> list[Box]:
        """Those that are copied."""
        return [self.source, self.result] if self.holds_result else [self.source]

    def constants(self) -> dict[str, int]:
        """The macros of the kernels."""
        last, any_size = self.problem.channels_last, self.strip.any_size
        has_small_planes = self.holds_result and math.prod(self.sizes[DEPTH:]) <= 256 and not any_size
        source_pitch, result_pitch = (
            1 if not last else 0 if any_size else box.compiled_pitch for box in (self.source, self.result)
        )
        return self.strip.constants() | {
            "channels_fastest": last or has_small_planes,
            "levels": 2 if max(len(box.levels) for box in self.boxes) <= 3 else 4,
            "skewed": (any_size and not last) or any(box.skewed for box in self.boxes),
            "source_pitch": source_pitch,
            "result_pitch": self.sums_weights and result_pitch,
        }

    def params(self) -> dict[str, Any]:
        """The `Tiling` of tile.cuh."""
        roles = self.roles
        depth, height = roles.axis_params(0), roles.axis_params(1)
        signed_bytes = -self.problem.element_bytes if roles.backward else self.problem.element_bytes

        def step_bytes(axis: int, step: int) -> int:
            """A step that leaves the box is never taken."""
            return min(step, self.source.extents[axis]) * self.source.shared_strides[axis] * signed_bytes

        shares = "lines", "lines_per_plane", "line_lanes", "strips", "members", "channel_lanes"
        return {
            "axes": [self._axis_params(axis) for axis in range(5)],
            "depth": depth,
            "height": height,
            "source": self.source.params(self._source_start_bytes, self.threads, slides=True),
            "result": self.result.params(self._result_start_bytes, self.threads, slides=self.sums_weights),
            "results_per_group": roles.results_per_group,
            "sources_per_group": roles.sources_per_group,
            "source_width": self._source_sizes[WIDTH],
            "row_step_bytes": step_bytes(HEIGHT, height["source_step"]),
            "depth_step_bytes": step_bytes(DEPTH, depth["source_step"]),
            **{name: getattr(self, name) for name in shares},
        }


@lru_cache(maxsize=256)
def tiling_of(strip: Strip, budget_bytes: int, threads: int) -> Tiling:
    tiling = Tiling(strip, budget_bytes, threads)
    # The budget leaves out the gaps between runs, which can outweigh short runs.
    if budget_bytes and tiling.shared_bytes > MAX_SHARED_BYTES:
        return tiling_of(strip, budget_bytes // 2, threads)
    return tiling
