"""The portable main loop, igemm_mma.cu: cp.async and mma.sync, for every GPU from sm_80 on."""

from typing import Any, ClassVar

from solvers.device import Device
from solvers.igemm.epilogue import epilogue_of
from solvers.igemm.gemm import Gemm
from solvers.igemm.main_loop import PARAMETERS, MainLoop, View, operands_param, views
from solvers.igemm.passes import kernel_of
from solvers.igemm.tiles import Misfit, tile_of
from solvers.igemm.tiling import Pipeline, Tiling, grid_of
from solvers.plan import Launch
from solvers.solver import Config

# Half of a thread's 255 registers. Exact fp32 and fp8 keep two sets. With half as many, two blocks fit an SM.
MOST_ACCUMULATORS = 128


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
    }
    likely_tiles: ClassVar = [
        *((64, tile_n, 1, 4) for tile_n in (16, 32, 64)),
        *((128, tile_n, 1, 3) for tile_n in (16, 32, 64, 96, 128)),
        *((256, tile_n, 2, 3) for tile_n in (64, 96, 128)),
    ]

    def device_refusal(self, device: Device) -> str | None:
        return None if device.compute_capability >= 80 else "needs the tensor cores of sm_80 or later"

    def tiling(self, gemm: Gemm, device: Device, config: Config) -> Tiling:
        tile = tile_of(gemm, config)
        sets = 2 if gemm.problem.dtype == "fp8" else tile.b_parts
        if tile.accumulators * sets > MOST_ACCUMULATORS:
            raise Misfit("the accumulators do not fit in registers")
        blocks_per_sm = 2 if 2 * tile.accumulators <= MOST_ACCUMULATORS else 1
        grid = grid_of(gemm, tile, config, device.sm_count * blocks_per_sm)
        epilogue = epilogue_of(gemm, tile, grid.splits, config["interleave"] == 1)
        warpgroups = tile.warpgroups * tile.block_tiles
        # The result is staged over the spent pipeline, unless a residual needs the room sooner.
        parts_bytes = config["stages"] * tile.stage_bytes, warpgroups * epilogue.staging_bytes
        shared_bytes = sum(parts_bytes) if epilogue.stages_residual else max(parts_bytes)
        shared_bytes += warpgroups * epilogue.table_bytes
        if shared_bytes > device.shared_bytes:
            raise Misfit("the stages do not fit in shared memory")
        sizes = config["stages"], shared_bytes, shared_bytes - parts_bytes[0]
        pipeline = Pipeline(*sizes, blocks_per_sm, lookahead=config["lookahead"])
        return Tiling(gemm, device, tile, grid, epilogue, pipeline)

    def launch(self, tiling: Tiling, choices: dict[str, int], params: dict[str, Any]) -> Launch:
        gemm, pipeline, (a, b) = tiling.gemm, tiling.pipeline, views(tiling, rank=3)
        choices |= {"stages": pipeline.stages, "a_im2col": gemm.a_is_im2col, "im2col_rank": max(2, gemm.rank)}
        choices["lookahead"] = pipeline.lookahead
        params |= {"a": _views_param(a)[0], "b": _views_param(b), "operands": operands_param(tiling, a, b)}
        kernel = kernel_of("mma", gemm.problem, tiling.epilogue.is_fused, **choices)
        threads = 128 * tiling.tile.warpgroups * tiling.tile.block_tiles
        return Launch(kernel, (tiling.grid.tiles, 1, 1), threads, params, pipeline.shared_bytes)
