"""How the GEMM's positions and the filter's taps fall on A, one spatial axis at a time."""

from functools import lru_cache
from typing import NamedTuple

from solvers.ops.conv import Conv


class Phase(NamedTuple):
    """The result's pixels `residue`, `residue + phase_stride`, ..., which all use the same taps."""

    residue: int
    positions: int
    taps: int
    first_tap: int
    first_offset: int


class Axis(NamedTuple):
    """With the j-th tap of a phase, position i reads A at `i * stride + first_offset + j * dilation`,
    and the filter at `first_tap + j * tap_step`. Only backward-data has more than one phase."""

    size: int  # of A
    phases: tuple[Phase, ...]
    stride: int
    dilation: int
    phase_stride: int
    tap_step: int
    positions: int  # of the first phase, which has the most
    busy_phases: tuple[Phase, ...]  # those with taps
    taps: int  # of all phases
    max_taps: int  # of one
    lower: int  # the least offset
    reach: int  # how far the greatest offset is beyond the least

    @property
    def is_identity(self) -> bool:
        return self.lower == self.reach == 0 and self.stride == 1 and self.positions == self.size

    def upper(self, positions: int) -> int:
        """Where the last of so many positions starts, counted from A's last pixel."""
        return self.lower + (positions - 1) * self.stride - (self.size - 1)


Axes = tuple[Axis, ...]  # depth, height and width


@lru_cache(maxsize=64)
def forward_axis(size: int, positions: int, taps: int, pad: int, stride: int, dilation: int) -> Axis:
    phases, reach = (Phase(0, positions, taps, 0, -pad),), (taps - 1) * dilation
    return Axis(size, phases, stride, dilation, 1, 1, positions, phases, taps, taps, -pad, reach)


def identity_axis(size: int) -> Axis:
    return forward_axis(size, size, 1, 0, 1, 1)


def forward_axes(problem: Conv) -> Axes:
    """Over x, with y's pixels as the positions."""
    geometry = (problem.filter, problem.pad, problem.stride, problem.dilation)
    return tuple(map(forward_axis, problem.input, problem.output, *geometry))
