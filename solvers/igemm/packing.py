"""Copies of operands that tiles cannot be loaded from as they lie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from solvers.igemm.tensors import PIECE_BYTES, Digit, Tensor, vector_width
from solvers.igemm.walks import Walk
from solvers.plan import Pointer, round_up
from solvers.problem import Problem


@dataclass(frozen=True)
class Columns:
    """A packed row: `padded_segments` segments of `pitch`, of which some are read and the rest are zeros."""

    width: int
    stride: int
    pitch: int
    segments: int = 1
    segment_stride: int = 0
    first_segment: int = 0
    padded_segments: int = 1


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

    @cached_property
    def rows(self) -> int:
        return math.prod(radix for radix, _ in self.row_digits)

    @cached_property
    def pitch(self) -> int:
        columns = self.columns.padded_segments * self.columns.pitch
        return round_up(max(columns, self.least_pitch), piece(self.problem))

    @cached_property
    def vector(self) -> int:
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

    def _add(self, source: Pointer, rows: Sequence[Digit], columns: Columns, **more: object) -> PackJob:
        offset_bytes = sum(job.size_bytes for job in self.jobs)
        self.jobs.append(PackJob(self.problem, source, offset_bytes, rows, columns, **more))  # type: ignore[arg-type]
        return self.jobs[-1]

    def channels_last(self, source: Tensor) -> Tensor:
        """Rows of channels, with each bundle padded to whole pieces."""
        width, bundles = source.bundle_channels, source.channels // source.bundle_channels
        is_read_once = self.problem.taps == 1
        pitch = round_up(width, piece(self.problem)) if is_read_once else padded_channels(self.problem, width)
        columns = Columns(
            width, source.channel_stride, pitch, bundles, width * source.channel_stride, 0, bundles
        )
        job = self._add(source.pointer, [*source.pixel_digits, (source.images, source.image_stride)], columns)
        _, height, row = source.sizes
        strides = (height * row * job.pitch, row * job.pitch, job.pitch)
        image_stride = source.plane * job.pitch
        return Tensor(job.pointer, source.images, job.pitch, source.sizes, image_stride, 1, strides, pitch)

    def planes(self, source: Tensor) -> Tensor:
        """One row of all pixels for each channel. This is how an fp32 matrix is reduced over pixels."""
        ((plane, stride),) = source.pixel_digits
        columns = Columns(plane, stride, plane, source.images, source.image_stride, 0, source.images)
        job = self._add(source.pointer, [(source.channels, source.channel_stride)], columns, is_matrix=True)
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

    def folded(self, source: Tensor, width: Walk, pitch: int) -> Tensor:
        """Padded rows of pixels, `pitch` channels each. They are viewed as overlapping pixels, whose
        channels are all that the filter's width covers."""
        covered = (width.positions - 1) * width.step + width.most_taps
        channels = padded_channels(self.problem, width.most_taps * pitch)
        columns = Columns(
            source.channels,
            source.channel_stride,
            pitch,
            width.size,
            source.strides[2],
            -width.lower,
            covered,
        )
        (depth, height, _), (depth_stride, height_stride, _) = source.sizes, source.strides
        rows = [(height, height_stride), (depth, depth_stride), (source.images, source.image_stride)]
        least_pitch = (width.positions - 1) * width.step * pitch + channels
        job = self._add(source.pointer, rows, columns, least_pitch=least_pitch)
        strides = (height * job.pitch, job.pitch, width.step * pitch)
        sizes = (depth, height, width.positions)
        return Tensor(job.pointer, source.images, channels, sizes, depth * strides[0], 1, strides, channels)

    def weights(self, bundle_groups: int, fold_pitch: int) -> Tensor:
        """Rows of the reduced channels. A bundle's groups lie along the diagonal of one dense block."""
        problem = self.problem
        k_stride, c_stride, _, _, tap_stride = problem.strides("w")
        k_digit, c_digit = (problem.k // problem.groups, k_stride), (problem.c // problem.groups, c_stride)
        made, reduced = (k_digit, c_digit) if problem.direction == "fwd" else (c_digit, k_digit)
        channels = [made, (problem.groups, math.prod(k_digit))]
        if fold_pitch:
            width_taps = problem.filter[2]
            columns = Columns(*reduced, fold_pitch, width_taps, tap_stride, 0, width_taps)
            taps = (problem.taps // width_taps, tap_stride * width_taps)
        else:
            columns = Columns(*reduced, reduced[0], padded_segments=bundle_groups)
            taps = (problem.taps, tap_stride)
        # The rows keep the source's order, so that neighbouring threads read neighbours.
        taps_first = taps[1] <= made[1]
        rows = [taps, *channels] if taps_first else [*channels, taps]
        diagonal = (made[0] * (taps[0] if taps_first else 1), bundle_groups)
        least_pitch = padded_channels(problem, columns.padded_segments * columns.pitch)
        job = self._add(
            Pointer("w"), rows, columns, is_matrix=True, diagonal=diagonal, least_pitch=least_pitch
        )
        count = made[0] * problem.groups
        return Tensor(
            job.pointer,
            images=taps[0],
            channels=count,
            sizes=(1, 1, job.pitch),
            image_stride=job.pitch * (1 if taps_first else count),
            channel_stride=job.pitch * (taps[0] if taps_first else 1),
            strides=(0, 0, 1),
            bundle_channels=made[0] * bundle_groups,
            planar=True,
            low_pointer=job.low_pointer,
        )
