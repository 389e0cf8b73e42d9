"""Backward-data of a layer that skips every second pixel, such as a residual network's shortcut.

Only its first phase has taps. The tile that computes a pixel of dx also stores the zeros beside and below it.
So the other phases need no tiles, and channels first is written in whole vectors with no second pass.
"""

import itertools

from solvers.igemm.axes import Axes
from solvers.ops.conv import Conv

ZERO_FILL = 3  # as a value of the parameter `interleave`


def zero_fill_refusal(problem: Conv) -> str | None:
    if problem.direction != "bwd-data" or problem.stride[2] != 2:
        return "zero fill is for backward-data with a stride of 2 along the width"
    if problem.has_epilogue:
        return "an epilogue would have to run on the zeros too"
    for size, taps, pad, stride in zip(
        problem.input, problem.filter, problem.pad, problem.stride, strict=True
    ):
        if stride > 1 and (stride, taps, pad, size % 2) != (2, 1, 0, 0):
            return "zero fill needs a stride of 2, one tap, no padding and an even size on each strided axis"
    if problem.alignment_bytes < 2 * problem.element_bytes:
        return "a pixel and the zero beside it are one store, which must be aligned"
    return None


def busy_axes(axes: Axes) -> Axes:
    return tuple([axis._replace(phases=axis.busy_phases) for axis in axes])


def offsets_of_zeros(problem: Conv, spreads: bool) -> list[int]:
    """From a computed pixel to each zero that is stored with it. A spread vector has those beside it."""
    choices = [range(stride) for stride in (*problem.stride[:2], 1 if spreads else 2)]
    _, _, depth, height, width = problem.strides("x")
    return [d * depth + h * height + w * width for d, h, w in itertools.product(*choices)][1:]
