"""A rough time for a tiling. The rates are an H100's, and scale with the device's peak rates."""

import math

from solvers.igemm.gemm import Gemm
from solvers.igemm.tiling import SHARE_IMAGE, SHARE_MATRIX, TWO_BLOCKS, TWO_TEAMS, Tiling
from solvers.plan import ceil_div

LAUNCH_US = 2.0
PASS_US = 1.5
LOAD_LATENCY_US = 1.0
SHARED_BYTES_PER_US = 220e3  # of one SM
SM_LOAD_BYTES_PER_US = 100e3
L2_OVER_MEMORY = 2.5
STORE_BYTES_PER_US = 40e3  # of one warpgroup


def _softly_most(*times_us: float) -> float:
    """Limits that are close get in each other's way."""
    return math.sqrt(math.sqrt(sum(time_us**4 for time_us in times_us)))


def _step_us(tiling: Tiling, busy_sms: int) -> float:
    """One SM's time for one step."""
    device, element_bytes = tiling.device, tiling.gemm.problem.element_bytes
    products = (
        tiling.step_taps * (3 if tiling.parts == 2 else 1) * tiling.depth_bytes // 32 * tiling.tile_m // 64
    )
    tensor_us = products * 2 * 64 * 16 * tiling.tile_n * device.sm_count / device.tensor_flops_per_us
    read_bytes = products * 32 * (64 + tiling.tile_n * (4 // tiling.row_tiles if tiling.is_portable else 1))
    if tiling.is_portable and device.compute_capability == 90:
        tensor_us *= 1.7
    if element_bytes == 4 and tiling.groups * tiling.blocks_per_sm == 1:
        tensor_us *= 1.5
    loaded_bytes = tiling.image_bytes + tiling.matrix_bytes
    fetched_bytes = (
        loaded_bytes
        - {SHARE_IMAGE: tiling.image_bytes, SHARE_MATRIX: tiling.matrix_bytes}.get(tiling.sharing, 0) / 2
    )
    row_bytes = tiling.image_slab * element_bytes or tiling.depth_bytes
    return _softly_most(
        tensor_us,
        (read_bytes + loaded_bytes) / SHARED_BYTES_PER_US,
        loaded_bytes / SM_LOAD_BYTES_PER_US * (128 / row_bytes) ** 0.5,
        fetched_bytes * busy_sms / (L2_OVER_MEMORY * device.bytes_per_us),
        LOAD_LATENCY_US / (tiling.stages - 0.75) / tiling.blocks_per_sm,
    )


def _passes_us(tiling: Tiling, gemm: Gemm) -> float:
    problem, rate = gemm.problem, tiling.device.bytes_per_us
    time_us = PASS_US + 1.8 * gemm.packed_bytes / rate if gemm.packs else 0.0
    result_bytes = problem.size_bytes(problem.result)
    if tiling.needs_reduction:
        time_us += PASS_US + (result_bytes + 2 * tiling.splits * problem.elements(problem.result)) / rate
    if tiling.interleaves:
        time_us += PASS_US + 1.5 * result_bytes / rate
    return time_us


def cost_us(tiling: Tiling) -> float:
    gemm, device = tiling.gemm, tiling.device
    sm_tiles = ceil_div(tiling.tiles, device.sm_count)
    steps = max(sm_tiles * tiling.mean_steps, tiling.most_steps) / tiling.splits
    loop_us = steps * _step_us(tiling, min(tiling.tiles, device.sm_count))
    store_us = 0.2 + tiling.tile_m * tiling.tile_n * tiling.stored_bytes / tiling.groups / STORE_BYTES_PER_US
    if gemm.phases > 1 and tiling.image_is_inner and not tiling.interleaves:
        store_us *= 6
    if tiling.overlap in (TWO_BLOCKS, TWO_TEAMS) or tiling.blocks_per_sm == 2:
        busy_us = _softly_most(loop_us, (loop_us + sm_tiles * store_us) / 2) + store_us
    else:
        busy_us = loop_us + sm_tiles * store_us
    memory_us = gemm.problem.total_bytes / device.bytes_per_us
    return (
        LAUNCH_US + 0.3 * tiling.cluster_blocks + _softly_most(busy_us, memory_us) + _passes_us(tiling, gemm)
    )
