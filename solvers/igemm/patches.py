"""Strided backward-data by depth-to-space: the phases are the GEMM's columns, so any stride will do.

Padded dx is cut into patches of one stride along each axis. Pixel r of patch q takes dy[q - j] times the
filter at r + j * stride. That is a layer with stride 1, whose channels are a patch's pixels and channels
together, and whose weights are zero where the filter has no tap. The epilogue drops the pixels of the first
and last patches that are padding.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from solvers.igemm.axes import Axes
from solvers.igemm.packing import Columns, Packer, padded_channels
from solvers.igemm.stems import is_stem
from solvers.igemm.tensors import ACCESS_BYTES, Mode, Tensor, access, coalesce
from solvers.igemm.v4r1 import backward_axis
from solvers.ops.conv import Conv
from solvers.plan import Pointer, ceil_div

DEPTH_TO_SPACE = 2  # as a value of the parameter `interleave`
MAX_ZERO_FACTOR = 8  # on the weights, which a 3-D filter just longer than its stride stays within
MAX_COUNT = 2**29


class Patch(NamedTuple):
    """Its tuples run over depth, height and width."""

    sizes: tuple[int, ...]  # the stride, unless dx ends sooner
    heads: tuple[int, ...]  # the pixels of the first patch that are padding
    starts: tuple[int, ...]  # where a patch's first pixel and tap meet the dilated filter: 0, or before it
    taps: tuple[int, ...]
    steps: tuple[int, ...]  # from one of those taps to the next, in the dilated filter
    axes: Axes  # over dy, with the patches as the positions
    inner_channels: int  # that are neighbours in memory. Columns run over them first, and then over pixels

    @property
    def pixels(self) -> int:
        return math.prod(self.sizes)


@lru_cache(maxsize=64)
def patch_of(problem: Conv) -> Patch:
    along = []
    geometry = problem.input, problem.output, problem.filter, problem.pad, problem.stride, problem.dilation
    for x_size, y_size, filter_size, pad, stride, dilation in zip(*geometry, strict=True):
        (skipped, head), step = divmod(pad, stride), stride if stride > 1 else dilation
        taps = (filter_size - 1) * dilation // step + 1
        # Patches that start with dx are stored in vectors. That is free if the last tap has zeros to spare.
        start = head - stride if head and (filter_size - 1) * dilation + stride - head < taps * step else 0
        if start:
            skipped, head = skipped + 1, 0
        axis = backward_axis(ceil_div(head + x_size, stride), y_size, taps, skipped, 1, step // stride)
        along.append((min(stride, head + x_size), head, start, taps, step, axis))
    sizes, heads, starts, all_taps, steps, axes = zip(*along, strict=True)
    inner_channels = problem.c // problem.groups if problem.channels_last else 1
    return Patch(sizes, heads, starts, all_taps, steps, axes, inner_channels)


def patch_refusal(problem: Conv) -> str | None:
    if problem.direction != "bwd-data" or max(problem.stride) == 1:
        return "depth-to-space is for strided backward-data"
    patch = patch_of(problem)
    products = patch.pixels * math.prod(patch.taps)
    if products > MAX_ZERO_FACTOR * problem.taps:
        return f"depth-to-space would pad the filter with zeros to over {MAX_ZERO_FACTOR} times its size"
    axes = list(zip(problem.filter, problem.dilation, problem.stride, problem.output, strict=True))
    overlaps = any([size > 1 and (taps - 1) * step >= stride for taps, step, stride, size in axes])
    has_zeros = any([stride > 1 and (taps % stride or step > 1) for taps, step, stride, _ in axes])
    if has_zeros and not (overlaps and (is_stem(problem) or problem.groups > 1)):
        return "depth-to-space's zeros would spread a NaN, as only stems and groups with overlap may"
    if max(products * problem.c, *map(math.prod, zip(patch.taps, patch.steps, strict=True))) > MAX_COUNT:
        return "depth-to-space counts the weights' rows and the filter's span in 32 bits"
    return None


def _run(problem: Conv, patch: Patch, *lengths: int) -> int:
    """How many neighbouring columns always lie together in lines of these lengths."""
    return patch.inner_channels * math.gcd(patch.sizes[2], *lengths)


def store_run(problem: Conv, patch: Patch) -> int:
    """The columns that are always neighbours in dx, aligned, and dropped together."""
    if problem.channels_last and problem.groups > 1:
        return patch.inner_channels
    return _run(problem, patch, patch.heads[2], problem.input[2])


def patch_weights(packer: Packer, patch: Patch) -> Tensor:
    problem = packer.problem
    k_stride, c_stride, *strides = problem.strides("w")
    group_c, group_k = problem.c // problem.groups, problem.k // problem.groups
    columns, taps = group_c * patch.pixels, math.prod(patch.taps)
    inner, outer = (patch.inner_channels, c_stride), (group_c // patch.inner_channels, c_stride)
    # w is B as it lies if the taps of each axis cut the filter into whole patches, whose columns are one run.
    is_whole = patch.sizes == patch.steps and patch.pixels * taps == problem.taps
    can_load = problem.alignment_bytes >= ACCESS_BYTES and problem.element_bytes == 2 and problem.groups == 1
    if is_whole and can_load and max(problem.dilation) == 1:
        column_modes = coalesce([inner, *[(patch.sizes[i], strides[i]) for i in (2, 1, 0)], outer])
        (_, tap_stride), *more = coalesce([(patch.taps[i], patch.steps[i] * strides[i]) for i in (2, 1, 0)])
        w = Tensor(Pointer("w"), taps, columns, (1, 1, group_k), tap_stride, 1, (0, 0, k_stride), 0)
        if column_modes == [(columns, 1)] and not more and w.has_rows_of_channels(access(problem)):
            return w
    # The kernel adds the offset of a row's filter tap, which it works out from the pixel and the tap.
    rows: list[Mode] = [inner, (patch.pixels, 0), outer, (problem.groups, group_k * k_stride), (taps, 0)]
    lengths = patch.starts[2], patch.steps[2], problem.filter[2]
    run = _run(problem, patch, *lengths) if problem.dilation[2] == 1 else patch.inner_channels
    row_taps = {
        "patch": patch_param(patch),
        "columns": columns * problem.groups,
        "taps": patch.taps,
        "dilation": problem.dilation,
        "starts": patch.starts,
        "steps": patch.steps,
        "filter": problem.filter,
        "strides": strides,
    }
    pitch = padded_channels(problem, group_k)
    source = Pointer("w"), rows, Columns(group_k, k_stride, group_k)
    job = packer.add(*source, pitch, is_b=True, row_taps=row_taps, run=run)
    return job.as_weights(taps, columns, taps_first=False)


def patch_param(patch: Patch) -> dict[str, Any]:
    """The `Patch` of patch.cuh."""
    return {"inner_channels": patch.inner_channels, "sizes": patch.sizes}


def scatter_param(problem: Conv, patch: Patch) -> dict[str, Any]:
    """The `Scatter` of output.cuh."""
    ends = zip(patch.heads, problem.input, patch.axes, problem.stride, strict=True)
    return {
        "patch": patch_param(patch),
        "channels": problem.c // problem.groups,
        "heads": patch.heads,
        "tails": [head + size - (axis.positions - 1) * stride for head, size, axis, stride in ends],
        "strides": problem.strides("x")[2:],
    }
