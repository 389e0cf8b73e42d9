"""One tile's shape, and how a step's operands lie in shared memory. cuda/tiles.cuh asserts the same sizes."""

from typing import NamedTuple

from solvers.igemm.gemm import Gemm
from solvers.igemm.packing import is_exact_fp32
from solvers.plan import round_up
from solvers.problem import MAX_SIZE
from solvers.solver import Config

MAX_INDICES = MAX_SIZE - 2**20  # which leaves room for the padding of the last tiles
SWIZZLE_PERIOD_BYTES = 1024  # every operand's tile starts at a multiple of it
MAX_NARROW_COLUMNS = 192  # a wider wgmma needs more than the 128 registers that a thread may start with
MAX_ATOM_PADDING = 1.15  # the work that a wider swizzle is worth, as a factor


class Misfit(ValueError):
    """Says why a config cannot run a problem."""


class OperandTile(NamedTuple):
    extent: int  # its indices in a tile: rows or columns
    atom_width: int  # 0 if it is K-major
    box: tuple[int, int]  # what one copy brings: a row's elements, and the rows
    step_bytes: int  # that one step loads


class Tile(NamedTuple):
    """config.cuh and tiles.cuh explain these, as constants with the same names."""

    m: int
    n: int
    k: int
    k_bytes: int
    warpgroups: int
    block_tiles: int
    swapped: bool
    row_blocks: int  # of 64, for each warpgroup
    accumulators: int  # of each thread
    step_taps: int
    b_parts: int
    tap_dilation: int
    a: OperandTile
    b: OperandTile
    b_tile_bytes: int  # one tap's, in shared memory
    stage_bytes: int
    a_in_registers: bool


def _atom_width(extent: int, count: int, element_bytes: int) -> int:
    """The widest swizzle that divides a tile's extent, and pads `count` little more than the narrowest."""
    widths = [size // element_bytes for size in (128, 64, 32) if extent % (size // element_bytes) == 0]
    most = MAX_ATOM_PADDING * round_up(count, widths[-1])
    return next(width for width in widths if round_up(count, width) <= most)


def _a_atom_width(gemm: Gemm, extent: int, swapped: bool) -> int:
    element_bytes = gemm.problem.element_bytes
    if gemm.has_halo_columns:
        width, rest = divmod(extent, gemm.shared_taps)
        if rest or not swapped or width not in (16, 32, 64) or gemm.a_channels % min(width, gemm.a_channels):
            raise Misfit("each shared tap needs 16, 32 or 64 of a swapped tile's columns, which divide C")
        return width
    if gemm.is_wgrad:
        return 0 if gemm.a.planar else _atom_width(extent, gemm.a.gemm_channels, element_bytes)
    if gemm.a.word_bytes and gemm.a.planar:
        return 128 // element_bytes
    return _atom_width(extent, gemm.plane, element_bytes) if gemm.a.planar else 0


def tile_of(gemm: Gemm, config: Config, a_in_registers: bool) -> Tile:
    m, n, k_bytes = config["tile_m"], config["tile_n"], config["depth_bytes"]
    problem, swapped, blocks = gemm.problem, bool(config["swapped"]), gemm.diagonal_blocks
    element_bytes, row_blocks = problem.element_bytes, m // 64 // config["warpgroups"]
    if not row_blocks or (row_blocks == 4 and (n > 64 or a_in_registers)):
        raise Misfit("a warpgroup takes 64 or 128 rows, or 256 of up to 64 columns if A is not in registers")
    if swapped and a_in_registers:
        raise Misfit("this fp32 A passes through registers, and only a tile's rows can come from there")
    if blocks > 1 and n != gemm.b_channels:
        raise Misfit("a block-diagonal tile must be as wide as its merged groups")
    block_tiles = config.get("block_tiles", 1)
    if block_tiles > 1 and (config["warpgroups"] > 1 or n % 64 or gemm.has_halo_columns):
        raise Misfit("tiles that share a block have one warpgroup each, and whole atoms of 64 columns")
    k, block_n = k_bytes // element_bytes, block_tiles * n
    a_extent, b_extent = (block_n, m) if swapped else (m, block_n)
    tap_dilation = gemm.axes[2].dilation if gemm.shared_taps > 1 else 0
    halo_rows = (gemm.shared_taps - 1) * tap_dilation
    width = _a_atom_width(gemm, a_extent, swapped)
    box = (width, k + halo_rows) if width else (k, a_extent + halo_rows)
    a_bytes = box[0] * box[1] * element_bytes if halo_rows else a_extent * k_bytes
    staged_a_bytes = round_up(a_bytes, SWIZZLE_PERIOD_BYTES)
    if slab := gemm.slab:  # whose steps share its load
        box, staged_a_bytes = (k, a_extent + slab.halo_rows), 0
        a_bytes = box[1] * k_bytes * gemm.shared_taps // slab.taps
    a = OperandTile(a_extent, width, box, a_bytes)

    step_taps, b_parts = 1 if gemm.is_wgrad else gemm.shared_taps, 2 if is_exact_fp32(problem) else 1
    width = 0 if gemm.b.planar else _atom_width(b_extent // blocks, gemm.b_channels, element_bytes)
    b_tiles, b_bytes = step_taps * b_parts, b_extent * k_bytes // blocks
    b = OperandTile(b_extent, width, (width, k) if width else (k // blocks, b_extent), b_tiles * b_bytes)
    b_tile_bytes = round_up(b_bytes, SWIZZLE_PERIOD_BYTES)
    stage_bytes = staged_a_bytes + (0 if gemm.gathers_b else b_tiles * b_tile_bytes)
    stage_bytes += SWIZZLE_PERIOD_BYTES * gemm.has_odd_planes  # for the words past the ends of odd rows
    shape = m, n, k, k_bytes, config["warpgroups"], block_tiles, swapped, row_blocks, row_blocks * n // 2
    return Tile(*shape, step_taps, b_parts, tap_dilation, a, b, b_tile_bytes, stage_bytes, a_in_registers)
