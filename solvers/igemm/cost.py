"""A rough time for a tiling, from the limits that it meets: tensor cores, shared memory, loads and stores.

scripts/records/fit_igemm_cost.py fits the constants to an H100's times, and writes them to cost_fit.json.
A `share` multiplies a time at the device's peak rate, so it carries over to other GPUs.
"""

import json
import math
from pathlib import Path
from types import SimpleNamespace

from solvers.dtypes import ELEMENT_BYTES
from solvers.igemm.patches import store_run
from solvers.igemm.tiles import MAX_NARROW_COLUMNS
from solvers.igemm.tiling import MULTICAST_A, MULTICAST_B, Tiling, line_bytes
from solvers.plan import ceil_div, round_up

Fit = SimpleNamespace
FIT_PATH = Path(__file__).with_name("cost_fit.json")
FIT = Fit(**json.loads(FIT_PATH.read_bytes()))
TRANSPOSING_WARPS, BATCH_LOADS = 3, 128  # as in slabs.cuh
L1_SPARE_BYTES = 24 * 1024  # that L1 keeps when a block takes all the shared memory it can


def soft_max(fit: Fit, *times_us: float) -> float:
    """Limits that are close get in each other's way."""
    sharpness = fit.sharpness
    return sum([time_us**sharpness for time_us in times_us]) ** (1 / sharpness)


def _loaded_b_bytes(tiling: Tiling) -> int:
    """One step's, on average."""
    tiles = ceil_div(tiling.grid.tiles, tiling.grid.slots) if tiling.pipeline.keeps_b else 1
    return 0 if tiling.gemm.gathers_b else tiling.tile.b.step_bytes // tiles


def _load_us(tiling: Tiling, fit: Fit) -> float:
    """How long one step's operands take to enter an SM."""
    gemm, tile, time_ns = tiling.gemm, tiling.tile, 0.0
    for tensor, (_, atom_width, (row, _), size_bytes) in (gemm.a, tile.a), (gemm.b, tile.b):
        if tensor is gemm.b:
            size_bytes = _loaded_b_bytes(tiling)
        if not tiling.pipeline.uses_wgmma:
            # Backward-weights moves on to new pixels with each step, and so finds each row's place again.
            is_gathered = gemm.is_wgrad and (gemm.a_is_im2col if tensor is gemm.a else gemm.has_halo_columns)
            time_ns += size_bytes / 16 * fit.portable_access_ns
            time_ns += is_gathered * tile.k * row * gemm.problem.element_bytes / 16 * fit.portable_gather_ns
        elif tensor is gemm.a and gemm.transposes_a:
            continue  # see `_transposing_us`
        elif tensor.word_bytes and not tensor.planar:
            time_ns += size_bytes / tensor.word_bytes * fit.window_word_ns + fit.window_step_ns
        elif tensor is gemm.b and gemm.transposes_b:
            time_ns += size_bytes / tensor.word_bytes * fit.transposed_word_ns
        elif tensor.word_bytes:
            time_ns += size_bytes / tensor.word_bytes * (fit.word_ns + fit.odd_word_ns * gemm.has_odd_planes)
        else:  # TMA's time goes by rows and boxes, and it is slow over a row that it must fill up
            rows = size_bytes / row / gemm.problem.element_bytes
            length = tensor.plane if tensor.planar else tensor.channels
            partial_share = 1 / ceil_div(length, row) if length % row else 0
            boxes = rows / tile.k if atom_width else 1
            time_ns += rows * (fit.row_ns + partial_share * fit.partial_row_ns) + boxes * fit.box_ns
    return time_ns / 1e3


def _transposing_us(tiling: Tiling, fit: Fit) -> float:
    """One step's share of filling a slab from planes: a wait for memory, and each warp's runs in turn."""
    gemm, tile = tiling.gemm, tiling.tile
    if not gemm.slab or not (pixels := gemm.slab.transposed_pixels):
        return 0
    warp_loads = tile.k * ceil_div(tile.a.box[1], (TRANSPOSING_WARPS + gemm.gathers_b) * 32 * pixels)
    slab_us = ceil_div(warp_loads, BATCH_LOADS) * fit.batch_wait_us
    slab_us += warp_loads * fit.transposed_load_ns / 1e3
    return slab_us * gemm.shared_taps / gemm.slab.taps


