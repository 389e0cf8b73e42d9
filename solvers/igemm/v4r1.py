"""Strided backward-data as dense GEMMs, after MIOpen's V4R1.

dx[i] takes dy[o] * w[t] wherever i + pad = o * stride + t * dilation. Which taps t can meet i only
depends on i % stride, so each residue is a convolution of its own with stride 1: a phase. Every
element of dx is in exactly one phase. A phase without taps still runs, and writes its zeros.
"""

import math
from functools import lru_cache

from solvers.igemm.axes import Axes, Axis, Phase
from solvers.ops.conv import Conv
from solvers.plan import ceil_div

MAX_PHASES = 72  # over the three axes together, which is what the kernels' tables hold
PAIRED_PHASES = 4  # as a value of the parameter `interleave`. Old records have 3, for a path that is gone


def has_too_many_phases(problem: Conv) -> bool:
    return problem.direction == "bwd-data" and sum(map(min, problem.stride, problem.input)) > MAX_PHASES


@lru_cache(maxsize=64)
def backward_axis(x_size: int, y_size: int, filter_size: int, pad: int, stride: int, dilation: int) -> Axis:
    common = math.gcd(stride, dilation)
    # Between one phase's taps: in the filter (MIOpen's YTilda), and in dy.
    tap_step, dy_step = stride // common, dilation // common
    least_taps = {(tap * dilation - pad) % stride: tap for tap in range(min(tap_step, filter_size))}
    phases = []
    for residue in range(min(stride, x_size)):
        positions = ceil_div(x_size - residue, stride)
        if residue not in least_taps:
            phases.append(Phase(residue, positions, 0, 0, 0))
            continue
        least_tap = least_taps[residue]
        taps = ceil_div(filter_size - least_tap, tap_step)  # MIOpen's YDotSlice
        # The taps are taken from the last to the first, so that the offsets into dy grow.
        last_tap = least_tap + (taps - 1) * tap_step
        first_offset = (residue + pad - last_tap * dilation) // stride
        phases.append(Phase(residue, positions, taps, last_tap, first_offset))
    busy, counts = tuple([phase for phase in phases if phase.taps]), [phase.taps for phase in phases]
    lower = min([phase.first_offset for phase in busy], default=0)
    reach = max([phase.first_offset + (phase.taps - 1) * dy_step for phase in busy], default=0) - lower
    summary = (phases[0].positions, busy, sum(counts), max(counts), lower, reach)
    return Axis(y_size, tuple(phases), 1, dy_step, stride, -tap_step, *summary)


def backward_axes(problem: Conv) -> Axes:
    """Over dy, with each phase's pixels of dx as the positions."""
    geometry = (problem.filter, problem.pad, problem.stride, problem.dilation)
    return tuple(map(backward_axis, problem.input, problem.output, *geometry))


def reads_dy_in_vectors(problem: Conv) -> bool:
    """Whether the GEMM's neighbouring pixels are neighbours in dy, so that its planes load as they lie.

    With padding at either end, a 1x1 filter only uses a slice of each row of dy, and a vector that
    crossed a row's end would pick up the border. The stride does not matter.
    """
    unpadded_output = tuple(map(ceil_div, problem.input, problem.stride))
    is_padded = any(problem.pad) or problem.output != unpadded_output
    return problem.taps == 1 and not is_padded
