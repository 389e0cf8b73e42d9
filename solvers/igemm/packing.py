"""Copies of operands that tiles cannot be loaded from as they lie. igemm_pack.cu makes them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from solvers.igemm.tensors import Mode, Tensor, access, coalesce, vector_width
from solvers.ops.conv import Conv
from solvers.plan import Pointer, round_up

MAX_PADDING = 1.35  # that is accepted to fill a tile, as a factor on the work


class Columns(NamedTuple):
    """A packed row has segments. Each is so many elements of the source, padded with zeros to its pitch."""

    segment_width: int
    column_stride: int
    segment_pitch: int
    segments: int = 1
    segment_stride: int = 0
    first_segment: int = 0  # those before it hold zeros
    segment_head: int = 0  # the zeros that each starts with


class Stack(NamedTuple):
    """A stem's segment stacks `width` channels from each of several of the source's `lines`. Of every `rows`
    packed rows, the j-th starts at line j * step + first_line."""

    rows: int
    width: int
    stride: int
    lines: int
    step: int = 1
    first_line: int = 0


class PackJob(NamedTuple):
    """One operand's way into dense rows of `pitch` elements."""

    source: Pointer
    row_modes: Sequence[Mode]
    columns: Columns
    stack: Stack | None
    row_taps: dict[str, Any] | None  # the `RowTaps` of the kernel, for depth-to-space
    is_b: bool  # an fp32 B is rounded or split here, and A in the main loop
    diagonal: tuple[int, int]  # the rows of each block of a block-diagonal matrix, and how many blocks
    rows: int
    pitch: int
    vector: int  # the neighbouring rows that one load spans
    pointer: Pointer
    low_pointer: Pointer | None
    size_bytes: int

    @property
    def keeps_layout(self) -> bool:
        """Whether each element keeps its offset, so that the job is only there to round or split fp32."""
        is_whole_row = self.columns[:4] == (self.pitch, 1, self.pitch, 1) and self.diagonal[1] == 1
        is_plain = is_whole_row and not (self.stack or self.row_taps)
        return is_plain and coalesce(self.row_modes) == [(self.rows, self.pitch)]

    def as_weights(self, taps: int, gemm_channels: int, taps_first: bool) -> Tensor:
        channels = self.rows // taps
        strides = (self.pitch, self.pitch * taps) if taps_first else (self.pitch * channels, self.pitch)
        layout = (taps, channels, (1, 1, self.pitch), *strides, (0, 0, 1), gemm_channels)
        return Tensor(self.pointer, *layout, planar=True, low_pointer=self.low_pointer)


def padded_channels(problem: Conv, channels: int) -> int:
    """To 64 or 32 bytes, a tile's row: TMA takes several times as long over a row that it fills up itself."""
    generous = round_up(channels, 4 * access(problem))
    return generous if generous <= MAX_PADDING * channels else round_up(channels, 2 * access(problem))


def is_exact_fp32(problem: Conv) -> bool:
    return problem.dtype == "fp32" and not problem.tf32


class Packer:
    """Collects a GEMM's packing jobs. Each method but `add` gives the tensor that its job will leave."""

    def __init__(self, problem: Conv) -> None:
        self.problem, self.size_bytes = problem, 0
        self.jobs: list[PackJob] = []

    def add(
        self,
        source: Pointer,
        modes: Sequence[Mode],
        columns: Columns,
        min_pitch: int = 0,
        stack: Stack | None = None,
        is_b: bool = False,
        diagonal: tuple[int, int] = (1, 1),
        row_taps: dict[str, Any] | None = None,
        run: int = 0,  # the rows that are always aligned neighbours, where `modes` do not show it
    ) -> PackJob:
        problem, start_bytes = self.problem, self.size_bytes
        rows = math.prod([size for size, _ in modes])
        pitch = round_up(min_pitch or columns.segments * columns.segment_pitch, access(problem))
        widest = math.gcd(
            1 if stack else min(8, problem.alignment_bytes // problem.element_bytes),
            columns.column_stride if columns.segment_width > 1 else 0,
            columns.segment_stride if columns.segments > 1 else 0,
            diagonal[0] if diagonal[1] > 1 else 0,
        )
        part_bytes = round_up(rows * pitch * problem.element_bytes, 256)  # as the workspace is aligned
        low = Pointer("workspace", start_bytes + part_bytes) if is_b and is_exact_fp32(problem) else None
        self.size_bytes += part_bytes * (2 if low else 1)
        place = Pointer("workspace", start_bytes), low, self.size_bytes - start_bytes
        shape = rows, pitch, math.gcd(run, widest) if run else vector_width(modes, widest)
        self.jobs.append(PackJob(source, modes, columns, stack, row_taps, is_b, diagonal, *shape, *place))
        return self.jobs[-1]

    def channels_last(self, source: Tensor) -> Tensor:
        """Rows of channels, with each GEMM's padded to whole accesses."""
        problem, width = self.problem, source.gemm_channels
        pitch = round_up(width, access(problem)) if problem.taps == 1 else padded_channels(problem, width)
        stride = source.channel_stride
        columns = Columns(width, stride, pitch, source.channels // width, width * stride)
        job = self.add(source.pointer, source.batch_modes, columns)
        _, height, row = source.sizes
        strides = (height * row * job.pitch, row * job.pitch, job.pitch)
        image_stride = source.plane * job.pitch
        return Tensor(job.pointer, source.images, job.pitch, source.sizes, image_stride, 1, strides, pitch)

    def planes(self, source: Tensor) -> Tensor:
        """One row of all pixels for each channel, which makes dy K-major in backward-weights."""
        ((plane, stride),) = source.pixel_modes
        columns = Columns(plane, stride, plane, source.images, source.image_stride)
        job = self.add(source.pointer, [(source.channels, source.channel_stride)], columns, is_b=True)
        layout = (source.channels, (1, 1, plane), plane, job.pitch, (0, 0, 1), source.gemm_channels)
        return Tensor(job.pointer, source.images, *layout, planar=True, low_pointer=job.low_pointer)

    def weights(self, merged_groups: int) -> Tensor:
        """Rows along K. Merged groups lie along the diagonal of one dense block."""
        problem = self.problem
        k_stride, c_stride, _, _, tap_stride = problem.strides("w")
        k_mode, c_mode = (problem.k // problem.groups, k_stride), (problem.c // problem.groups, c_stride)
        made, summed = (k_mode, c_mode) if problem.direction == "fwd" else (c_mode, k_mode)
        channels, taps = [made, (problem.groups, math.prod(k_mode))], problem.taps
        # The rows keep the source's order, so that neighbouring threads read neighbours.
        taps_first = tap_stride <= made[1]
        rows = [(taps, tap_stride), *channels] if taps_first else [*channels, (taps, tap_stride)]
        pitch = padded_channels(problem, merged_groups * summed[0])
        diagonal = (made[0] * (taps if taps_first else 1), merged_groups)
        job = self.add(Pointer("w"), rows, Columns(*summed, summed[0]), pitch, is_b=True, diagonal=diagonal)
        return job.as_weights(taps, made[0] * merged_groups, taps_first)
