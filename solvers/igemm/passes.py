"""The launches before and after the main loop: packing, adding splits, and interleaving phases."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from solvers.igemm.gemm import Gemm
from solvers.igemm.packing import PackJob, piece
from solvers.igemm.targets import Target, weights_digits
from solvers.igemm.tensors import digits_param, merged, vector_width
from solvers.igemm.tiling import Tiling
from solvers.plan import Kernel, Launch, Pointer, ceil_div, element_constants, epilogue_params
from solvers.problem import ELEMENT_BYTES, Problem

SOURCES = Path(__file__).parent / "cuda"
THREADS = 256
MOST_PHASES = 72  # over the three axes together, which is what the kernels' tables hold
MOST_THREAD_BYTES = 128  # of interleaved planes
SM_THREADS = 1024  # that hide memory's latency


def kernel_of(name: str, problem: Problem, **choices: int) -> Kernel:
    """config.cuh declares and explains every choice."""
    macros = {f"cfg_{choice}": value for choice, value in choices.items()}
    return Kernel.of(SOURCES / f"igemm_{name}.cu", **element_constants(problem), **macros)


def _job_param(job: PackJob) -> dict[str, Any]:
    columns, pieces = job.columns, job.pitch // piece(job.problem)
    # A warp's lanes are shared between a run along the source's rows and one along the target's.
    transposes = not job.stack and columns.stride > 1 and columns.width > piece(job.problem)
    is_wide = job.vector == 8 or (job.vector == 1 and merged(job.row_digits)[0][1] == 1)
    lanes_log2 = min((pieces - 1).bit_length(), 1 + is_wide if transposes else 5)
    column_blocks = ceil_div(pieces, 1 << lanes_log2)
    return {
        "source": job.source,
        "target": job.pointer,
        "low_target": job.low_pointer,
        "blocks": column_blocks * ceil_div(job.rows // job.vector, THREADS >> lanes_log2),
        "rows": job.rows,
        "columns": job.pitch,
        "column_lanes_log2": lanes_log2,
        "round_to_tf32": job.is_matrix,
        "column_blocks": column_blocks,
        "segment_pitch": columns.pitch,
        "segment_width": columns.width,
        "first_segment": columns.first_segment,
        "segments": columns.segments,
        "segment_stride": columns.segment_stride,
        "column_stride": columns.stride,
        "row_modes": digits_param(job.row_digits),
        "stack": job.stack and asdict(job.stack),
        "diagonal_rows": job.diagonal[0],
        "diagonal_segments": job.diagonal[1],
    }


def pack_launch(gemm: Gemm) -> Launch:
    # The smaller job goes first, so that it does not trail behind.
    packs = sorted(gemm.packs, key=lambda job: job.size_bytes)
    jobs = list(map(_job_param, packs))
    kernel = kernel_of(
        "pack",
        gemm.problem,
        first_vector=packs[0].vector,
        second_vector=packs[-1].vector,
        first_stacks=bool(packs[0].stack),
        second_stacks=bool(packs[-1].stack),
    )
    return Launch(kernel, (sum(job["blocks"] for job in jobs), 1, 1), THREADS, {"jobs": [None, *jobs][-2:]})


def _result_vector(problem: Problem) -> int:
    return max(1, problem.alignment_bytes // ELEMENT_BYTES[problem.result_dtype])


def reduce_launch(tiling: Tiling, target: Target) -> Launch:
    gemm, problem = tiling.gemm, tiling.gemm.problem
    elements, channels = problem.elements(problem.result), problem.shape(problem.result)[1]
    channel_stride = problem.strides(problem.result)[1]
    source = weights_digits(tiling, target) if gemm.reduces_pixels else [(elements, 1)]
    vector = math.gcd(elements, 4, _result_vector(problem))
    is_contiguous = vector_width(source, vector) == vector
    if problem.bias:
        vector = math.gcd(vector, channels if channel_stride == 1 else channel_stride)
    # Threads share a vector's splits until there are enough of them to hide memory's latency.
    wanted_lanes = min(
        16, ceil_div(tiling.splits, 4), ceil_div(SM_THREADS * tiling.device.sm_count, elements // vector)
    )
    lanes_log2 = (wanted_lanes - 1).bit_length()
    kernel = kernel_of(
        "reduce",
        problem,
        vector=vector,
        contiguous=is_contiguous,
        split_unroll=4 if tiling.splits > 2 << lanes_log2 else 2,
        channels_are_inner=problem.bias and channel_stride == 1,
    )
    params = {
        "partials": target.pointer,
        "result": Pointer(problem.result),
        "epilogue": epilogue_params(problem),
        "elements": elements,
        "splits": tiling.splits,
        "lanes_log2": lanes_log2,
        "split_stride": target.split_stride,
        "source": digits_param(source),
        "channel_stride": channel_stride,
        "channels": channels,
    }
    return Launch(kernel, (ceil_div(elements // vector, THREADS >> lanes_log2), 1, 1), THREADS, params)


def interleave_launch(tiling: Tiling, target: Target) -> Launch:
    gemm, problem = tiling.gemm, tiling.gemm.problem
    plane, planes = math.prod(problem.input), problem.n * problem.c
    vector = math.gcd(plane, _result_vector(problem))
    filling_step = min(planes, SM_THREADS * tiling.device.sm_count * vector // plane)
    plane_step = max(filling_step, ceil_div(planes * vector * problem.element_bytes, MOST_THREAD_BYTES), 1)
    position_strides = [stride for _, _, stride in reversed(target.image_digits[:3])]
    axes: list[dict[str, int]] = []
    phase_offsets: list[int] = []
    for walk, size, starts, stride in zip(
        gemm.walks, problem.input, target.phases, position_strides, strict=True
    ):
        axes.append(
            {
                "size": size,
                "stride": walk.spread,
                "first_phase": len(phase_offsets),
                "position_stride": stride,
            }
        )
        phase_offsets += [starts.get(phase, -1) for phase in walk.phases]
    kernel = kernel_of(
        "interleave",
        problem,
        vector=vector,
        from_sums=tiling.stores_sums,
    )
    params = {
        "phases": target.pointer,
        "result": Pointer("x"),
        "epilogue": epilogue_params(problem),
        "planes": planes,
        "plane_step": plane_step,
        "phase_plane_elements": target.matrix_stride,
        "plane_vectors": plane // vector,
        "channels": problem.c,
        "axes": axes,
        "phase_offsets": phase_offsets,
    }
    blocks = ceil_div(plane // vector * plane_step, THREADS)
    return Launch(kernel, (blocks, 1, 1), THREADS, params, shared_bytes=4 * MOST_PHASES)
