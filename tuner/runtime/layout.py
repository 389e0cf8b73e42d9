"""What an array's strides say about its layout."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from solvers.problem import FULL_ALIGNMENT_BYTES


@cache
def memory_order(axes: int, channels_last: bool) -> tuple[int, ...]:
    """The axes from the outermost in memory to the contiguous one."""
    return (0, *range(2, axes), 1) if channels_last and axes > 2 else tuple(range(axes))


@lru_cache(maxsize=16)  # a new shape asks twice, for Python's allocation and for C's
def dense_strides(shape: tuple[int, ...], channels_last: bool) -> tuple[int, ...]:
    """In elements."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(memory_order(len(shape), channels_last)):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


def suggests_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """PyTorch's reading of strides: they grow from the channels through the pixels to the batch."""
    least = 0
    for axis in reversed(memory_order(len(shape), True)):
        if abs(strides[axis]) < max(least, 1) or (axis == 0 and least == abs(strides[1])):
            return False
        least = abs(strides[axis]) * max(shape[axis], 1)
    return True


class Operand(NamedTuple):
    """An array of any library, without its values."""

    name: str
    shape: tuple[int, ...]
    strides_bytes: tuple[int, ...]
    element_bytes: int
    dtype: str  # in convtune's spelling, if it has one
    ordinal: int | None  # of its GPU
    address: int
    is_read_only: bool = False

    @property
    def place(self) -> str:
        return "the CPU" if self.ordinal is None else f"GPU {self.ordinal}"

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.element_bytes

    @property
    def alignment_bytes(self) -> int:
        """The CPU's solvers do not mind it."""
        address = 0 if self.ordinal is None else self.address
        return (address | FULL_ALIGNMENT_BYTES) & -(address | FULL_ALIGNMENT_BYTES)

    @property
    def is_writable(self) -> bool:
        """Each axis must step over all that the axes with smaller strides reach."""
        reach_bytes = self.element_bytes
        for step_bytes, size in sorted(zip(map(abs, self.strides_bytes), self.shape, strict=True)):
            if size > 1 and step_bytes < reach_bytes and 0 not in self.shape:
                return False
            reach_bytes += step_bytes * (size - 1)
        return not self.is_read_only

    def is_dense(self, channels_last: bool) -> bool:
        step_bytes = self.element_bytes
        for axis in reversed(memory_order(len(self.shape), channels_last)):
            if self.shape[axis] != 1 and self.strides_bytes[axis] != step_bytes:
                return False
            step_bytes *= self.shape[axis] or 1
        return self.address % self.element_bytes == 0

    @property
    def certain_layout(self) -> bool | None:
        """Whether it is channels last, or None if both layouts are the same bytes."""
        first, last = self.is_dense(False), self.is_dense(True)
        if first and last:
            return None
        return last or (not first and suggests_channels_last(self.shape, self.strides_bytes))


def choose_channels_last(activation: Operand, other: Operand, other_is_filter: bool) -> bool:
    """The activation decides. If it reads both ways, a second activation does, and then PyTorch's rule."""
    for operand in (activation,) if other_is_filter else (activation, other):
        if (layout := operand.certain_layout) is not None:
            return layout
    return any(suggests_channels_last(array.shape, array.strides_bytes) for array in (activation, other))
