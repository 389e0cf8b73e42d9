"""How the Hopper loop divides shared memory: its stages, the epilogues' part, and then an inbox or slabs."""

from typing import Any

from solvers.device import RESERVED_SHARED_BYTES, Device
from solvers.igemm import gathered_b, slabs
from solvers.igemm.epilogue import Epilogue
from solvers.igemm.gemm import Gemm
from solvers.igemm.tiles import SWIZZLE_PERIOD_BYTES, Misfit, Tile
from solvers.igemm.tiling import MULTICAST_A, MULTICAST_B, Pipeline, TileGrid, Tiling
from solvers.plan import ceil_div, round_up
from solvers.solver import Config

ALONE, TWO_BLOCKS, PINGPONG = range(3)  # the values of the parameter `overlap`
MAX_STAGES = 16
BARRIER_BYTES = 8 * (2 + 3 * MAX_STAGES)  # as in pipeline.cuh
MAX_OWN_INBOX_BYTES = 32 * 1024  # a larger one lies over the stages, which costs a cluster a barrier
MAX_SLABS, SLAB_RING_BYTES = 4, 96 * 1024  # a ring has two slabs, and more while they fit in so much
SLAB_BARRIER_BYTES = 16


def blocks_per_sm_of(config: Config) -> int:
    return 2 if config["overlap"] == TWO_BLOCKS else 1


def _inbox_bytes(tile: Tile, config: Config) -> int:
    """Where a block of a cluster gets every block's sums, for the warps whose rows it stores."""
    blocks = config["cluster_splits"]
    if blocks == 1:
        return 0
    if config["sharing"] or config["overlap"] == PINGPONG:
        raise Misfit("a cluster that splits K has one tile, so it has no multicast and takes no turns")
    return round_up(4 * tile.warpgroups, blocks) * 32 * tile.accumulators * 4


def _slab_bytes(tile: Tile) -> int:
    return round_up(tile.a.box[1] * tile.k_bytes, SWIZZLE_PERIOD_BYTES)


