"""Stems and patch embeddings have too few channels to fill a tile's rows, so part of the filter counts as
more channels: all of its width, and as many of its lines as one stride covers."""

import math
from dataclasses import dataclass

from solvers.igemm.packing import Columns, Packer, Stack, padded_channels, piece
from solvers.igemm.tensors import Tensor
from solvers.igemm.walks import Phase, Walk
from solvers.plan import Pointer, ceil_div, round_up
from solvers.problem import Problem


@dataclass(frozen=True)
class Fold:
    """A packed pixel holds the channels of `lines` pixels below each other, padded to `pitch`."""

    lines: int
    pitch: int
    channels: int  # that a window's pixels have together, with padding
    filter: tuple[int, int, int]  # what is left of it


def fold_of(problem: Problem) -> Fold | None:
    depth, height, width = problem.filter
    is_stem = problem.groups == 1 and problem.c <= piece(problem) and problem.direction != "bwd-data"
    if not is_stem or width == 1 or problem.dilation[2] > 1:
        return None
    lines = min(height, problem.stride[1]) if problem.dilation[1] == 1 else 1
    # Every window must start at a whole piece.
    pitch = round_up(lines * problem.c, piece(problem) // math.gcd(piece(problem), problem.stride[2]))
    return Fold(lines, pitch, padded_channels(problem, width * pitch), (depth, ceil_div(height, lines), 1))


def folded_image(
    packer: Packer, x: Tensor, walks: tuple[Walk, ...], fold: Fold
) -> tuple[Tensor, tuple[Walk, ...]]:
    """Padded lines of packed pixels, viewed as overlapping pixels that are each a whole window wide."""
    depth, height, width = walks
    stack = Stack(height.size, x.channels, x.strides[1], height.size)
    if fold.lines > 1:
        stacks = height.positions + fold.filter[1] - 1
        stack = Stack(stacks, x.channels, x.strides[1], height.size, height.step, height.lower)
        height = Walk(stacks, (Phase(0, height.positions, fold.filter[1], 0, 0),))
    last_start = (width.positions - 1) * width.step
    columns = Columns(
        fold.lines * x.channels, x.channel_stride, fold.pitch, width.size, x.strides[2], -width.lower
    )
    rows = [(height.size, 0), (depth.size, x.strides[0]), (x.images, x.image_stride)]
    job = packer.add(
        x.pointer, rows, columns, least_pitch=last_start * fold.pitch + fold.channels, stack=stack
    )
    sizes, strides = (
        (depth.size, height.size, width.positions),
        (height.size * job.pitch, job.pitch, width.step * fold.pitch),
    )
    image = Tensor(
        job.pointer, x.images, fold.channels, sizes, depth.size * strides[0], 1, strides, fold.channels
    )
    return image, (depth, height, Walk.identity(width.positions))


def folded_weights(packer: Packer, fold: Fold) -> Tensor:
    problem = packer.problem
    (k_stride, c_stride, *strides), (depth, height, width) = problem.strides("w"), problem.filter
    columns = Columns(fold.lines * problem.c, c_stride, fold.pitch, width, strides[2])
    rows = [(fold.filter[1], 0), (depth, strides[0]), (problem.k, k_stride)]
    stack = Stack(fold.filter[1], problem.c, strides[1], height, fold.lines)
    job = packer.add(Pointer("w"), rows, columns, is_matrix=True, least_pitch=fold.channels, stack=stack)
    return job.as_weights(math.prod(fold.filter), problem.k, taps_first=True)
