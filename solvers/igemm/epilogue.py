"""What becomes of a tile's sums, and its shared memory, whose sizes cuda/tile_epilogue.cuh asserts."""

import math
from typing import NamedTuple

from solvers.dtypes import ELEMENT_BYTES
from solvers.igemm.gemm import Gemm
from solvers.igemm.tiles import MAX_INDICES, Misfit, Tile
from solvers.plan import ceil_div, has_channel_terms, round_up

PHASE_VECTOR = 8  # an interleaved phase's planes are padded to the widest store
SMALL_STAGING_BYTES = 12 * 1024  # up to which two chunks are staged at once. More would cost a stage


class Epilogue(NamedTuple):
    reduces: bool  # a second pass adds the splits, or rearranges dw
    interleaves: bool  # a second pass interleaves the phases
    stores_sums: bool  # unrounded, for that pass to finish
    is_fused: bool  # the main loop's kernel applies scale, bias, residual and activation
    stages_residual: bool
    stored_bytes: int  # of one element
    a_is_inner: bool  # A's neighbouring indices are neighbours in the output
    chunks: int  # of a warpgroup's rows
    staged_chunks: int  # at once
    staging_bytes: int  # of one warpgroup, as is the table
    table_bytes: int

    @property
    def has_second_pass(self) -> bool:
        return self.reduces or self.interleaves


def epilogue_of(gemm: Gemm, tile: Tile, splits: int, interleaves: bool) -> Epilogue:
    problem, reduces = gemm.problem, splits > 1 or gemm.must_rearrange_weights
    if interleaves and (reduces or not gemm.may_interleave):
        raise Misfit("only the unsplit phases of a channels-first dx are interleaved")
    phase_plane = round_up(gemm.plane, PHASE_VECTOR) if interleaves else 0
    if max(gemm.phases * problem.n * problem.c * phase_plane, reduces * gemm.result_elements) > MAX_INDICES:
        raise Misfit("the second pass counts in 32 bits")
    stores_sums = reduces or (interleaves and problem.has_epilogue)
    is_fused = problem.has_epilogue and not stores_sums
    stages_residual = is_fused and problem.residual
    stored_bytes = 4 if stores_sums else ELEMENT_BYTES[problem.result_dtype]
    a_is_inner = gemm.is_wgrad or not (gemm.result_is_channels_last or gemm.patch)
    column_major, columns = a_is_inner != tile.swapped, tile.n if tile.n <= 32 else 64
    lines, inner = (columns, 64) if column_major else (64, columns)
    chunk_bytes = lines * (inner * stored_bytes + (32 if stored_bytes == 4 and not column_major else 16))
    chunks = staged = tile.row_blocks * ceil_div(tile.n, columns)
    if not stages_residual:
        staged = math.gcd(chunks, 2 if 2 * chunk_bytes <= SMALL_STAGING_BYTES else 1)
    rows = 64 * tile.row_blocks
    table_bytes = 8 * (rows + round_up(tile.n, columns))  # an offset for each row and column
    if is_fused:
        channel_bytes = 8 if has_channel_terms(problem) else 4 * problem.bias
        table_bytes += channel_bytes * (rows if tile.swapped else tile.n)
    staging_bytes = (staged + (gemm.tile_phases - 1) * chunks) * chunk_bytes
    work = reduces, interleaves, stores_sums, is_fused, stages_residual
    return Epilogue(*work, stored_bytes, a_is_inner, chunks, staged, staging_bytes, table_bytes)
