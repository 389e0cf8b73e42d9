"""One problem's own buffers on a device: where they lie, and what can be done with them."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

from solvers.plan import Plan, round_up
from solvers.problem import FULL_ALIGNMENT_BYTES, Problem
from solvers.reference import Comparison

POISON = 0xFF  # NaN in every floating-point type, so that reading it shows too
GUARD_BYTES = 4096
ALLOCATION_ALIGNMENT_BYTES = 256
ROTATED_BYTES = 150e6  # three times the largest L2 cache
MAX_SETS = 192


def set_count(problem: Problem) -> int:
    """How many copies of the operands keep a run of calls from finding them in L2."""
    return min(MAX_SETS, math.ceil(ROTATED_BYTES / problem.total_bytes))


class Layout:
    """One set of operands: the inputs and then those that are written, each between guards of its own."""

    def __init__(self, problem: Problem) -> None:
        self.offsets_bytes: dict[str, int] = {}
        self.size_bytes = 0
        for name in problem.operands:
            if name == problem.result:
                self.inputs_bytes = self.size_bytes
            misalignment_bytes = problem.operand_alignment_bytes(name) % FULL_ALIGNMENT_BYTES
            start = self.offsets_bytes[name] = self.size_bytes + GUARD_BYTES + misalignment_bytes
            end = start + problem.size_bytes(name) + GUARD_BYTES
            self.size_bytes = round_up(end, ALLOCATION_ALIGNMENT_BYTES)
        # The exact results lie apart from the sets, with four bytes to an element.
        self.exact_offsets_bytes: dict[str, int] = {}
        self.exact_bytes = 0
        for name in problem.written:
            self.exact_offsets_bytes[name] = self.exact_bytes
            self.exact_bytes += round_up(4 * problem.elements(name), ALLOCATION_ALIGNMENT_BYTES)


@dataclass(frozen=True)
class Inspection:
    """What one call into poisoned buffers left behind."""

    comparison: Comparison
    wrote_elsewhere: bool
    checksum: int  # of the bits that it wrote
    longest_us: float  # the call took no longer than this


class Stopwatch(ABC):
    """Times a run of calls, as often as wanted."""

    def start(self) -> Self:
        """Set the calls going, where they can run beside the caller."""
        return self

    @abstractmethod
    def time_us(self) -> float:
        """The time of one call since `start`."""

    def close(self) -> None:  # noqa: B027
        """Free what it holds on the device."""


class Rig(ABC):
    """Random operands and their exact results. Running out of memory raises MemoryError."""

    sets = 1

    @abstractmethod
    def bind(self, plan: Plan) -> Any:
        """Make a plan ready for `inspect` and `stopwatch`."""

    @abstractmethod
    def inspect(self, run: Any) -> Inspection:
        """Poison the results and workspace, restore the updated operands, call, and look at every buffer."""

    @abstractmethod
    def stopwatch(self, run: Any, calls: int) -> Stopwatch: ...

    def close(self) -> None:  # noqa: B027
        """Free what it holds on the device."""
