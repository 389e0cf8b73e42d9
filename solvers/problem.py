"""What every operation declares. `solvers.reference.Reference` adds what is needed to check its results."""

import contextlib
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar, Self, cast

from solvers.caching import cached_property
from solvers.commands import describe, only_command
from solvers.device import Device
from solvers.dtypes import ELEMENT_BYTES

MAX_SIZE = 2**31 - 1
MAX_ELEMENTS = 2**40
FULL_ALIGNMENT_BYTES = 16
LAUNCH_US = 3.0
# Between positions. Beyond it, what won or lost on a neighbour says little.
CLOSE_DISTANCE = 4.0

OPERATIONS: dict[str, type["Problem"]] = {}  # by name. Defining a subclass adds it


class Problem(ABC):
    """One frozen value with all that can change which kernel is right or best. Equal keys are equal problems.

    An operation is a subclass, and a `dataclass(frozen=True, kw_only=True, eq=False)`.
    `Problem(n=..., c=...)` makes a convolution, much as `pathlib.Path()` makes a `PosixPath`.
    """

    operation: ClassVar[str]
    # Each of the operation's keys starts with one of these, and no other operation's does.
    key_prefixes: ClassVar[tuple[str, ...]]
    # A run is given one address for each, in this order: at most 17, and "workspace" among them.
    # That one is 256-byte aligned, and holds anything at the start.
    buffers: ClassVar[tuple[str, ...]]
    # The numbers that a call may give, with their defaults. They never change which kernel is best.
    scalars: ClassVar[Mapping[str, float]] = {}

    dtype: str
    direction: str = "fwd"
    deterministic: bool = False  # whether the same operands must give the same bits
    alignment_bytes: int = FULL_ALIGNMENT_BYTES  # of every operand, unless its elements are larger

    def __init_subclass__(cls) -> None:
        OPERATIONS.setdefault(cls.operation, cls)

    def __new__(cls, **_fields: Any) -> Self:
        return cast(Self, object.__new__(OPERATIONS["conv"] if cls is Problem else cls))

    def _set(self, **fields: Any) -> None:
        """For `__post_init__`, which brings the fields into their one canonical form."""
        self.__dict__.update(fields)

    def _check_fields(self, **choices: tuple[str | None, ...]) -> None:
        """That each of these fields holds one of its choices, and that the alignment suits the type."""
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {getattr(self, name)!r}")
        self._set(alignment_bytes=whole_number("alignment_bytes", self.alignment_bytes, 1))
        if self.alignment_bytes not in (1, 2, 4, 8, 16) or self.alignment_bytes < self.element_bytes:
            raise ValueError(
                f"alignment_bytes must be a power of two from {self.element_bytes} to 16 for {self.dtype},"
                f" not {self.alignment_bytes!r}"
            )

    @staticmethod
    def parse(text: str) -> "Problem":
        """Read a key, or a MIOpenDriver or test_conv2d line that names one direction."""
        if not isinstance(text, str):
            raise TypeError(f"text must be a key or a driver line, not {type(text).__name__}")
        if operation_of(text.strip()):
            return Problem.from_key(text.strip())
        description = describe(only_command(text))
        problems = [OPERATIONS[description.operation](**fields) for fields in description.directions]
        if len(problems) != 1:
            raise ValueError(
                f"this line names {len(problems)} directions: choose one with -F 1, 2 or 4,"
                " or with a test's --disable flags"
            )
        return problems[0]

    @classmethod
    def from_key(cls, key: str) -> Self:
        """The inverse of `key`. Each operation overrides it for its own keys."""
        return cast(Self, (operation_of(key) or OPERATIONS["conv"]).from_key(key))

    @property
    @abstractmethod
    def key(self) -> str:
        """The name that records are stored under. It may only ever grow by optional suffixes."""

    def __str__(self) -> str:
        return self.key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Problem) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    # Operands

    @property
    @abstractmethod
    def inputs(self) -> tuple[str, ...]:
        """The operands that are only read."""

    @property
    @abstractmethod
    def results(self) -> tuple[str, ...]:
        """The operands that are written whole and hold anything at the start, the main one first."""

    @property
    def updated(self) -> tuple[str, ...]:
        """The operands that are read and then changed in place."""
        return ()

    @property
    def result(self) -> str:
        return self.results[0]

    @property
    def written(self) -> tuple[str, ...]:
        return (*self.results, *self.updated)

    @property
    def operands(self) -> tuple[str, ...]:
        return (*self.inputs, *self.written)

    @abstractmethod
    def shape(self, operand: str) -> tuple[int, ...]: ...

    def strides(self, operand: str) -> tuple[int, ...]:
        """The distances in elements along the axes of `shape`. Operands are dense."""
        shape = self.shape(operand)
        return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

    def operand_dtype(self, operand: str) -> str:
        return self.dtype

    def elements(self, operand: str) -> int:
        return math.prod(self.shape(operand))

    def size_bytes(self, operand: str) -> int:
        return self.elements(operand) * ELEMENT_BYTES[self.operand_dtype(operand)]

    def operand_alignment_bytes(self, operand: str) -> int:
        return max(self.alignment_bytes, ELEMENT_BYTES[self.operand_dtype(operand)])

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.dtype]

    @property
    def features(self) -> set[str]:
        """What a solver must list in `understands` to be offered this problem."""
        return set()

    # Cost

    @property
    def flops(self) -> int:
        return 0

    @cached_property
    def total_bytes(self) -> int:
        """Every operand moved once."""
        return sum(map(self.size_bytes, self.operands))

    def floor_us(self, device: Device) -> float:
        """The roofline: a time that no plain kernel beats."""
        return max(self.total_bytes / device.bytes_per_us, LAUNCH_US)

    # Similar problems

    def plainer_problems(self) -> Sequence["Problem"]:
        """The problems whose records serve this one while it has none of its own, nearest first."""
        return ()

    @classmethod
    def position(cls, key: str) -> tuple[float, ...]:
        """A point whose L1 distances say how differently two problems run. One unit is twice a size.

        It takes a key, since a program's first prediction asks it of every comparable stored problem.
        """
        return (math.log2(cls.from_key(key).total_bytes),)

    def neighbour_prefixes(self) -> Mapping[tuple[str, ...], float]:
        """How the keys of comparable problems start, and the distance that is added for each group."""
        return {self.key_prefixes: 0.0}

    @property
    def without_sizes(self) -> Hashable:
        """What stays the same when a layer is called with another batch or length."""
        return self.key

    @property
    def size(self) -> int:
        """A number that grows in proportion to the work, among problems that are equal `without_sizes`."""
        return self.elements(self.result)


def operation_of(key: str) -> type[Problem] | None:
    """The operation whose keys start like this text."""
    return next((kind for kind in OPERATIONS.values() if key.startswith(kind.key_prefixes)), None)


def problem_named(name: str) -> Problem | None:
    """None unless the name is a key."""
    with contextlib.suppress(ValueError):
        return Problem.from_key(name)
    return None


def as_problem(given: object, name: str = "problem") -> Problem:
    if not isinstance(given, Problem | str):
        raise TypeError(f"{name} must be a Problem, a key or a driver line, not {type(given).__name__}")
    return given if isinstance(given, Problem) else Problem.parse(given)


def whole_number(name: str, value: Any, least: int) -> int:
    if type(value) is int and least <= value <= MAX_SIZE:  # the usual case, dozens of times for a new shape
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if not least <= number <= MAX_SIZE:
        raise ValueError(f"{name} must be between {least} and {MAX_SIZE}, not {number}")
    return number
