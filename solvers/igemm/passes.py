"""The launches before and after the main loop: packing, adding splits, and interleaving phases."""

import math
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from solvers.device import Device
from solvers.dtypes import ELEMENT_BYTES
from solvers.igemm.gemm import Gemm
from solvers.igemm.output import Output, output_pointer, weights_modes
from solvers.igemm.packing import PackJob
from solvers.igemm.tensors import Mode, access, coalesce, modes_param, vector_width
from solvers.igemm.tiling import Tiling
from solvers.igemm.v4r1 import MAX_PHASES
from solvers.ops.conv import Conv
from solvers.plan import Kernel, Launch, Pointer, ceil_div, epilogue_params, round_up, type_macros

THREADS = 256
LINE_SUMS, SECTOR_SUMS = 32, 8  # in a cache line, and in one of its sectors
MAX_THREAD_BYTES = 128  # of interleaved planes
SM_THREADS = 1024  # that hide memory's latency


Items = tuple[tuple[str, int], ...]


@lru_cache(maxsize=1024)
def _kernel(name: str, constants: Items, choices: Items) -> Kernel:
    macros = {f"cfg_{choice}": value for choice, value in choices}
    return Kernel.of(Path(__file__).parent / "cuda" / f"igemm_{name}.cu", **dict(constants), **macros)


def kernel_of(name: str, problem: Conv, finishes: bool, /, **choices: int) -> Kernel:
    """config.cuh declares and explains every choice."""
    return _kernel(name, tuple(type_macros(problem, finishes).items()), tuple(choices.items()))


