"""A rough time for a tiling, from the limits that it meets: tensor cores, shared memory, loads and stores."""

from typing import NamedTuple

from solvers.igemm.tiling import SHARE_IMAGE, SHARE_MATRIX, TWO_TEAMS, Tiling
from solvers.plan import ceil_div


class Fit(NamedTuple):
    """Fitted to an H100's trials by scripts/fit_igemm_cost.py.

    A `share` multiplies a time at the device's peak rate, so it carries over to other GPUs.
    """

    launch_us: float = 1.47
    crowded_launch_us: float = 0.001  # more, when the next kernel has no room to start early
    cluster_us: float = 0.177
    sharpness: float = 2.27  # of the change from one limit to the next
    tensor_share: float = 0.7
    portable_tensor_share: float = 2.06
    fp32_step_us: float = 0.103  # in which a warpgroup loads, splits and adds
    lone_step_us: float = 1.45e-05
    shared_us_per_mb: float = 2.65
    load_us_per_mb: float = 0.00578
    row_ns: float = 0.54
    partial_row_ns: float = 1.46
    box_ns: float = 8.55
    word_ns: float = 0.119
    odd_word_ns: float = 0.0575
    word_latency_us: float = 1.24  # for which a word takes up L1, which has what shared memory leaves
    portable_piece_ns: float = 0.306
    l2_share: float = 0.163
    latency_us: float = 0.00605
    tile_us: float = 0.518
    chunk_us: float = 0.101
    store_ns: float = 0.141
    scattered_store_ns: float = 0.537
    residual_chunk_us: float = 0.188
    read_share: float = 0.948
    write_share: float = 1.15
    tail_share: float = 0.805  # of one tile's time, in which memory idles
    pack_us: float = 1.89
    pack_share: float = 2.09
    narrow_pack_share: float = 0.902
    second_pass_us: float = 1.27
    reduce_share: float = 1.07
    rearrange_share: float = 1.05
    interleave_share: float = 1.28
    narrow_interleave_share: float = 1.57


FIT = Fit()
L1_SPARE_BYTES = 24 * 1024


def _softly_most(fit: Fit, *times_us: float) -> float:
    """Limits that are close get in each other's way."""
    return sum([time_us**fit.sharpness for time_us in times_us]) ** (1 / fit.sharpness)


def _load_us(tiling: Tiling, fit: Fit) -> float:
    """How long one step's operands take to enter an SM."""
    gemm, time_ns = tiling.gemm, 0.0
    for tensor, size_bytes, slab in (
        (gemm.image, tiling.image_bytes, tiling.image_slab),
        (gemm.matrix, tiling.matrix_bytes, tiling.matrix_slab),
    ):
        time_ns += size_bytes * fit.load_us_per_mb / 1e3
        if tiling.is_portable:
            time_ns += size_bytes / 16 * fit.portable_piece_ns
        elif tensor.word_bytes:
            time_ns += size_bytes / tensor.word_bytes * (fit.word_ns + fit.odd_word_ns * gemm.has_odd_planes)
        else:
            row = slab or tiling.depth // (gemm.slices if tensor is gemm.matrix else 1)
            rows = size_bytes / row / gemm.problem.element_bytes
            length = tensor.plane if tensor.planar else tensor.channels
            partial_share = 1 / ceil_div(length, row) if length % row else 0
            boxes = rows / tiling.depth if slab else 1
            time_ns += rows * (fit.row_ns + partial_share * fit.partial_row_ns) + boxes * fit.box_ns
    return time_ns / 1e3


