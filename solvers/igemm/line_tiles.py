"""How a config of `igemm-bwd-weights-lines` cuts a layer into tiles and steps, and what that costs."""

import math

from solvers.device import Device, fitting_blocks
from solvers.igemm.cost import FIT, Fit, soft_max
from solvers.igemm.tensors import ACCESS_BYTES
from solvers.igemm.tiles import MAX_NARROW_COLUMNS, SWIZZLE_PERIOD_BYTES
from solvers.igemm.tiling import MAX_TENSOR_TERMS
from solvers.ops.conv import Conv
from solvers.plan import ceil_div, round_up
from solvers.solver import Config

ARRANGEMENTS = (1, 1), (2, 1), (1, 2)  # a block's consumer warpgroups, along the rows and the columns
SPARE_REGISTERS = 28  # that a consumer needs beside its sums and its two sets of fragments

MAX_WORDS = 128  # of a row, as each of the producer's threads takes one
TABLE_ROW_BYTES, BARRIER_BYTES = 16, 16
# Copies in flight take up L1, which has what the stages leave. So a fourth stage only helps if all are small.
SMALL_STAGES_BYTES = 144 * 1024


def word_bytes(problem: Conv, width: int) -> int:
    return math.gcd(ACCESS_BYTES, problem.alignment_bytes, width * problem.element_bytes)


class LineTiling:
    """A step takes one piece of the width, from a band of lines. config.cuh explains the other terms."""

    def __init__(self, problem: Conv, device: Device, config: Config) -> None:
        self.problem, self.device, self.lines = problem, device, config["lines"]
        self.piece_bytes, self.tile_channels = config["piece_bytes"], config["tile_channels"]
        self.row_warpgroups, self.column_warpgroups = ARRANGEMENTS[config["arrangement"]]
        self.consumers = self.row_warpgroups * self.column_warpgroups
        self.x_rows, self.dy_rows = 64 * self.row_warpgroups, self.tile_channels * self.column_warpgroups
        self._cut_result()
        self._lay_out_stage()
        pixels = self.piece_bytes // problem.element_bytes
        self.pieces = ceil_div(problem.output[2], pixels)
        self.bands = ceil_div((problem.input if self.column_taps > 1 else problem.output)[1], self.lines)
        self.steps = problem.n * problem.output[0] * self.bands * self.pieces
        self.slots = device.sm_count * 2 // self.consumers
        filling_splits = max(1, min(self.steps, self.slots // self.tiles))
        self.splits = round_up(ceil_div(self.steps * self.lines * pixels, MAX_TENSOR_TERMS), filling_splits)
        self.split_stride = round_up(problem.elements("w"), 4)

    def _holds(self, columns: int) -> bool:
        """Whether a consumer has the registers, of those that igemm_lines.cu gives it."""
        registers = self.problem.filter[2] * (columns // 2 + 8) + SPARE_REGISTERS
        return columns <= MAX_NARROW_COLUMNS and registers <= (200 if self.consumers == 1 else 224)

    def _cut_result(self) -> None:
        problem, (depth_taps, height_taps, _) = self.problem, self.problem.filter
        are_neighbours = problem.stride[1] == problem.dilation[1] == 1
        shares_lines = are_neighbours and self._holds(height_taps * self.tile_channels)
        self.column_taps = height_taps if shares_lines else 1
        self.columns = self.column_taps * self.tile_channels
        # Narrow groups are merged until they fill a tile's columns.
        counts = range(min(problem.groups, self.dy_rows * problem.groups // problem.k), 0, -1)
        self.gemms = problem.groups // next((count for count in counts if problem.groups % count == 0), 1)
        self.rows = problem.c // self.gemms * depth_taps * height_taps // self.column_taps
        self.row_tiles = ceil_div(self.rows, self.x_rows)
        self.column_tiles = ceil_div(problem.k // self.gemms, self.dy_rows)
        self.tiles = self.gemms * self.row_tiles * self.column_tiles

    def _lay_out_stage(self) -> None:
        problem, element_bytes = self.problem, self.problem.element_bytes
        self.x_word_bytes = word_bytes(problem, problem.input[2])
        self.dy_word_bytes = word_bytes(problem, problem.output[2])
        self.x_head = -problem.pad[2] % (self.x_word_bytes // element_bytes)
        window = (problem.filter[2] - 1) * problem.dilation[2] + 1
        last_start_bytes = (self.piece_bytes - element_bytes) * problem.stride[2]
        span_bytes = last_start_bytes + (self.x_head + window) * element_bytes
        self.x_words = ceil_div(span_bytes, self.x_word_bytes)
        self.x_pitch_bytes = round_up(span_bytes, 16) | 16  # an odd multiple spreads the rows over the banks
        self.x_runs = self.lines * self.x_rows  # each is one row's piece of one line
        self.dy_runs = (self.lines + self.column_taps - 1) * self.dy_rows
        tiles_bytes = self.x_runs * self.x_pitch_bytes + self.dy_runs * self.piece_bytes
        self.stage_bytes = round_up(tiles_bytes, SWIZZLE_PERIOD_BYTES)
        self.stages = 4 if 4 * self.stage_bytes * 2 // self.consumers <= SMALL_STAGES_BYTES else 3
        table_bytes = (self.x_rows + self.dy_rows) * TABLE_ROW_BYTES
        self.shared_bytes = self.stages * (self.stage_bytes + BARRIER_BYTES) + table_bytes

    @property
    def fits(self) -> bool:
        has_room = fitting_blocks(self.device, 1, self.shared_bytes) >= 2 // self.consumers
        has_two_products = self.lines * self.piece_bytes > 32  # whose fragments take turns
        return has_room and has_two_products and self._holds(self.columns) and self.x_words <= MAX_WORDS

    def cost_us(self, fit: Fit = FIT) -> float:
        problem, device, taps = self.problem, self.device, self.problem.filter[2]
        products = self.lines * self.piece_bytes // 32 * self.consumers
        flops = products * taps * 2 * 64 * 16 * self.columns
        tensor_us = flops * device.sm_count / device.tensor_flops_per_us
        dy_words = self.dy_runs * self.piece_bytes // self.dy_word_bytes
        copies_ns = (self.x_runs * self.x_words + dy_words) * fit.lines_word_ns
        copies_ns += (self.x_runs + self.dy_runs) * fit.lines_run_ns + self.stage_bytes * fit.lines_byte_ns
        read_bytes = products * 32 * (taps * self.columns + 64 * (taps + problem.stride[2] - 1))
        shared_us = (read_bytes + self.stage_bytes) * fit.lines_shared_us_per_mb / 1e6
        step_us = fit.lines_step_us + soft_max(fit, tensor_us * fit.tensor_share, shared_us, copies_ns / 1e3)
        sm_blocks = ceil_div(self.tiles * self.splits, device.sm_count)
        busy_us = sm_blocks * ceil_div(self.steps, self.splits) * step_us
        memory_us = problem.total_bytes * fit.lines_read_share / device.bytes_per_us
        stores_us = sm_blocks * self.consumers * 64 * taps * self.columns * fit.lines_store_ns / 1e3
        partials_us = 4 * self.splits * self.split_stride * fit.lines_reduce_share / device.bytes_per_us
        partials_us += self.splits * fit.lines_split_ns / 1e3  # which few threads add, one after another
        return fit.lines_start_us + soft_max(fit, busy_us, memory_us) + stores_us + partials_us