def _job_param(job: PackJob, access_width: int, device: Device) -> dict[str, Any]:
    columns, accesses = job.columns, job.pitch // access_width
    # Up to all 2^5 lanes of a warp write along one packed row. A transposing job gives that only 2 or 4,
    # and the other lanes take further rows, which are neighbours in the source.
    transposes = not job.stack and columns.column_stride > 1 and columns.segment_width > access_width
    is_wide = job.vector >= 4 or (job.vector == 1 and coalesce(job.row_modes)[0][1] == 1)
    lanes_log2 = min((accesses - 1).bit_length(), 1 + is_wide if transposes else 5)
    column_blocks, block_rows = ceil_div(accesses, 1 << lanes_log2), THREADS >> lanes_log2
    # A few blocks of wide vectors would leave most SMs idle, while the main loop waits for them.
    is_short = 2 * column_blocks * job.rows < device.sm_count * block_rows * job.vector
    vector = min(job.vector, 2) if is_short else job.vector
    return {
        "source": job.source,
        "target": job.pointer,
        "low_target": job.low_pointer,
        "blocks": column_blocks * ceil_div(job.rows // vector, block_rows),
        "vector": vector,
        "rows": job.rows,
        "columns": job.pitch,
        "column_lanes_log2": lanes_log2,
        "round_to_tf32": job.is_b,
        "column_blocks": column_blocks,
        **columns._asdict(),
        "row_modes": modes_param(job.row_modes),
        "stack": job.stack and job.stack._asdict(),
        "row_taps": job.row_taps,
        "diagonal_rows": job.diagonal[0],
        "diagonal_segments": job.diagonal[1],
    }


def pack_launch(gemm: Gemm, device: Device) -> Launch:
    # The smaller job goes first, so that it does not trail behind.
    packs = sorted(gemm.packs, key=lambda job: job.size_bytes)
    jobs = [_job_param(job, access(gemm.problem), device) for job in packs]
    stacks, blocks = [bool(job.stack) for job in packs], sum([job["blocks"] for job in jobs])
    # One kernel serves all sizes. Only several waves of narrow loads gain from one with fewer registers.
    is_long = blocks > SM_THREADS // THREADS * device.sm_count
    widest = max([2, *[job.vector for job in packs]]) if is_long else min(8, access(gemm.problem))
    choices = {"stacks": any(stacks), "row_taps": any([job.row_taps for job in packs])}
    kernel = kernel_of("pack", gemm.problem, False, max_vector=0 if all(stacks) else widest, **choices)
    return Launch(kernel, (blocks, 1, 1), THREADS, {"jobs": [None, *jobs][-2:]})


def _result_vector(problem: Conv) -> int:
    return max(1, problem.alignment_bytes // ELEMENT_BYTES[problem.result_dtype])


class Partials(NamedTuple):
    """The unrounded sums of each split of K."""

    pointer: Pointer  # to the first split's first
    splits: int
    split_stride: int
    modes: list[Mode]  # where the result's elements, in the order of its memory, are in a split
    has_taps_outside: bool  # of the channels, while dw has them inside


def partials_of(tiling: Tiling, output: Output) -> Partials:
    gemm = tiling.gemm
    head = gemm.window.head if gemm.window and gemm.is_wgrad else 0
    pointer = Pointer("workspace", output_pointer(tiling).offset_bytes + 4 * head)
    modes = weights_modes(tiling, output) if gemm.is_wgrad else [(gemm.result_elements, 1)]
    has_taps_outside = gemm.must_rearrange_weights and not (gemm.fold or gemm.window)
    return Partials(pointer, tiling.grid.splits, output.split_stride, modes, has_taps_outside)


def _transposed_channels(problem: Conv, block_elements: int, vector: int) -> int:
    """The channels of a channels-first dw that a block takes with all their taps: whole vectors, or none."""
    group_c = problem.c // problem.groups
    counts = range(vector, min(group_c, block_elements // problem.taps) + 1, vector)
    return max([count for count in counts if group_c % count == 0], default=0)


def reduce_launch(problem: Conv, device: Device, partials: Partials) -> Launch:
    pointer, splits, split_stride, source, has_taps_outside = partials
    elements = problem.elements(problem.result)
    channels, channel_stride = problem.shape(problem.result)[1], problem.strides(problem.result)[1]
    vector = math.gcd(elements, 4, _result_vector(problem))
    is_per_channel = problem.bias or problem.scale
    if is_per_channel:
        vector = math.gcd(vector, channels if channel_stride == 1 else channel_stride)
    # Threads share a vector's splits, at least four each, until there are enough to hide memory's latency.
    filling_lanes = ceil_div(SM_THREADS * device.sm_count, elements // vector)
    lanes_log2 = (min(16, ceil_div(splits, 4), filling_lanes) - 1).bit_length()
    if has_taps_outside:  # but so few that a block still reads whole sectors of every tap
        least_elements = problem.taps * min(SECTOR_SUMS, channels)
        lanes_log2 = min(lanes_log2, max(1, THREADS * vector // least_elements).bit_length() - 1)
    block_elements = (THREADS >> lanes_log2) * vector
    if block_channels := has_taps_outside and _transposed_channels(problem, block_elements, vector):
        taps, (_, channel_step), filters = source
        source = [(block_channels, channel_step), taps, (channels // block_channels, block_channels), filters]
        block_elements = block_channels * problem.taps
    head = pointer.offset_bytes // 4
    is_contiguous = vector_width(source, vector) == vector and head % vector == 0
    line_run = math.gcd(vector_width(source, LINE_SUMS), split_stride, head, block_elements)
    choices = {"contiguous": is_contiguous, "channels_are_inner": is_per_channel and channel_stride == 1}
    choices["transposes_taps"] = block_channels > 0
    unroll = 4 if splits > 2 << lanes_log2 else 2
    kernel = kernel_of("reduce", problem, True, max_unroll=4 if is_contiguous else unroll, **choices)
    params = {
        "partials": pointer,
        "result": Pointer(problem.result),
        "epilogue": epilogue_params(problem),
        "elements": elements,
        "block_elements": block_elements,
        "splits": splits,
        "vector": vector,
        "split_unroll": unroll,
        "lanes_log2": lanes_log2,
        "has_whole_lines": line_run == LINE_SUMS,
        "split_stride": split_stride,
        "source": modes_param(source),
        "channel_stride": channel_stride,
        "channels": channels,
        "block_channels": block_channels or None,
        "taps": problem.taps,
    }
    shared_bytes = 4 * block_elements if block_channels else 0
    # Warps without a channel would only keep other blocks off the SM.
    threads = round_up(block_elements // vector << lanes_log2, 32)
    return Launch(kernel, (ceil_div(elements, block_elements), 1, 1), threads, params, shared_bytes)


def interleave_launch(tiling: Tiling, output: Output) -> Launch:
    problem = tiling.gemm.problem
    plane, planes = math.prod(problem.input), problem.n * problem.c
    vector = math.gcd(plane, 8, _result_vector(problem))
    filling_step = min(planes, SM_THREADS * tiling.device.sm_count * vector // plane)
    plane_step = max(filling_step, ceil_div(planes * vector * problem.element_bytes, MAX_THREAD_BYTES), 1)
    axes: list[dict[str, int]] = []
    offsets: list[int] = []
    for index, axis in enumerate(tiling.gemm.axes):
        place = {"first_phase": len(offsets), "position_stride": output.a_digits[2 - index][2]}
        axes.append({"size": problem.input[index], "stride": axis.phase_stride, **place})
        offsets += [output.phases[index].get(phase, -1) for phase in axis.phases]
    bias_only = not (problem.residual or problem.activation)
    kernel = kernel_of(
        "interleave", problem, True, from_sums=tiling.epilogue.stores_sums, bias_only=bias_only
    )
    params = {
        "phases": output_pointer(tiling),
        "result": Pointer("x"),
        "epilogue": epilogue_params(problem),
        "planes": planes,
        "plane_step": plane_step,
        "vector": vector,
        "phase_plane_elements": output.b_stride,
        "plane_vectors": plane // vector,
        "channels": problem.c,
        "axes": axes,
        "phase_offsets": offsets,
    }
    blocks = ceil_div(plane // vector * plane_step, THREADS)
    return Launch(kernel, (blocks, 1, 1), THREADS, params, shared_bytes=4 * MAX_PHASES)
