"""Any direction of a convolution as sums of plain correlations along its longest filter axis.

    direction     source   filter         result   terms
    fwd           x        w              y        the taps
    bwd-data      dy       w, backwards   dx       the taps
    bwd-weights   x        dy             dw       the positions

A stride or a dilation splits the results, the terms or both into phases, as in a polyphase filter. Within a
phase, the next result and the next term each move the same distance along the source.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from solvers.ops.conv import Conv
from solvers.plan import Pointer, ceil_div

_ROLES = {"fwd": ("x", "w", "y"), "bwd-data": ("y", "w", "x"), "bwd-weights": ("x", "y", "w")}


class Axis(NamedTuple):
    """fir.cu explains this and `Digit`."""

    results: int
    terms: int
    divisor: int
    result_step: int
    term_step: int
    remainder: int
    start: int
    source_size: int
    source_stride: int
    filter_stride: int
    result_stride: int


class Digit(NamedTuple):
    size: int
    source_stride: int
    filter_stride: int
    result_stride: int


class Correlation(NamedTuple):
    source: Pointer
    filter: Pointer
    along: Axis
    across: tuple[Axis, ...]
    kept: tuple[Digit, ...]
    summed: Digit
    result_phases: int
    phase_results: int  # of the longest phase, as are the terms
    term_phases: int  # that one result meets
    phase_terms: int
    result_lines: int  # the phases of all lines along the filter
    term_lines: int  # the same, of those that one result sums over


def long_axis(problem: Conv) -> int:
    return max((2, 1, 0), key=problem.filter.__getitem__)


def _axis(problem: Conv, axis: int) -> Axis:
    taps, stride, dilation = problem.filter[axis], problem.stride[axis], problem.dilation[axis]
    x_size, y_size, pad = problem.input[axis], problem.output[axis], problem.pad[axis]
    x, w, y = (problem.strides(name)[2 + axis] for name in "xwy")
    if problem.direction == "fwd":
        return Axis(y_size, taps, 1, stride, dilation, 0, -pad, x_size, x, w, y)
    if problem.direction == "bwd-weights":
        return Axis(taps, y_size, 1, dilation, stride, 0, -pad, x_size, x, y, w)
    start, remainder = divmod(pad - (taps - 1) * dilation, stride)
    return Axis(x_size, taps, stride, 1, dilation, remainder, start, y_size, y, -w, x)


@lru_cache(maxsize=64)
def correlation_of(problem: Conv) -> Correlation:
    source, filter_name, result = roles = _ROLES[problem.direction]
    (x_image, x_c, *_), (w_k, w_c, *w_strides), (y_image, y_k, *_) = map(problem.strides, "xwy")
    c, k = problem.c // problem.groups, problem.k // problem.groups

    def digit(size: int, **strides: int) -> Digit:
        return Digit(size, *[strides.get(name, 0) for name in roles])

    # Each of these is missing from one operand. The one that the result lacks is summed over.
    lacked_by = {"w": digit(problem.n, x=x_image, y=y_image), "y": digit(c, x=x_c, w=w_c)}
    lacked_by["x"] = digit(k, y=y_k, w=w_k)
    kept = lacked_by[source], digit(problem.groups, x=c * x_c, w=k * w_k, y=k * y_k), lacked_by[filter_name]
    across = [_axis(problem, axis) for axis in (2, 1, 0)]
    along = across.pop(2 - long_axis(problem))
    result_period, term_period = along.term_step * along.divisor, along.result_step * along.divisor
    result_phases, term_phases = min(result_period, along.results), min(along.result_step, along.terms)
    first_tap = (problem.taps - 1) * w_strides[2] if problem.direction == "bwd-data" else 0
    return Correlation(
        source=Pointer(source),
        filter=Pointer(filter_name, first_tap * problem.element_bytes),
        along=along,
        across=tuple(across),
        kept=kept,
        summed=lacked_by[result],
        result_phases=result_phases,
        phase_results=ceil_div(along.results, result_period),
        term_phases=term_phases,
        phase_terms=ceil_div(along.terms, term_period),
        result_lines=result_phases * problem.elements(result) // along.results,
        term_lines=term_phases * lacked_by[result].size * math.prod([axis.terms for axis in across]),
    )
