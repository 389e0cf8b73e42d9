"""How the GEMM's positions and the filter's taps fall on the image, one spatial axis at a time."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from solvers.problem import Problem


@dataclass(frozen=True)
class Phase:
    """The result's pixels `residue`, `residue + spread`, ..., which all use the same taps."""

    residue: int
    positions: int
    taps: int
    first_tap: int
    first_offset: int


@dataclass(frozen=True)
class Walk:
    """With the j-th tap of a phase, position i reads the image at

        i * step + first_offset + j * offset_step

    and the filter at `first_tap + j * tap_step`. The first phase has the most positions.
    """

    size: int
    phases: tuple[Phase, ...]
    step: int = 1
    spread: int = 1
    offset_step: int = 1
    tap_step: int = 1

    @staticmethod
    @lru_cache(maxsize=64)
    def identity(size: int) -> "Walk":
        return Walk(size, (Phase(0, size, 1, 0, 0),))

    @property
    def positions(self) -> int:
        return self.phases[0].positions

    @cached_property
    def busy_phases(self) -> tuple[Phase, ...]:
        return tuple(phase for phase in self.phases if phase.taps)

    @cached_property
    def most_taps(self) -> int:
        return max(phase.taps for phase in self.phases)

    @cached_property
    def lower(self) -> int:
        """The least offset."""
        return min((phase.first_offset for phase in self.busy_phases), default=0)

    @cached_property
    def reach(self) -> int:
        """How far the greatest offset is beyond the least."""
        last = (phase.first_offset + (phase.taps - 1) * self.offset_step for phase in self.busy_phases)
        return max(last, default=0) - self.lower

    @cached_property
    def is_identity(self) -> bool:
        return (self.step, self.lower, self.reach, self.positions) == (1, 0, 0, self.size)

    @property
    def only_skips(self) -> bool:
        """Whether this is the identity on every `step`-th pixel."""
        return self.lower == self.reach == 0 and (self.positions - 1) * self.step < self.size

    def upper(self, positions: int) -> int:
        """Where the last of so many positions starts, counted from the image's last pixel."""
        return self.lower + (positions - 1) * self.step - (self.size - 1)


def forward_walks(problem: Problem) -> tuple[Walk, ...]:
    """Over x, with y's pixels as the positions."""
    axes = zip(
        problem.input,
        problem.output,
        problem.filter,
        problem.pad,
        problem.stride,
        problem.dilation,
        strict=True,
    )
    return tuple(
        Walk(size, (Phase(0, positions, taps, 0, -pad),), step=stride, offset_step=dilation)
        for size, positions, taps, pad, stride, dilation in axes
    )