def _tensor_us(tiling: Tiling, fit: Fit, mmas: int, columns: int) -> float:
    """How long one step keeps the tensor cores, with the gaps between its MMAs."""
    gemm, device, tile, grid, _, pipeline = tiling
    resident_blocks = min(pipeline.blocks_per_sm, ceil_div(grid.tiles, device.sm_count))
    misses_peak = not pipeline.uses_wgmma and device.compute_capability == 90  # only wgmma reaches Hopper's
    time_us = mmas * 2 * 64 * 16 * columns * device.sm_count / device.tensor_flops_per_us
    time_us *= fit.portable_tensor_share if misses_peak else fit.tensor_share
    time_us += fit.gathered_step_us if gemm.gathers_b else fit.slab_step_us * bool(gemm.slab)
    if not pipeline.uses_wgmma:
        time_us *= fit.lookahead_share if pipeline.lookahead else 1
        if pipeline.is_persistent and gemm.a_is_im2col:
            time_us *= fit.persistent_gather_share  # the compiler then finds A's rows again in every step
        # A block's warps all stop at each barrier, so it takes other blocks to fill the gap.
        time_us += fit.portable_barrier_us / (tile.warpgroups * tile.block_tiles * resident_blocks**2)
    gap_us = 0.0  # in which one warpgroup has no MMA running. The SM's other warpgroups fill most of it
    if tile.a_in_registers and pipeline.uses_wgmma and gemm.problem.tf32:
        gap_us = fit.tf32_step_us * tile.row_blocks
    elif tile.a_in_registers:  # it loads, splits and adds between its MMAs
        gap_us = fit.fp32_step_us * tile.b_parts * tile.row_blocks * tile.step_taps
    elif gemm.problem.dtype == "fp8":  # it adds each tap's partial sums, and may first wait for them
        pieces = tile.row_blocks * tile.step_taps * ceil_div(tile.n, MAX_NARROW_COLUMNS)
        gap_us = pieces * (fit.promotion_wait_us if pipeline.waits_to_promote else fit.promotion_us)
    return time_us + gap_us / (tile.warpgroups * resident_blocks) ** 2


def _step_us(tiling: Tiling, fit: Fit) -> float:
    """One SM's time for one step."""
    gemm, device, tile, grid, _, pipeline = tiling
    columns, a_bytes, b_bytes = tile.n // gemm.diagonal_blocks, tile.a.step_bytes, _loaded_b_bytes(tiling)
    # Each is 64 rows by the columns by 32 bytes of K, and takes as long as 16 of K in 16 bits.
    mmas = tile.step_taps * (2 * tile.b_parts - 1) * tile.k_bytes // 32 * tile.m // 64 * tile.block_tiles
    # Without wgmma, each of four warps reads the columns for itself.
    read_bytes = mmas * 32 * (64 + columns * (1 if pipeline.uses_wgmma else 4 / tile.row_blocks))
    multicast_bytes = {MULTICAST_A: a_bytes, MULTICAST_B: b_bytes}.get(grid.multicast, 0)
    fetched_bytes = (a_bytes + b_bytes - multicast_bytes / 2) * min(grid.tiles, device.sm_count)
    a_share = 1.0
    if gemm.window:  # whose overlaps come from L1
        a_share = min(1, gemm.problem.elements("x") / (gemm.problem.n * gemm.plane * gemm.a_channels))
        fetched_bytes -= a_bytes * (1 - a_share) * min(grid.tiles, device.sm_count)
    word_bytes = a_bytes * a_share * bool(gemm.a.word_bytes) + b_bytes * bool(gemm.b.word_bytes)
    return soft_max(
        fit,
        _tensor_us(tiling, fit, mmas, columns),
        (read_bytes + a_bytes + b_bytes) * fit.shared_us_per_mb / 1e6,
        _load_us(tiling, fit),
        _transposing_us(tiling, fit),
        fetched_bytes * fit.l2_share / device.bytes_per_us,
        # Words in flight take up L1, which has what shared memory leaves.
        word_bytes * fit.word_latency_us / (device.shared_bytes + L1_SPARE_BYTES - pipeline.shared_bytes),
    )


