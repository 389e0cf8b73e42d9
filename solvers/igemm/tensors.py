"""Operands as the main loops see them: in the caller's buffers, or packed in the workspace."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from solvers.ops.conv import Conv
from solvers.plan import Pointer

ACCESS_BYTES = 16  # of one load. TMA and cp.async need every row to start at a multiple of it

Mode = tuple[int, int]  # as in CuTe: a size, and a stride in elements. Lists of them run fastest first


# The elements in one load, which is called an access.
def access(problem: Conv) -> int:
    return ACCESS_BYTES // problem.element_bytes


class Tensor(NamedTuple):
    """Images of pixels with channels. Strides are in elements.

    The weights fit too: their images are the taps, their pixels run along K, and their channels are the
    result's.
    """

    pointer: Pointer
    images: int
    channels: int
    sizes: tuple[int, ...]
    image_stride: int
    channel_stride: int
    strides: tuple[int, ...]
    gemm_channels: int  # from one GEMM of a grouped layer to the next
    gemm_pixels: int = 0  # the same, for weights whose groups follow each other along K
    planar: bool = False  # loaded in runs of pixels, not of channels
    word_bytes: int = 0  # where those runs are copied in words, not loaded by TMA
    low_pointer: Pointer | None = None  # to the low parts of exact fp32

    @classmethod
    def of(cls, problem: Conv, name: str, gemm_count: int) -> "Tensor":
        shape, strides = problem.shape(name), problem.strides(name)
        layout = shape[0], shape[1], shape[2:], strides[0], strides[1], strides[2:]
        return cls(Pointer(name), *layout, shape[1] // gemm_count)

    @property
    def is_packed(self) -> bool:
        return self.pointer.buffer == "workspace"

    @property
    def plane(self) -> int:
        return math.prod(self.sizes)

    @property
    def pixel_modes(self) -> list[Mode]:
        (depth, height, width), strides = self.sizes, self.strides
        return coalesce(((width, strides[2]), (height, strides[1]), (depth, strides[0])))

    @property
    def batch_modes(self) -> list[Mode]:
        """Through all pixels of all images."""
        return coalesce([*self.pixel_modes, (self.images, self.image_stride)])

    def has_rows_of_channels(self, multiple: int) -> bool:
        """Whether channels are contiguous, and each pixel of each GEMM starts at such a multiple."""
        if self.channel_stride != 1 or self.channels % multiple:
            return False
        gemms = (self.channels // (self.gemm_channels or self.channels), self.gemm_channels)
        return _are_aligned([*self.batch_modes, gemms], multiple)

    def has_rows_of_pixels(self, multiple: int) -> bool:
        """Whether planes are contiguous, and each starts at such a multiple."""
        starts = [(self.channels, self.channel_stride), (self.images, self.image_stride)]
        plane = self.plane
        return plane % multiple == 0 and self.pixel_modes == [(plane, 1)] and _are_aligned(starts, multiple)


def _are_aligned(modes: Iterable[Mode], multiple: int) -> bool:
    return not any([size > 1 and stride % multiple for size, stride in modes])


def coalesce(modes: Iterable[Mode]) -> list[Mode]:
    """The fewest modes that give the same offsets."""
    result: list[Mode] = []
    for size, stride in modes:
        if size == 1:
            continue
        if result and stride == result[-1][0] * result[-1][1]:
            result[-1] = (result[-1][0] * size, result[-1][1])
        else:
            result.append((size, stride))
    return result or [(1, 0)]


def vector_width(modes: Iterable[Mode], widest: int) -> int:
    """How many neighbouring indices always make one aligned vector."""
    (size, stride), *slower = coalesce(modes)
    return math.gcd(widest, size, *[stride for _, stride in slower]) if stride == 1 else 1


def modes_param(modes: Iterable[Mode]) -> dict[str, object]:
    """The `Modes` of modes.cuh."""
    sizes, strides = zip(*coalesce(modes), strict=True)
    return {"count": len(sizes), "sizes": sizes[:-1], "strides": strides}
