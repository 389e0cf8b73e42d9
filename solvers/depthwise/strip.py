"""What one thread holds in registers. It decides which binary runs."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from solvers.direct.roles import Roles, vector_elements
from solvers.ops.conv import Conv
from solvers.plan import ceil_div, type_macros

_MAX_SUMS = 64
_MAX_REGISTERS = 128
_MAX_UNROLLED_PRODUCTS = 1800


@dataclass(frozen=True, eq=False)
class Strip:
    """`columns` of y, and the columns of x under them, for `channels` neighbouring channels."""

    roles: Roles
    columns: int
    channels: int
    source_width: int
    result_width: int
    source_chunk: int  # columns to an access
    result_chunk: int
    count: int  # across the result
    ragged: bool
    staged: bool
    rows: int  # of the filter, that a thread of bwd-weights sums
    teams: int  # that share the filter in bwd-weights
    sums: int
    registers: int  # an estimate
    line_instructions: float  # an estimate, as are the next two
    reading_instructions: float  # for a row of the source
    result_instructions: float  # for a row of the result: storing it, or reading it in bwd-weights
    band: int = 1  # rows of y to a line: see band.cuh
    any_size: bool = False  # it assumes nothing about the image's sizes, even what holds for this one

    @property
    def result_height(self) -> int:
        return self.band * (self.roles.problem.stride[1] if self.roles.backward and self.band > 1 else 1)

    @property
    def _ragged_rows(self) -> bool:
        problem = self.roles.problem
        bands = ceil_div(problem.shape(self.roles.result)[3], self.result_height)
        x_rows, y_rows = bands * self.band * problem.stride[1], bands * self.band
        return self.band > 1 and (self.any_size or x_rows > problem.input[1] or y_rows > problem.output[1])

    @property
    def fits_in_registers(self) -> bool:
        return self.sums <= _MAX_SUMS and self.registers <= _MAX_REGISTERS

    @property
    def plane_instructions(self) -> float:
        """For one plane of the result. Staging costs a barrier and room, and many registers cost warps."""
        lines = ceil_div(self.roles.problem.shape(self.roles.result)[3], self.result_height)
        instructions = lines * self.count * self.teams * self.line_instructions / self.channels
        return instructions * (1.2 if self.staged else 1) * (1.12 if self.registers > 116 else 1)

    def constants(self) -> dict[str, int]:
        """The macros of the kernels."""
        problem = self.roles.problem
        if problem.direction == "bwd-weights":
            particular = {"rows": self.rows}
        else:
            particular = {"staged": self.staged, "fused": problem.has_epilogue}
        return {
            **type_macros(problem, finishes=True),
            **particular,
            "alignment_bytes": problem.alignment_bytes,
            "channels_last": problem.channels_last,
            "backward": self.roles.backward,
            "layered": _is_layered(self.roles),
            "taps": problem.filter[2],
            "stride": problem.stride[2],
            "dilation": problem.dilation[2],
            "pad": problem.pad[2],
            "strip": self.columns,
            "band": self.band,
            "ragged_rows": self._ragged_rows,
            "lane_channels": self.channels,
            "source_chunk": self.source_chunk,
            "result_chunk": self.result_chunk,
            "ragged": self.ragged,
        }


def _is_layered(roles: Roles) -> bool:
    return roles.problem.rank == 3 or roles.sources_per_group > 1


def max_channels(problem: Conv) -> int:
    """That a thread can take at once: they must be neighbours in x and y alike."""
    if not problem.channels_last or not problem.c == problem.k == problem.groups:
        return 1
    return min(vector_elements(problem, name, problem.c) for name in "xy")


def balanced(size: int, most: int) -> int:
    """The least extent that covers `size` in as few parts as `most` does."""
    return ceil_div(size, ceil_div(size, most))


@lru_cache(maxsize=128)
def _single_row(problem: Conv, columns: int, channels: int, any_size: bool) -> Strip:
    roles = Roles(problem)
    taps, stride, dilation = problem.filter[2], problem.stride[2], problem.dilation[2]
    source_size, result_size = problem.input[2], problem.output[2]
    source_width, result_width = columns * stride, columns
    reach = (columns - 1) * stride + (taps - 1) * dilation + 1
    if roles.backward:
        source_size, result_size = result_size, source_size
        source_width, result_width = result_width, source_width
        reach = columns + ceil_div((taps - 1) * dilation, stride)
    source_chunk = result_chunk = 1
    if not (problem.channels_last or any_size):
        source_chunk = vector_elements(problem, roles.source, source_size, source_width)
        result_chunk = vector_elements(problem, roles.result, result_size, result_width)
    count = ceil_div(result_size, result_width)
    ragged = any_size or result_size % result_width > 0 or count * source_width > source_size

    read = min(reach, taps * columns)
    loads = min(read, ceil_div(reach, source_chunk) + (source_chunk > 1))
    conversions = channels * (problem.dtype != "fp32")
    reading = loads * (1 + ragged / 2) + read * conversions
    row_instructions = reading + taps * columns * channels + 7
    chunk_words = ceil_div(source_chunk * channels * problem.element_bytes, 4)
    if not problem.channels_last:  # neighbouring strips may meet in the banks of shared memory
        conflicts = math.gcd(32, max(1, source_width * problem.element_bytes // (4 * chunk_words)))
        row_instructions = max(row_instructions, 3 * loads * chunk_words * conflicts)
    accesses = result_width // result_chunk
    registers = 32 + loads * chunk_words
    staged, rows, teams = False, 1, 1
    if problem.direction == "bwd-weights":
        registers += columns * channels
        max_sums = min(_MAX_SUMS, _MAX_REGISTERS - 12 - registers)
        rows = balanced(problem.filter[1], max(1, max_sums // (taps * channels)))
        teams = roles.sources_per_group * problem.filter[0] * ceil_div(problem.filter[1], rows)
        sums = rows * taps * channels
        result_instructions: float = accesses + columns * conversions
        line_instructions = 14 + result_instructions + rows * row_instructions
    else:
        staged = accesses > 1 and not problem.channels_last
        sums = result_width * channels
        registers += min(28, max(0, taps - 3) * channels)  # weights are loaded ahead
        rows_hit = problem.filter[0] * problem.filter[1] * roles.sources_per_group
        if roles.backward:
            rows_hit = ceil_div(rows_hit, problem.stride[0] * problem.stride[1])
        weight_loads = taps * channels if problem.channels_last else ceil_div(taps, 4)
        result_instructions = sums * (3.5 if staged else 1.5) + accesses * (1 if staged else 3)
        line_instructions = 30 + result_instructions + rows_hit * (row_instructions + weight_loads)
    return Strip(
        *(roles, columns, channels, source_width, result_width, source_chunk, result_chunk, count, ragged),
        *(staged, rows, teams, sums, registers + sums, line_instructions, reading, result_instructions),
        any_size=any_size,
    )


@lru_cache(maxsize=64)
def mirrored(problem: Conv) -> Conv:
    """An unstrided bwd-data as the forward problem from y to x, with the filter reversed."""
    reaches = [(taps - 1) * step for taps, step in zip(problem.filter, problem.dilation, strict=True)]
    pad = tuple(reach - pad for reach, pad in zip(reaches, problem.pad, strict=True))
    if problem.direction != "bwd-data" or max(problem.stride) > 1 or min(pad) < 0 or max(reaches) > 2**14:
        return problem
    exchanged: dict = {"c": problem.k, "k": problem.c, "input": problem.output, "output": problem.input}
    return replace(problem, direction="fwd", pad=pad, **exchanged)


def can_band(problem: Conv) -> bool:
    """Whether rows follow the rule that is compiled in for columns."""
    square = all(sizes[1] == sizes[2] for sizes in (problem.filter, problem.stride, problem.pad))
    dense = problem.dilation == (1, 1, 1) and 1 < problem.filter[2] <= 7
    return square and dense and not _is_layered(Roles(problem))


@lru_cache(maxsize=512)
def strip_of(problem: Conv, columns: int, channels: int, band: int, any_size: bool = False) -> Strip:
    strip = _single_row(mirrored(problem), columns, channels, any_size)
    if band == 1:
        return strip
    taps, stride = problem.filter[2], problem.stride[2]
    if strip.roles.backward:
        result_rows, source_rows, open_rows = band * stride, band + (taps - 1) // stride, taps
    else:
        result_rows, source_rows, open_rows = band, (band - 1) * stride + taps, ceil_div(taps, stride)
    weights, products = taps * taps * channels, taps * taps * channels * columns * band
    window = ceil_div((strip.source_width + taps - 1) * channels * problem.element_bytes, 4)
    registers = 30 + weights + window + min(open_rows, result_rows) * strip.result_width * channels
    row_instructions = source_rows * (strip.reading_instructions + 4)
    return replace(
        strip,
        band=band,
        rows=taps,
        teams=1,
        sums=weights if problem.direction == "bwd-weights" else strip.sums,
        registers=registers if products <= _MAX_UNROLLED_PRODUCTS else _MAX_REGISTERS + 1,
        line_instructions=30 + products + row_instructions + result_rows * strip.result_instructions,
    )
