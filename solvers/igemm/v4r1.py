"""Strided backward-data as dense GEMMs, after MIOpen's V4R1.

dx[i] takes dy[o] * w[t] wherever i + pad = o * stride + t * dilation. Which taps t can meet i only
depends on i % stride, so each residue is a convolution of its own with stride 1: a phase. Every
element of dx is in exactly one phase. A phase without taps still runs, and writes its zeros.
"""

import math

from solvers.igemm.walks import Phase, Walk
from solvers.plan import ceil_div
from solvers.problem import Problem


def _backward_walk(x_size: int, y_size: int, filter_size: int, pad: int, stride: int, dilation: int) -> Walk:
    common = math.gcd(stride, dilation)
    y_tilda = stride // common  # the distance between one phase's taps
    least_taps = {(tap * dilation - pad) % stride: tap for tap in range(min(y_tilda, filter_size))}
    phases = []
    for residue in range(min(stride, x_size)):
        positions = ceil_div(x_size - residue, stride)
        if residue not in least_taps:
            phases.append(Phase(residue, positions, 0, 0, 0))
            continue
        least_tap = least_taps[residue]
        y_dot_slice = ceil_div(filter_size - least_tap, y_tilda)
        # The taps are taken from the last to the first, so that the offsets into dy grow.
        last_tap = least_tap + (y_dot_slice - 1) * y_tilda
        first_offset = (residue + pad - last_tap * dilation) // stride
        phases.append(Phase(residue, positions, y_dot_slice, last_tap, first_offset))
    return Walk(y_size, tuple(phases), spread=stride, offset_step=dilation // common, tap_step=-y_tilda)


def backward_walks(problem: Problem) -> tuple[Walk, ...]:
    """Over dy, with each phase's pixels of dx as the positions."""
    geometry = (problem.filter, problem.pad, problem.stride, problem.dilation)
    return tuple(map(_backward_walk, problem.input, problem.output, *geometry))


def reads_dy_in_vectors(problem: Problem) -> bool:
    """Whether the GEMM's neighbouring pixels are neighbours in dy, so that its planes load as they lie.

    With padding at either end, a 1x1 filter only uses a slice of each row of dy, and a vector that
    crossed a row's end would pick up the border. The stride does not matter.
    """
    unpadded_output = tuple(map(ceil_div, problem.input, problem.stride))
    is_padded = any(problem.pad) or problem.output != unpadded_output
    return problem.taps == 1 and not is_padded
