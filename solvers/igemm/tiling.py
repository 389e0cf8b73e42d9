"""A GEMM cut into tiles, steps along K, and splits of K. cuda/tile_scheduler.cuh hands them out."""

from typing import NamedTuple

from solvers.device import Device
from solvers.igemm.epilogue import Epilogue
from solvers.igemm.gemm import Gemm
from solvers.igemm.tiles import MAX_INDICES, Misfit, Tile
from solvers.plan import ceil_div, round_up
from solvers.solver import Config

MULTICAST_NONE, MULTICAST_A, MULTICAST_B = range(3)  # the values of the parameter `sharing`
# Tensor cores truncate as they add, and fp32 rounds. Longer sums are split to keep either error small.
# The first limit counts products. The second counts exact fp32's additions to its total, one a step and tap.
MAX_TENSOR_TERMS, MAX_FP32_TERMS = 65536, 2048
MIN_SPLIT_STEPS = 2  # a shorter part of K is not worth trying
BAND_BYTES = 8 << 20  # of A, which every phase then reads from L2
DRAM_ACCESS_BYTES = 64
WAVE_PHASES = 11  # in one wave of narrow bands. It is odd, so that a block's tiles go through all phases


class TileGrid(NamedTuple):
    plane: int  # an image's positions, with padding
    tap_channels: int  # backward-weights: A's indices for each tap, with padding
    k_blocks: int  # the steps for each tap
    max_steps: int  # of a tile before it is split. Phases differ in them
    mean_steps: float
    multicast: int
    a_tiles: int  # here and in b_tiles, a cluster's pair of tiles counts as one
    b_tiles: int
    bands: int
    splits: int  # whose sums meet in the workspace
    cluster_splits: int  # of each of those, whose sums meet in a cluster
    tiles: int  # with each split of K counted
    slots: int  # the blocks that the GPU runs at once

    @property
    def all_splits(self) -> int:
        return self.splits * self.cluster_splits


class Pipeline(NamedTuple):
    """How a main loop occupies an SM."""

    stages: int
    shared_bytes: int  # of a block
    fixed_bytes: int  # of those, as config.cuh's FIXED_SHARED_BYTES
    blocks_per_sm: int
    uses_wgmma: bool = False
    pingpong: bool = False
    waits_to_promote: bool = True  # fp8: a warpgroup has no MMA running while it adds its partial sums
    inbox_bytes: int = 0  # of the shared bytes, for a cluster's sums. 0 if they lie over the stages
    slabs: int = 0
    keeps_b: bool = False  # in the stages, from one of a block's tiles to the next
    gathered_bytes: int = 0  # of B, which lie before the slabs
    lookahead: int = 0  # of the portable loop
    is_persistent: bool = True  # a block takes one tile after another


class Tiling(NamedTuple):
    """All that one config makes of a problem."""

    gemm: Gemm
    device: Device
    tile: Tile
    grid: TileGrid
    epilogue: Epilogue
    pipeline: Pipeline


def _splits(gemm: Gemm, tile: Tile, steps: int, wanted: int) -> int:
    """About as many as are wanted to fill the GPU, and enough to keep the sums accurate."""
    splits = max(1, min(steps, wanted))
    if gemm.problem.dtype == "int8":
        return splits
    max_terms = MAX_FP32_TERMS if tile.b_parts == 2 else MAX_TENSOR_TERMS // tile.k
    return round_up(max(1, ceil_div(steps * tile.step_taps, max_terms)), splits)


def _slots_in_clusters(slots: int, blocks: int) -> int:
    """A cluster lies within one GPC. Pairs fill them all. Measured on an H100, larger clusters get as far as
    they would in 7.5 GPCs of 16 SMs, and any more run in a second wave."""
    if blocks > 2:
        slots = slots * 120 // 132 * (16 - 16 % blocks) // 16
    return max(1, slots // blocks) * blocks


def line_bytes(gemm: Gemm) -> int:
    """Of a channels-first x or dx."""
    return gemm.problem.input[2] * gemm.problem.element_bytes


def grid_of(gemm: Gemm, tile: Tile, config: Config, slots: int, multicast: int = MULTICAST_NONE) -> TileGrid:
    box_pixels = tile.k if gemm.is_wgrad else tile.a.atom_width
    plane = round_up(gemm.plane, box_pixels) if gemm.pads_planes else gemm.plane + gemm.has_odd_planes
    pixels = gemm.problem.n * plane
    if gemm.is_wgrad:
        tap_channels = round_up(gemm.a_channels, tile.a.atom_width or tile.a.extent)
        a_indices, phases = gemm.taps * tap_channels, 1
        k_blocks = max_steps = all_steps = ceil_div(pixels, tile.k)
    else:
        tap_channels, a_indices = 1, pixels
        phases = gemm.busy_phases if config["interleave"] == 1 else gemm.phases // gemm.tile_phases
        k_blocks = ceil_div(gemm.a_channels, tile.k)
        max_steps, all_steps = (k_blocks * taps // tile.step_taps for taps in (gemm.max_taps, gemm.taps))
        if gemm.tile_phases > 1:  # whose steps are those of both
            max_steps = max_steps // gemm.axes[2].max_taps * gemm.axes[2].taps
    if not phases:
        raise Misfit("no phase has taps, so there is nothing to interleave")
    a_tiles = ceil_div(a_indices, tile.a.extent << (multicast == MULTICAST_B))
    b_tiles = ceil_div(gemm.b_channels, tile.b.extent << (multicast == MULTICAST_A))
    cluster_splits = config.get("cluster_splits", 1)
    cluster_blocks = 2 if multicast else cluster_splits
    slots = _slots_in_clusters(slots, cluster_blocks)
    row_tiles, bands = b_tiles * gemm.gemm_count * cluster_blocks, 1
    if phases > 1 and gemm.tile_phases > 1 and line_bytes(gemm) % DRAM_ACCESS_BYTES:
        # Neighbouring lines of dx share sectors. They must meet in L2, or memory is written twice.
        bands = ceil_div(a_tiles, max(1, slots // (WAVE_PHASES * row_tiles)))
    elif phases > 1:  # bands of about BAND_BYTES, but so few that each phase of one has two waves of tiles
        a_bytes = pixels * gemm.a.channels * gemm.problem.element_bytes
        bands = max(1, min(a_bytes // BAND_BYTES, a_tiles * row_tiles // (2 * slots)))
    split_tiles = round_up(a_tiles, bands) * phases * row_tiles
    wanted_splits = slots * config["split_fill_percent"] // 100 // split_tiles
    splits = _splits(gemm, tile, ceil_div(max_steps, cluster_splits), wanted_splits)
    if gemm.tile_phases > 1 and splits * cluster_splits > 1:
        raise Misfit("paired phases cannot be split")
    if max(a_indices, pixels, split_tiles * splits) > MAX_INDICES:
        raise Misfit("the padded pixels and the tiles are counted in 32 bits")
    along_k = k_blocks, max_steps, all_steps / phases
    counts = a_tiles, b_tiles, bands, splits, cluster_splits, split_tiles * splits
    return TileGrid(plane, tap_channels, *along_k, multicast, *counts, slots)
