"""How the threads of norm_passes.cu share x, so that each stays on the same channels.

A block takes a tile of channels, in one image of a group norm or in all images of a batch norm. Its threads
are `columns` by `lanes`. The lanes of a column, in all `splits` blocks of the tile, take its rows in turn.
There are two views of x:

- By rows, it is a matrix whose columns are vectors. In channels last a row is a pixel. In channels first a
  row is an image of a batch norm, and a vector may span planes, so that 7x7 planes move in 16 bytes too.
- By planes, which needs channels first, a column is a channel and its rows are its vectors.
"""

import math
from dataclasses import dataclass
from typing import Any

from solvers.caching import cached_property
from solvers.dtypes import ELEMENT_BYTES
from solvers.ops.norm import Norm
from solvers.plan import ceil_div, round_up

WARP_THREADS = 32
# Rows and blocks are counted in 31 bits, with room for a round of lanes past the last row.
MAX_ROWS = MAX_PLANES = 2**30
# A thread adds its values one by one in fp32, so it must not take too many.
MAX_STEPS = 2048


def aligned_elements(problem: Norm) -> int:
    """The most elements of x, and of y, that one access can move."""
    return max(1, problem.alignment_bytes // max(problem.element_bytes, ELEMENT_BYTES[problem.result_dtype]))


@dataclass(frozen=True)
class View:
    problem: Norm
    by_rows: bool

    @property
    def is_possible(self) -> bool:
        if self.by_rows:
            return self.plane == 1 or self.problem.kind != "group"
        return not self.problem.channels_last

    @property
    def max_threads(self) -> int:
        """In a block, and in an SM: the kernel's registers are limited to fit so many."""
        return 512 if self.by_rows else 1024

    @cached_property
    def elements(self) -> int:
        return self.problem.elements("x")

    @property
    def images(self) -> int:
        """Those that have statistics of their own."""
        return self.problem.n if self.problem.kind == "group" else 1

    @property
    def group_channels(self) -> int:
        return self.problem.c // self.problem.groups

    @cached_property
    def plane(self) -> int:
        """The elements from one channel to the next."""
        return 1 if self.problem.channels_last else self.problem.pixels

    @cached_property
    def vector(self) -> int:
        """The elements in one access."""
        return math.gcd(aligned_elements(self.problem), self.plane * (self.problem.c if self.by_rows else 1))

    @property
    def row_values(self) -> int:
        """A channel's elements in one row."""
        return self.plane if self.by_rows else self.vector

    @cached_property
    def rows(self) -> int:
        return self.problem.n // self.images * self.problem.pixels // self.row_values

    def columns(self, channels: int) -> int:
        return channels * self.plane // self.vector if self.by_rows else channels

    def least_channels(self, whole_groups: bool) -> int:
        """A tile holds a multiple of so many, which fill whole columns."""
        channels = self.vector // math.gcd(self.vector, self.plane)
        return math.lcm(channels, self.group_channels if whole_groups else 1)


@dataclass(frozen=True)
class Tiling:
    view: View
    tile_channels: int
    lanes: int
    splits: int = 1

    @classmethod
    def of(cls, view: View, max_columns: int, max_threads: int, whole_groups: bool) -> "Tiling":
        """Tiles of equal width, as wide as is allowed."""
        least = view.least_channels(whole_groups)
        units = view.problem.c // least
        tiles = ceil_div(units, max_columns // view.columns(least))
        tile_channels = ceil_div(units, tiles) * least
        lanes = max_threads // view.columns(tile_channels)
        if not view.by_rows and lanes > 8:  # so that a column's lanes take whole lines of 128 bytes
            lanes -= lanes % 8
        return cls(view, tile_channels, min(lanes, view.rows))

    @cached_property
    def columns(self) -> int:
        return self.view.columns(self.tile_channels)

    @property
    def tiles(self) -> int:
        return ceil_div(self.view.problem.c, self.tile_channels)

    @cached_property
    def blocks(self) -> int:
        return self.tiles * self.splits * self.view.images

    @cached_property
    def threads(self) -> int:
        return round_up(self.columns * self.lanes, WARP_THREADS)

    @property
    def steps(self) -> int:
        """The most rows that a thread takes."""
        return ceil_div(self.view.rows, self.splits * self.lanes)

    def params(self) -> dict[str, Any]:
        """The `Tiling` of tiling.cuh."""
        view, problem = self.view, self.view.problem
        even_steps, last_rows = divmod(view.rows, self.splits * self.lanes)
        return {
            "image_stride": problem.c * problem.pixels,
            "channel_stride": view.plane,
            "row_stride": view.plane * (problem.c if view.by_rows else problem.c - 1),
            "tiles": self.tiles,
            "splits": self.splits,
            "columns": self.columns,
            "lanes": self.lanes,
            "group_channels": view.group_channels,
            "plane": view.plane if view.by_rows else view.plane // view.vector,
            "channels": problem.c,
            "tile_channels": self.tile_channels,
            "even_steps": even_steps,
            "last_rows": last_rows,
        }
