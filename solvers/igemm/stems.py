"""Stems and patch embeddings have too few channels to fill a tile's rows, so part of the filter is folded
into the channels: all of its width, and as many of its lines as one stride covers (space-to-depth)."""

import math
from typing import NamedTuple

from solvers.igemm.axes import Axes, forward_axis, identity_axis
from solvers.igemm.packing import Columns, Packer, Stack, padded_channels
from solvers.igemm.tensors import Tensor, access
from solvers.ops.conv import Conv
from solvers.plan import Pointer, ceil_div, round_up


class Fold(NamedTuple):
    """A packed pixel holds the channels of `lines` pixels below each other, padded to `pitch`."""

    lines: int
    pitch: int
    channels: int  # that a window's pixels have together, with padding
    loaded_channels: int  # of those. The rest read as zeros
    filter: tuple[int, int, int]  # what is left of it


def is_stem(problem: Conv) -> bool:
    return problem.groups == 1 and problem.c <= access(problem)


def fold_of(problem: Conv) -> Fold | None:
    depth, height, width = problem.filter
    if not is_stem(problem) or problem.direction == "bwd-data" or width == 1 or problem.dilation[2] > 1:
        return None
    lines = min(height, problem.stride[1]) if problem.dilation[1] == 1 else 1
    # Past a window's end lies the next one, whose NaN would survive the zero weights there. So where windows
    # do not overlap, loads stop at the end. Loads start and stop at whole accesses.
    stops = problem.direction == "fwd" and width <= problem.stride[2]
    aligned_pixels = math.gcd(access(problem), problem.stride[2], width * stops)
    pitch = round_up(lines * problem.c, access(problem) // aligned_pixels)
    channels = padded_channels(problem, width * pitch)
    return Fold(
        lines, pitch, channels, width * pitch if stops else channels, (depth, ceil_div(height, lines), 1)
    )


def folded_x(packer: Packer, x: Tensor, axes: Axes, fold: Fold) -> tuple[Tensor, Axes]:
    """Padded lines of packed pixels, viewed as overlapping pixels that are each a whole window wide."""
    depth, height, width = axes
    stack = Stack(height.size, x.channels, x.strides[1], height.size)
    if fold.lines > 1:
        stacks = height.positions + fold.filter[1] - 1
        stack = Stack(stacks, x.channels, x.strides[1], height.size, height.stride, height.lower)
        height = forward_axis(stacks, height.positions, fold.filter[1], 0, 1, 1)
    stacked, window_stride = fold.lines * x.channels, width.stride * fold.pitch
    columns = Columns(stacked, x.channel_stride, fold.pitch, width.size, x.strides[2], -width.lower)
    rows = [(height.size, 0), (depth.size, x.strides[0]), (x.images, x.image_stride)]
    job = packer.add(x.pointer, rows, columns, (width.positions - 1) * window_stride + fold.channels, stack)
    sizes = (depth.size, height.size, width.positions)
    strides = (height.size * job.pitch, job.pitch, window_stride)
    layout = fold.loaded_channels, sizes, depth.size * strides[0], 1, strides, fold.channels
    return Tensor(job.pointer, x.images, *layout), (depth, height, identity_axis(width.positions))


def folded_weights(packer: Packer, fold: Fold) -> Tensor:
    problem = packer.problem
    (k_stride, c_stride, *strides), (depth, height, width) = problem.strides("w"), problem.filter
    columns = Columns(fold.lines * problem.c, c_stride, fold.pitch, width, strides[2])
    rows = [(fold.filter[1], 0), (depth, strides[0]), (problem.k, k_stride)]
    stack = Stack(fold.filter[1], problem.c, strides[1], height, fold.lines)
    job = packer.add(Pointer("w"), rows, columns, fold.channels, stack, is_b=True)
    return job.as_weights(math.prod(fold.filter), problem.k, taps_first=True)