def _store_us(tiling: Tiling, fit: Fit) -> float:
    """One warpgroup's time between two main loops."""
    gemm, epilogue = tiling.gemm, tiling.epilogue
    vector, store_ns = 16 // epilogue.stored_bytes, fit.store_ns
    if epilogue.a_is_inner and not gemm.is_wgrad:
        has_halo = gemm.shared_taps > 1 or gemm.slab
        run = gemm.positions[2] | gemm.axes[2].positions if has_halo else gemm.plane
        vector = min(vector, run & -run)  # the greatest power of two that divides it
        if gemm.tile_phases > 1:
            vector = math.gcd(16 // epilogue.stored_bytes, gemm.problem.input[2])
        elif gemm.axes[2].phase_stride > 1 and not epilogue.interleaves:
            vector, store_ns = 1, store_ns + fit.scattered_store_ns
    if gemm.patch:  # whose lines may be too short to fill a sector of 32 bytes
        vector = math.gcd(vector, store_run(gemm.problem, gemm.patch))
        line_bytes = gemm.patch.inner_channels * gemm.patch.sizes[2] * epilogue.stored_bytes
        is_scattered = gemm.result_is_channels_last and line_bytes < 32
        store_ns += fit.scattered_store_ns * is_scattered
    chunk_us = fit.chunk_us + fit.residual_chunk_us * epilogue.stages_residual
    stores_us = 128 * tiling.tile.accumulators / vector * store_ns / 1e3
    stores_us += tiling.tile.accumulators * fit.quantise_ns * gemm.problem.is_quantised / 1e3
    if tiling.grid.cluster_splits > 1:
        stores_us += fit.exchange_us + fit.inbox_barrier_us * (not tiling.pipeline.inbox_bytes)
        warps = round_up(4 * tiling.tile.warpgroups, tiling.grid.cluster_splits)
        stores_us += warps * tiling.tile.accumulators * 128 * fit.exchange_us_per_mb / 1e6
    stores_us += epilogue.chunks / epilogue.staged_chunks**0.5 * chunk_us
    return fit.tile_us + gemm.tile_phases * stores_us


def _passes_us(tiling: Tiling, fit: Fit, result_bytes: int) -> float:
    gemm = tiling.gemm
    time_us, moved_bytes = fit.pack_us if gemm.packs else 0.0, 0.0
    for job in gemm.packs:
        moved_bytes += job.size_bytes * (fit.pack_share + fit.narrow_pack_share / job.vector)
    if tiling.epilogue.reduces:
        time_us += fit.second_pass_us
        partial_bytes = 4 * tiling.grid.splits * gemm.result_elements
        moved_bytes += partial_bytes * (fit.reduce_share + fit.rearrange_share * gemm.must_rearrange_weights)
    if tiling.epilogue.interleaves:
        time_us += fit.second_pass_us
        vector = math.gcd(8, math.prod(gemm.problem.input))
        moved_bytes += result_bytes * (fit.interleave_share + fit.narrow_interleave_share / vector)
    return time_us + moved_bytes / tiling.device.bytes_per_us


def _paired_lines_us(tiling: Tiling, fit: Fit, result_bytes: int) -> float:
    """Paired phases store every second line of dx, and L2 is slow over the sectors that two lines share."""
    gemm = tiling.gemm
    if gemm.tile_phases == 1 or gemm.axes[1].phase_stride == 1:
        return 0
    shared_sectors = result_bytes / line_bytes(gemm) * (1 - math.gcd(line_bytes(gemm), 32) / 32)
    gaps_us = (
        result_bytes * fit.gapped_write_share * bool(line_bytes(gemm) % 128) / tiling.device.bytes_per_us
    )
    return shared_sectors * fit.shared_sector_ns / 1e3 + gaps_us


def cost_us(tiling: Tiling, fit: Fit = FIT) -> float:
    gemm, device, _, grid, epilogue, pipeline = tiling
    problem, a, b = gemm.problem, gemm.a, gemm.b
    sm_tiles = ceil_div(grid.tiles * pipeline.blocks_per_sm, grid.slots)
    steps = max(sm_tiles * grid.mean_steps, grid.max_steps) / grid.all_splits
    loop_us, store_us = steps * _step_us(tiling, fit), _store_us(tiling, fit)
    if pipeline.uses_wgmma and steps > pipeline.stages:
        # A stage is given back a step late, so with two of them a refill has only one step's time to arrive.
        # Exact fp32 gives it back at once.
        loop_us *= 1 + fit.few_stages_share / (pipeline.stages - 2 + tiling.tile.b_parts) ** 2
    if grid.cluster_splits > 1 and grid.tiles > grid.slots:
        loop_us *= 1 + fit.cluster_waves_share  # later waves fall out of step, and share less in L2
    if not pipeline.is_persistent:  # a new block waits for its first operands
        store_us += fit.block_start_us
    busy_us = loop_us + sm_tiles * store_us
    if pipeline.pingpong or pipeline.blocks_per_sm > 1:  # one tile's stores hide behind another's loop
        busy_us = soft_max(fit, loop_us + store_us, (sm_tiles - 1) * (busy_us / sm_tiles) / 2)
    result_bytes = gemm.result_elements * ELEMENT_BYTES[problem.result_dtype]
    viewed_bytes = (a.images * a.plane * a.channels + b.images * b.plane * b.channels) * problem.element_bytes
    read_bytes = min(viewed_bytes + problem.residual * result_bytes, problem.total_bytes - result_bytes)
    written_bytes = result_bytes * (gemm.busy_phases / gemm.phases if epilogue.interleaves else 1)
    memory_us = (read_bytes * fit.read_share + written_bytes * fit.write_share) / device.bytes_per_us
    memory_us += _paired_lines_us(tiling, fit, result_bytes)
    memory_us += fit.tail_share * (store_us + loop_us / max(1.0, steps))  # in which memory idles
    start_us = fit.launch_us + fit.cluster_us * bool(grid.multicast)
    start_us += fit.first_slab_us * gemm.transposes_a
    if gemm.gathers_b:
        weights = problem.elements("w") // gemm.gemm_count * pipeline.blocks_per_sm
        start_us += fit.gather_us + weights * fit.gathered_weight_ns / 1e3
    return start_us + soft_max(fit, busy_us, memory_us) + _passes_us(tiling, fit, result_bytes)