def _slab_count(gemm: Gemm, tile: Tile, grid: TileGrid, blocks_per_sm: int) -> int:
    if not gemm.slab:
        return 0
    if grid.all_splits > 1 or grid.multicast == MULTICAST_A:
        raise Misfit("a slab's steps cannot be split, and it is not multicast")
    if tile.a.box[1] > slabs.MAX_ROWS:
        raise Misfit(f"a slab has at most {slabs.MAX_ROWS} rows")
    return max(2, min(MAX_SLABS, SLAB_RING_BYTES // blocks_per_sm // _slab_bytes(tile)))


def grid_that_keeps_b(gemm: Gemm, grid: TileGrid) -> TileGrid:
    """With so many blocks that each one's tiles all have the same B."""
    if gemm.is_wgrad or grid.all_splits > 1 or grid.multicast == MULTICAST_B:
        raise Misfit("B is only kept if it is w, with no split and no multicast")
    if gemm.phases > 1 and not gemm.gathers_b:
        raise Misfit("the stages keep B only for one phase")
    b_tiles = grid.b_tiles * gemm.gemm_count * (2 if grid.multicast else 1)
    if b_tiles > grid.slots:
        raise Misfit("keeping B takes a block for each of its tiles")
    return grid._replace(slots=grid.slots - grid.slots % b_tiles)


def _stage_count(grid: TileGrid, fitting_stages: int, config: Config) -> int:
    # Stages that would never fill are left to the next kernel, which can then start beside this one.
    block_steps = ceil_div(grid.tiles, grid.slots) * ceil_div(grid.max_steps, grid.all_splits)
    stages = config["word_stages"] or max(2, min(MAX_STAGES, block_steps, fitting_stages))
    if config["keeps_b"] != gathered_b.IN_STAGES:
        return stages
    if not 0 < grid.max_steps <= stages:
        raise Misfit("keeping B takes a stage for each step")
    return stages - stages % grid.max_steps  # so that a stage always comes round to the same step


def pipeline_of(
    gemm: Gemm, tile: Tile, grid: TileGrid, epilogue: Epilogue, device: Device, config: Config
) -> Pipeline:
    blocks_per_sm, pingpong = blocks_per_sm_of(config), config["overlap"] == PINGPONG
    consumers = 2 if pingpong else tile.warpgroups
    fixed_bytes = BARRIER_BYTES + consumers * (epilogue.table_bytes + epilogue.staging_bytes)
    inbox_bytes = _inbox_bytes(tile, config)
    own_inbox_bytes = inbox_bytes if inbox_bytes <= MAX_OWN_INBOX_BYTES else 0
    other_bytes = fixed_bytes + own_inbox_bytes
    slab_count = _slab_count(gemm, tile, grid, blocks_per_sm)
    gathered_bytes = gemm.gathers_b * gemm.problem.taps * grid.k_blocks * tile.b_tile_bytes
    if slab_count or gathered_bytes:
        other_bytes = round_up(other_bytes, SWIZZLE_PERIOD_BYTES) + gathered_bytes
        other_bytes += slab_count * (_slab_bytes(tile) + SLAB_BARRIER_BYTES)
    budget_bytes = (device.shared_bytes - (blocks_per_sm - 1) * RESERVED_SHARED_BYTES) // blocks_per_sm
    stage_bytes = max(1, tile.stage_bytes)  # slabs and a gathered B leave the stages empty
    fitting_stages = (budget_bytes - other_bytes) // stage_bytes
    covered_stages = ceil_div(inbox_bytes - own_inbox_bytes, stage_bytes)
    stages = max(_stage_count(grid, fitting_stages, config), covered_stages)
    if stages > fitting_stages or covered_stages >= MAX_STAGES:
        raise Misfit("the stages do not fit in shared memory")
    return Pipeline(
        stages,
        stages * tile.stage_bytes + other_bytes,
        fixed_bytes,
        blocks_per_sm,
        uses_wgmma=True,
        pingpong=pingpong,
        inbox_bytes=own_inbox_bytes,
        slabs=slab_count,
        keeps_b=config["keeps_b"] == gathered_b.IN_STAGES,
        gathered_bytes=gathered_bytes,
    )


def _slabs_start_bytes(tiling: Tiling) -> int:
    pipeline = tiling.pipeline
    return pipeline.shared_bytes - pipeline.slabs * (_slab_bytes(tiling.tile) + SLAB_BARRIER_BYTES)


def gathered_b_param(tiling: Tiling) -> dict[str, Any] | None:
    gemm, size_bytes = tiling.gemm, tiling.pipeline.gathered_bytes
    if not gemm.gathers_b:
        return None
    place = _slabs_start_bytes(tiling) - size_bytes, size_bytes, tiling.grid.k_blocks
    return gathered_b.gathered_param(gemm.problem, gemm.merged_groups, *place)


def slabs_param(tiling: Tiling) -> dict[str, Any] | None:
    """The `Slabs` of slabs.cuh."""
    gemm, _, tile, _, _, pipeline = tiling
    if not (slab := gemm.slab):
        return None
    a = gemm.a
    planes = {"start": a.pointer, "images": a.images, "channels": a.gemm_channels, "sizes": a.sizes}
    strides = {"image_stride": a.image_stride, "strides": a.strides}
    strides["plane_bytes"] = a.channel_stride * gemm.problem.element_bytes
    return {
        "start_bytes": _slabs_start_bytes(tiling),
        "count": pipeline.slabs,
        "slab_bytes": _slab_bytes(tile),
        "rows": round_up(tile.a.box[1], slab.transposed_pixels or 1),
        "line_steps": slab.line_taps // gemm.shared_taps,
        "lines": slab.lines,
        "head_bytes": slab.head_rows * tile.k_bytes,
        "tap_bytes": slab.tap_rows * tile.k_bytes,
        "line_bytes": slab.line_rows * tile.k_bytes,
        "planes": planes | strides if slab.transposed_pixels else None,
    }
