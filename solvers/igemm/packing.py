"""Copies of operands that tiles cannot be loaded from as they lie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from solvers.igemm.tensors import PIECE_BYTES, Digit, Tensor, vector_width
from solvers.plan import Pointer, round_up
from solvers.problem import Problem


@dataclass(frozen=True)
class Columns:
    """A packed row: segments of `pitch`, which hold zeros but for `width` of so many."""

    width: int
    stride: int
    pitch: int
    segments: int = 1
    segment_stride: int = 0
    first_segment: int = 0


@dataclass(frozen=True)
class Stack:
    """A segment holds several of the source's `lines`, each `width` wide. The j-th of every `rows` rows
    starts at line j * step + first_line."""

    rows: int
    width: int
    stride: int
    lines: int
    step: int = 1
    first_line: int = 0


@dataclass(frozen=True)
class PackJob:
    """One operand's way into dense rows. See `Job` in igemm_pack.cu."""

    problem: Problem
    source: Pointer
    offset_bytes: int
    row_digits: Sequence[Digit]
    columns: Columns
    is_matrix: bool = False  # an fp32 matrix is rounded or split here, and an image in the main loop
    diagonal: tuple[int, int] = (1, 1)
    least_pitch: int = 0
    stack: Stack | None = None

    @cached_property
    def rows(self) -> int:
        return math.prod(radix for radix, _ in self.row_digits)

    @cached_property
    def pitch(self) -> int:
        return round_up(self.least_pitch or self.columns.segments * self.columns.pitch, piece(self.problem))

    @cached_property
    def vector(self) -> int:
        if self.stack:
            return 1
        columns = self.columns
        strides = [(columns.width, columns.stride), (columns.segments, columns.segment_stride)]
        widest = min(8, self.problem.alignment_bytes // self.problem.element_bytes)
        widest = math.gcd(widest, *(stride for count, stride in strides if count > 1))
        diagonal_rows, diagonal_segments = self.diagonal
        return vector_width(self.row_digits, math.gcd(widest, diagonal_rows if diagonal_segments > 1 else 0))

    @property
    def part_bytes(self) -> int:
        return round_up(self.rows * self.pitch * self.problem.element_bytes, 256)

    @property
    def pointer(self) -> Pointer:
        return Pointer("workspace", self.offset_bytes)

    @property
    def low_pointer(self) -> Pointer | None:
        is_split = self.is_matrix and is_exact_fp32(self.problem)
        return Pointer("workspace", self.offset_bytes + self.part_bytes) if is_split else None

    @cached_property
    def size_bytes(self) -> int:
        return self.part_bytes * (2 if self.low_pointer else 1)

    def as_weights(self, taps: int, bundle_channels: int, taps_first: bool) -> Tensor:
        channels = self.rows // taps
        return Tensor(
            self.pointer,
            images=taps,
            channels=channels,
            sizes=(1, 1, self.pitch),
            image_stride=self.pitch * (1 if taps_first else channels),
            channel_stride=self.pitch * (taps if taps_first else 1),
            strides=(0, 0, 1),
            bundle_channels=bundle_channels,
            planar=True,
            low_pointer=self.low_pointer,
        )


def piece(problem: Problem) -> int:
    return PIECE_BYTES // problem.element_bytes


def padded_channels(problem: Problem, channels: int) -> int:
    """Enough to fill a tile's rows: TMA takes several times as long over a row that it fills up itself."""
    generous = round_up(channels, 4 * piece(problem))
    return generous if generous <= 1.35 * channels else round_up(channels, 2 * piece(problem))


def is_exact_fp32(problem: Problem) -> bool:
    return problem.dtype == "fp32" and not problem.tf32


class Packer:
    """Collects a GEMM's packing jobs. Each method gives the tensor that its job will leave."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.jobs: list[PackJob] = []

    def add(self, source: Pointer, rows: Sequence[Digit], columns: Columns, **more: object) -> PackJob:
        offset_bytes = sum(job.size_bytes for job in self.jobs)
        self.jobs.append(PackJob(self.problem, source, offset_bytes, rows, columns, **more))  # type: ignore[arg-type]
        return self.jobs[-1]

    def channels_last(self, source: Tensor) -> Tensor:
        """Rows of channels, with each bundle padded to whole pieces."""
        width, bundles = source.bundle_channels, source.channels // source.bundle_channels
        is_read_once = self.problem.taps == 1
        pitch = round_up(width, piece(self.problem)) if is_read_once else padded_channels(self.problem, width)
        columns = Columns(width, source.channel_stride, pitch, bundles, width * source.channel_stride)
        job = self.add(source.pointer, [*source.pixel_digits, (source.images, source.image_stride)], columns)
        _, height, row = source.sizes
        strides = (height * row * job.pitch, row * job.pitch, job.pitch)
        image_stride = source.plane * job.pitch
        return Tensor(job.pointer, source.images, job.pitch, source.sizes, image_stride, 1, strides, pitch)

    def planes(self, source: Tensor) -> Tensor:
        """One row of all pixels for each channel. This is how an fp32 matrix is reduced over pixels."""
        ((plane, stride),) = source.pixel_digits
        columns = Columns(plane, stride, plane, source.images, source.image_stride)
        job = self.add(source.pointer, [(source.channels, source.channel_stride)], columns, is_matrix=True)
        return replace(
            source,
            pointer=job.pointer,
            low_pointer=job.low_pointer,
            sizes=(1, 1, plane),
            strides=(0, 0, 1),
            image_stride=plane,
            channel_stride=job.pitch,
            planar=True,
        )

    def weights(self, bundle_groups: int) -> Tensor:
        """Rows of the reduced channels. A bundle's groups lie along the diagonal of one dense block."""
        problem = self.problem
        k_stride, c_stride, _, _, tap_stride = problem.strides("w")
        k_digit, c_digit = (problem.k // problem.groups, k_stride), (problem.c // problem.groups, c_stride)
        made, reduced = (k_digit, c_digit) if problem.direction == "fwd" else (c_digit, k_digit)
        channels, taps = [made, (problem.groups, math.prod(k_digit))], (problem.taps, tap_stride)
        # The rows keep the source's order, so that neighbouring threads read neighbours.
        taps_first = tap_stride <= made[1]
        job = self.add(
            Pointer("w"),
            [taps, *channels] if taps_first else [*channels, taps],
            Columns(*reduced, reduced[0]),
            is_matrix=True,
            diagonal=(made[0] * (problem.taps if taps_first else 1), bundle_groups),
            least_pitch=padded_channels(problem, bundle_groups * reduced[0]),
        )
        return job.as_weights(problem.taps, made[0] * bundle_groups, taps_first)
