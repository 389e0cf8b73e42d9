"""Slabs: one load of A serves all taps along the width, or along the height too. cuda/slabs.cuh fills them.

Each line of positions is padded until a tap that runs off its end reads only zeros, and so is each image
if the height's taps share. The padding's results are computed and dropped.
"""

from typing import NamedTuple

from solvers.igemm.axes import Axes, Axis
from solvers.igemm.operands import MAX_WORD_PLANE
from solvers.igemm.stems import fold_of
from solvers.igemm.tensors import Tensor, access
from solvers.ops.conv import Conv

MAX_ROWS = 1024  # that TMA gathers at once


class Slab(NamedTuple):
    """What follows from the problem. A tile adds its positions to the halo's rows."""

    line_taps: int
    lines: int
    head_rows: int  # before the first tap's
    tap_rows: int  # from one tap to the next along the width
    line_rows: int  # the same along the height
    transposed_pixels: int  # in each load from channels-first planes. 0 if TMA loads rows of channels

    @property
    def taps(self) -> int:
        return self.line_taps * self.lines

    @property
    def halo_rows(self) -> int:
        return self.head_rows + (self.line_taps - 1) * self.tap_rows + (self.lines - 1) * self.line_rows


def slab_refusal(problem: Conv, axes: int) -> str | None:
    if problem.direction == "bwd-weights" or problem.dtype == "fp8" or fold_of(problem):
        return "slabs are for forward and backward-data, and not for stems or fp8"
    if max(problem.stride[-axes:]) > 1 or min(problem.filter[-axes:]) == 1:
        return "each axis that shares a slab needs several taps, and a stride of 1"
    return None


def transposed_pixels(problem: Conv, a: Tensor) -> int:
    """Two 16-bit pixels make a word if every line starts with one. 0 if A is not to be read as planes."""
    is_planar = a.strides[2] == 1 and 1 < a.channel_stride <= MAX_WORD_PLANE
    if not is_planar or a.gemm_channels % access(problem) or problem.element_bytes == 1:
        return 0
    return 2 if problem.element_bytes == 2 and problem.alignment_bytes >= 4 and a.sizes[2] % 2 == 0 else 1


def from_whole_word(axis: Axis, pixels: int) -> Axis:
    """Moves the start of each padded line back, so that a word of pixels is all data or all padding."""
    head = axis.lower % pixels
    return axis._replace(lower=axis.lower - head, reach=axis.reach + head)


def slab_of(axes: Axes, width: int, shared_axes: int, pixels: int) -> Slab:
    _, height, line = axes
    lines, line_rows = (height.taps, height.dilation * width) if shared_axes == 2 else (1, 0)
    head_rows = line.phases[0].first_offset - line.lower
    return Slab(line.taps, lines, head_rows, line.dilation, line_rows, pixels)