def _step_us(tiling: Tiling, fit: Fit) -> float:
    """One SM's time for one step."""
    device, columns = tiling.device, tiling.tile_n // tiling.gemm.slices
    products = tiling.step_taps * (2 * tiling.parts - 1) * tiling.depth_bytes // 32 * tiling.tile_m // 64
    tensor_us = products * 2 * 64 * 16 * columns * device.sm_count / device.tensor_flops_per_us
    is_held_back = tiling.is_portable and device.compute_capability == 90  # whose peak needs wgmma
    tensor_us *= fit.portable_tensor_share if is_held_back else fit.tensor_share
    is_fp32 = tiling.gemm.problem.dtype == "fp32"
    pause_us = (
        fit.fp32_step_us * tiling.parts * tiling.row_tiles * tiling.step_taps if is_fp32 else fit.lone_step_us
    )
    resident_blocks = min(tiling.blocks_per_sm, ceil_div(tiling.tiles, device.sm_count))
    read_bytes = products * 32 * (64 + columns * (4 / tiling.row_tiles if tiling.is_portable else 1))
    loaded_bytes = tiling.image_bytes + tiling.matrix_bytes
    shared = {SHARE_IMAGE: tiling.image_bytes, SHARE_MATRIX: tiling.matrix_bytes}.get(tiling.sharing, 0)
    gemm = tiling.gemm
    word_bytes = tiling.image_bytes * bool(gemm.image.word_bytes) + tiling.matrix_bytes * bool(
        gemm.matrix.word_bytes
    )
    fetched_bytes = (loaded_bytes - shared / 2) * min(tiling.tiles, device.sm_count)
    return _softly_most(
        fit,
        tensor_us + pause_us / (tiling.groups * resident_blocks) ** 2,
        (read_bytes + loaded_bytes) * fit.shared_us_per_mb / 1e6,
        _load_us(tiling, fit),
        fetched_bytes * fit.l2_share / device.bytes_per_us,
        word_bytes * fit.word_latency_us / (device.shared_bytes + L1_SPARE_BYTES - tiling.shared_bytes),
        fit.latency_us / (tiling.stages - 0.75) / resident_blocks,
    )


def _store_us(tiling: Tiling, fit: Fit) -> float:
    """One warpgroup's time between two main loops."""
    gemm, elements = tiling.gemm, 128 * tiling.sums
    vector, store_ns = 16 // tiling.stored_bytes, fit.store_ns
    if tiling.image_is_inner and not gemm.reduces_pixels:
        run = gemm.plane if gemm.width_taps == 1 else gemm.grid[2] | gemm.walks[2].positions
        vector = min(vector, run & -run)
        if gemm.walks[2].spread > 1 and not tiling.interleaves:
            vector, store_ns = 1, store_ns + fit.scattered_store_ns
    chunk_us = fit.chunk_us + fit.residual_chunk_us * tiling.stages_residual
    return (
        fit.tile_us
        + tiling.chunks / tiling.staged_chunks**0.5 * chunk_us
        + elements / vector * store_ns / 1e3
    )


def _passes_us(tiling: Tiling, fit: Fit) -> float:
    gemm, problem = tiling.gemm, tiling.gemm.problem
    time_us = fit.pack_us if gemm.packs else 0.0
    moved_bytes = sum(
        job.size_bytes * (fit.pack_share + fit.narrow_pack_share / job.vector) for job in gemm.packs
    )
    if tiling.needs_reduction:
        time_us += fit.second_pass_us
        partial_bytes = 4 * tiling.splits * gemm.result_elements
        moved_bytes += partial_bytes * (fit.reduce_share + fit.rearrange_share * gemm.must_rearrange_weights)
    if tiling.interleaves:
        time_us += fit.second_pass_us
        vector = min(8, problem.strides("x")[1] & -problem.strides("x")[1])
        moved_bytes += gemm.result_bytes * (fit.interleave_share + fit.narrow_interleave_share / vector)
    return time_us + moved_bytes / tiling.device.bytes_per_us


def cost_us(tiling: Tiling, fit: Fit = FIT) -> float:
    gemm, device = tiling.gemm, tiling.device
    sm_tiles = ceil_div(tiling.tiles, device.sm_count)
    steps = max(sm_tiles * tiling.mean_steps, tiling.most_steps) / tiling.splits
    loop_us, store_us = steps * _step_us(tiling, fit), _store_us(tiling, fit)
    if tiling.overlap == TWO_TEAMS or tiling.blocks_per_sm == 2:
        alone_us = (loop_us + sm_tiles * store_us) / sm_tiles
        busy_us = _softly_most(fit, loop_us + store_us, (sm_tiles - 1) * alone_us / 2)
    else:
        busy_us = loop_us + sm_tiles * store_us
    written_bytes = gemm.result_bytes * (gemm.busy_phases / gemm.phases if tiling.interleaves else 1)
    memory_us = (gemm.read_bytes * fit.read_share + written_bytes * fit.write_share) / device.bytes_per_us
    memory_us += fit.tail_share * (store_us + loop_us / max(1.0, steps))
    start_us = fit.launch_us + fit.cluster_us * (tiling.cluster_blocks - 1)
    start_us += fit.crowded_launch_us * (2 * tiling.shared_bytes > device.shared_bytes)
    return start_us + _softly_most(fit, busy_us, memory_us) + _passes_us(tiling, fit)
