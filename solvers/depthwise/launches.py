"""A tiling's launches, and their rough cost."""

import math
from pathlib import Path

from solvers.depthwise.box import Box
from solvers.depthwise.tiling import CHANNEL, Tiling
from solvers.device import Device, fitting_blocks
from solvers.direct.launches import CLOCKS_PER_US
from solvers.direct.partials import gradient_params, plan_with_sum, summing_cost_us
from solvers.direct.roles import Roles
from solvers.ops.conv import Conv
from solvers.plan import Kernel, Launch, Plan, Pointer, ceil_div, epilogue_params

# One chain of fp32 additions this long keeps its rounding well under 2e-6.
MAX_TERMS = 4096
MAX_EARLY_SM_BLOCKS = 8  # that prefetch their tile. The filter's gradient measures slower with that
_FOLDER = Path(__file__).parent


def _resident_blocks(tiling: Tiling, device: Device) -> int:
    registers = min(128, tiling.strip.registers + 16) * tiling.threads
    return max(1, min(fitting_blocks(device, registers, tiling.shared_bytes), 16))


def _strips_per_thread(tiling: Tiling) -> int:
    return ceil_div(tiling.strips * tiling.line_lanes, tiling.members)


def _lines_per_thread(tiling: Tiling) -> int:
    return _strips_per_thread(tiling) * ceil_div(tiling.lines, tiling.line_lanes)


def split_count(tiling: Tiling, device: Device, waves: int) -> int:
    """How many blocks share a tile of channels. Only in bwd-weights does a block take several tiles."""
    if not tiling.sums_weights:
        return tiling.pixel_tiles
    blocks = device.sm_count * max(1, waves * _resident_blocks(tiling, device))
    wanted = max(1, blocks // tiling.tiles[CHANNEL])
    tile_terms = _lines_per_thread(tiling) * tiling.strip.columns * tiling.strip.band
    accurate_tiles = max(1, MAX_TERMS // tile_terms)
    return ceil_div(tiling.pixel_tiles, min(accurate_tiles, ceil_div(tiling.pixel_tiles, wanted)))


def _copy_instructions(box: Box, threads: int) -> float:
    team_size = box.team_size(threads)
    per_run = (30 if box.skewed else 20) + 10 * ceil_div(box.run, box.vector * team_size)
    return ceil_div(box.runs, threads // team_size) * per_run


def _moved_bytes(tiling: Tiling) -> float:
    """Every operand once, and what halos, short runs and partly written sectors are worth."""
    tiles, result = math.prod(tiling.tiles), tiling.result
    halo_bytes = max(0, tiles * tiling.source.moved_bytes - tiling.problem.size_bytes(tiling.roles.source))
    run_bytes = 11 * sum(box.runs for box in tiling.boxes)
    if tiling.strip.staged and result.run * result.element_bytes % 32:
        run_bytes += 384 * result.runs
    return tiling.problem.total_bytes + 0.2 * halo_bytes + tiles * run_bytes


def cost_us(tiling: Tiling, device: Device, waves: int) -> float:
    """A soft maximum of issuing instructions, moving bytes and waiting for tiles.

    The constants are fitted to an H100's times.
    """
    problem, strip, threads = tiling.problem, tiling.strip, tiling.threads
    splits = split_count(tiling, device, waves)
    tiles_per_block = ceil_div(tiling.pixel_tiles, splits)
    blocks_per_sm = ceil_div(splits * tiling.tiles[CHANNEL], device.sm_count)
    resident = min(blocks_per_sm, _resident_blocks(tiling, device))

    copying = sum(_copy_instructions(box, threads) for box in tiling.boxes)
    per_tile = 106 + 53 * tiling.lines / threads + 1.66 * copying
    per_tile += 32 * _strips_per_thread(tiling) + 0.88 * _lines_per_thread(tiling) * strip.line_instructions
    weights = tiling.extents[CHANNEL] * tiling.filter_rows * problem.filter[2] / threads
    per_block = 18 * (strip.sums + weights) if tiling.sums_weights else 3 * weights
    warps = resident * threads / 32
    issue_rate = 3.9 * warps / (warps + 5.6)
    instructions = blocks_per_sm * threads / 32 * (per_block + tiles_per_block * per_tile)
    issue_us = instructions / issue_rate / CLOCKS_PER_US

    memory_us = _moved_bytes(tiling) / (0.98 * device.bytes_per_us)
    rounds = blocks_per_sm * tiles_per_block / resident
    # A block loads nothing as it sums.
    waiting_us = 0.5 * rounds + (strip.band > 1) * 0.3 * issue_us / resident
    overlapped_us = (issue_us**5 + memory_us**5 + waiting_us**5) ** 0.2
    summing_us = summing_cost_us(problem, device, splits) if tiling.sums_weights else 0
    return 2.27 + overlapped_us + 0.19 * issue_us / rounds + 0.87 * summing_us


def _gather_params(asked: Conv, tiling: Tiling, device: Device) -> dict[str, object]:
    problem, roles, channels = tiling.problem, Roles(asked), tiling.extents[CHANNEL]
    strides, first_tap = roles.filter_strides(), 0
    if problem.direction != asked.direction:  # mirrored: the taps run backwards from the last
        first_tap, strides["tap"] = (problem.taps - 1) * strides["tap"], -strides["tap"]
    return {
        "source": Pointer(roles.source),
        "weights": Pointer("w", first_tap * problem.element_bytes),
        "result": Pointer(roles.result),
        "epilogue": epilogue_params(problem),
        "terms_start_bytes": tiling.terms_start_bytes,
        "early_blocks": min(MAX_EARLY_SM_BLOCKS, _resident_blocks(tiling, device)) * device.sm_count,
        "filters": {
            "strides": strides,
            "channels": channels,
            "rows_per_source": problem.filter[0] * problem.filter[1],
            "rows": tiling.filter_rows,
            "start_bytes": tiling.filter_start_bytes,
            "channel_step": 1 if problem.channels_last else tiling.filter_rows * tiling.filter_pitch,
            "row_step": tiling.filter_pitch * (channels if problem.channels_last else 1),
        },
    }


def _weights_params(tiling: Tiling, splits: int) -> dict[str, object]:
    problem, strip = tiling.problem, tiling.strip
    spare_threads = tiling.threads // (tiling.channel_lanes * strip.teams * strip.sums)
    return {
        "x": Pointer("x"),
        "y": Pointer("y"),
        "gradient": gradient_params(problem, splits),
        "filter_strides": tiling.roles.filter_strides(),
        "teams": strip.teams,
        "row_sets": ceil_div(problem.filter[1], strip.rows),
        "depth_taps": problem.filter[0],
        "pixel_tiles": tiling.pixel_tiles,
        "splits": splits,
        "sum_lane_bits": min(32, max(1, spare_threads)).bit_length() - 1,
    }


def plan(problem: Conv, tiling: Tiling, device: Device, waves: int) -> Plan:
    splits = split_count(tiling, device, waves)
    if tiling.sums_weights:
        source, params = "depthwise_weights.cu", _weights_params(tiling, splits)
    else:
        source, params = "depthwise_gather.cu", _gather_params(problem, tiling, device)
    kernel, grid = Kernel.of(_FOLDER / source, **tiling.constants()), (splits * tiling.tiles[CHANNEL], 1, 1)
    launch = Launch(kernel, grid, tiling.threads, {"tiling": tiling.params(), **params}, tiling.shared_bytes)
    return plan_with_sum(problem, launch, splits if tiling.sums_weights else 1)
