"""Operands as the main loops see them: in the caller's buffers, or packed in the workspace."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from solvers.plan import Pointer
from solvers.problem import Problem

PIECE_BYTES = 16  # what TMA and cp.async need every row to start at a multiple of

Digit = tuple[int, int]  # a radix, and a stride in elements


@dataclass(frozen=True)
class Tensor:
    """Images of pixels with channels. Strides are in elements.

    The weights fit too: their images are the taps, their pixels the reduced channels, and their
    channels the result's.
    """

    pointer: Pointer
    images: int
    channels: int
    sizes: tuple[int, ...]
    image_stride: int
    channel_stride: int
    strides: tuple[int, ...]
    bundle_channels: int  # from one bundle of groups to the next
    bundle_pixels: int = 0  # the same for weights whose groups follow each other along the depth
    planar: bool = False  # loaded in runs of pixels, not of channels
    word_bytes: int = 0  # where those runs are copied in words, not loaded by TMA
    low_pointer: Pointer | None = None  # to the low parts of exact fp32

    @classmethod
    def of(cls, problem: Problem, name: str, bundles: int) -> "Tensor":
        (images, channels, *sizes), strides = problem.shape(name), problem.strides(name)
        return cls(
            Pointer(name),
            images,
            channels,
            tuple(sizes),
            strides[0],
            strides[1],
            strides[2:],
            channels // bundles,
        )

    @property
    def is_packed(self) -> bool:
        return self.pointer.buffer == "workspace"

    @property
    def plane(self) -> int:
        return math.prod(self.sizes)

    @cached_property
    def pixel_digits(self) -> list[Digit]:
        return merged(zip(self.sizes[::-1], self.strides[::-1], strict=True))

    @property
    def has_even_pixels(self) -> bool:
        """Whether one stride leads through all pixels of all images."""
        return len(merged([*self.pixel_digits, (self.images, self.image_stride)])) == 1

    def has_rows_of_channels(self, piece: int) -> bool:
        """Whether channels are contiguous, and every pixel's bundles start at a multiple of `piece`."""
        starts = [*self.pixel_digits, (self.images, self.image_stride)]
        starts.append((self.channels // (self.bundle_channels or self.channels), self.bundle_channels))
        return _has_rows((self.channels, self.channel_stride), starts, piece)

    def has_rows_of_pixels(self, piece: int) -> bool:
        """Whether planes are contiguous, and each starts at a multiple of `piece`."""
        starts = [(self.channels, self.channel_stride), (self.images, self.image_stride)]
        return len(self.pixel_digits) == 1 and _has_rows(self.pixel_digits[0], starts, piece)

    def as_planes(self) -> "Tensor":
        return replace(self, planar=True)


def _has_rows(row: Digit, starts: Iterable[Digit], piece: int) -> bool:
    is_whole = row[1] == 1 and row[0] % piece == 0
    return is_whole and all(radix == 1 or stride % piece == 0 for radix, stride in starts)


def merged(digits: Iterable[Digit]) -> list[Digit]:
    """The fewest digits that give the same offsets, fastest first."""
    result: list[Digit] = []
    for radix, stride in digits:
        if radix == 1:
            continue
        if result and stride == math.prod(result[-1]):
            result[-1] = (result[-1][0] * radix, result[-1][1])
        else:
            result.append((radix, stride))
    return result or [(1, 0)]


def vector_width(digits: Iterable[Digit], widest: int) -> int:
    """How many neighbouring indices always make one aligned vector."""
    (radix, stride), *slower = merged(digits)
    return math.gcd(widest, radix, *(stride for _, stride in slower)) if stride == 1 else 1


def digits_param(digits: Iterable[Digit]) -> dict[str, object]:
    """The `Digits` of digits.cuh."""
    radices, strides = zip(*merged(digits), strict=True)
    return {"count": len(radices), "sizes": radices[:-1], "strides": strides}
