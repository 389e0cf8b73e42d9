"""Operands with their groups in front, and the parts of them that each filter tap joins."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from solvers.cpu.arithmetic import Arrays, sum_type
from solvers.ops.conv import Conv
from solvers.plan import ceil_div


def grouped_operands(problem: Conv, arrays: Arrays) -> tuple[np.ndarray, ...]:
    """x and y as (group, channel, n, *pixels), and w as (group, k, c, *filter). The result is zeros."""

    def grouped(name: str) -> np.ndarray:
        outer, inner, *spatial = problem.shape(name)
        shape = problem.groups, -1, inner if name == "w" else outer, *spatial
        if name == problem.result:
            return np.zeros(problem.elements(name), sum_type(problem)).reshape(shape)
        array = arrays[name] if name == "w" else arrays[name].swapaxes(0, 1)
        return np.ascontiguousarray(array, sum_type(problem)).reshape(shape)

    return tuple(map(grouped, "xwy"))


def ungrouped_result(problem: Conv, operands: Sequence[np.ndarray]) -> np.ndarray:
    result = operands["xwy".index(problem.result)]
    result = result.reshape(-1, *result.shape[2:])
    return result if problem.result == "w" else result.swapaxes(0, 1)


def tap_windows(problem: Conv, box: Sequence[range]) -> Iterator[tuple[Any, ...]]:
    """For each tap that reaches x from this box of y's pixels: the tap, x's slices and the box's slices.

    Padding is never built, so its size costs nothing.
    """

    def along(axis: int) -> Iterator[tuple[int, slice, slice]]:
        stride, outputs = problem.stride[axis], box[axis]
        for tap in range(problem.filter[axis]):
            shift = tap * problem.dilation[axis] - problem.pad[axis]
            first = max(outputs.start, ceil_div(-shift, stride))
            stop = min(outputs.stop, ceil_div(problem.input[axis] - shift, stride))
            if first < stop:
                in_x = slice(first * stride + shift, (stop - 1) * stride + shift + 1, stride)
                yield tap, in_x, slice(first - outputs.start, stop - outputs.start)

    return (tuple(zip(*axes, strict=True)) for axes in itertools.product(*map(along, range(3))))


def multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Stacked matrix products. NumPy's matmul is slow on outer products, which depthwise layers make."""
    return a * b if a.shape[-1] == 1 else a @ b
