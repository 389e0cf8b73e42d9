"""The portable main loop, igemm_mma.cu: cp.async and mma.sync, for every GPU from sm_80 on."""

from typing import Any, ClassVar

from solvers.device import Device, fitting_blocks
from solvers.igemm.epilogue import epilogue_of
from solvers.igemm.gemm import Gemm
from solvers.igemm.main_loop import PARAMETERS, MainLoop, View, operands_param, views
from solvers.igemm.passes import kernel_of
from solvers.igemm.tiles import Misfit, tile_of
from solvers.igemm.tiling import Pipeline, Tiling, grid_of
from solvers.plan import Launch
from solvers.solver import Config

# Half of a thread's 255 registers. Exact fp32 and fp8 keep two sets.
MAX_ACCUMULATORS = 128
# What a thread needs besides its accumulators, so as not to spill: always, for a second slice, and to gather.
BASE_REGISTERS, LOOKAHEAD_REGISTERS, IM2COL_REGISTERS = 64, 32, 32
MAX_BLOCKS = 4  # on an SM
MAX_NARROW_SPAN = 2**32  # the elements that offsets of 32 bits reach


def _views_param(view: View | None) -> list[dict[str, Any]]:
    return [{"start": p, "sizes": view.sizes, "strides": view.strides} for p in view.pointers] if view else []


class MmaLoop(MainLoop):
    suffix, pipelining = "", "stages"
    parameters: ClassVar = {
        **PARAMETERS,
        "tile_n": (16, 32, 64, 96, 128),
        "stages": (3, 4),
        "lookahead": (0, 1),
        "block_tiles": (1, 2),
        "persistent": (0, 1),
    }
    likely_tiles: ClassVar = [
        *((64, tile_n, 1, 4) for tile_n in (16, 32, 64)),
        *((128, tile_n, 1, 3) for tile_n in (16, 32, 64, 96, 128)),
        *((256, tile_n, 2, 3) for tile_n in (64, 96, 128)),
    ]

    def device_refusal(self, device: Device) -> str | None:
        return None if device.compute_capability >= 80 else "needs the tensor cores of sm_80 or later"

    def options(self, tiling: Tiling) -> list[Config]:
        grid = tiling.grid
        options: list[Config] = [{"lookahead": 1}]
        if (grid.a_tiles if tiling.tile.swapped else grid.b_tiles) > 1:
            options += [{"block_tiles": 2}, {"block_tiles": 2, "lookahead": 1}]
        persistent = [{"persistent": 1}, *[{**option, "persistent": 1} for option in options]]
        return [*options, *persistent] if grid.tiles > grid.slots else options

    def tiling(self, gemm: Gemm, device: Device, config: Config) -> Tiling:
        tile = tile_of(gemm, config, a_in_registers=gemm.problem.dtype == "fp32")
        sets = 2 if gemm.problem.dtype == "fp8" else tile.b_parts
        if tile.accumulators * sets > MAX_ACCUMULATORS:
            raise Misfit("the accumulators do not fit in registers")
        # Stored configs give their splits as a share of these slots.
        filled_slots = device.sm_count * (2 if 2 * tile.accumulators <= MAX_ACCUMULATORS else 1)
        grid = grid_of(gemm, tile, config, filled_slots)
        epilogue = epilogue_of(gemm, tile, grid.splits, config["interleave"] == 1)
        warpgroups = tile.warpgroups * tile.block_tiles
        stages, is_persistent = config["stages"], bool(config["persistent"])
        # The result is staged over the stages that are not in use by then, as igemm_mma.cu lays them out.
        is_staged_early = epilogue.stages_residual or gemm.tile_phases > 1
        busy_stages = stages if is_staged_early else (stages - 1) * is_persistent
        staging_end = busy_stages * tile.stage_bytes + warpgroups * epilogue.staging_bytes
        shared_bytes = max(stages * tile.stage_bytes, staging_end) + warpgroups * epilogue.table_bytes
        if shared_bytes > device.shared_bytes:
            raise Misfit("the stages do not fit in shared memory")
        registers = tile.accumulators * sets + BASE_REGISTERS
        registers += LOOKAHEAD_REGISTERS * config["lookahead"] + IM2COL_REGISTERS * gemm.a_is_im2col
        # A persistent kernel's launch bounds hold it to this. For the others it is an estimate.
        blocks_per_sm = min(MAX_BLOCKS, fitting_blocks(device, 128 * warpgroups * registers, shared_bytes))
        grid = grid._replace(slots=device.sm_count * blocks_per_sm)
        sizes = stages, shared_bytes, shared_bytes - stages * tile.stage_bytes
        pipeline = Pipeline(*sizes, blocks_per_sm, lookahead=config["lookahead"], is_persistent=is_persistent)
        return Tiling(gemm, device, tile, grid, epilogue, pipeline)

    def launch(self, tiling: Tiling, choices: dict[str, int], params: dict[str, Any]) -> Launch:
        gemm, pipeline, (a, b) = tiling.gemm, tiling.pipeline, views(tiling, rank=3)
        choices |= {"stages": pipeline.stages, "a_im2col": gemm.a_is_im2col, "im2col_rank": max(2, gemm.rank)}
        choices["wide_offsets"] = max([view.span for view in (a, b) if view]) > MAX_NARROW_SPAN
        choices["lookahead"] = pipeline.lookahead
        choices["persistent_blocks"] = pipeline.blocks_per_sm * pipeline.is_persistent
        params |= {"a": _views_param(a)[0], "b": _views_param(b), "operands": operands_param(tiling, a, b)}
        kernel = kernel_of("mma", gemm.problem, tiling.epilogue.is_fused, **choices)
        threads = 128 * tiling.tile.warpgroups * tiling.tile.block_tiles
        blocks = min(tiling.grid.tiles, tiling.grid.slots) if pipeline.is_persistent else tiling.grid.tiles
        return Launch(kernel, (blocks, 1, 1), threads, params, pipeline.shared_bytes)
