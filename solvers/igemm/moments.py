"""Adds the result's moments to a plan: partial sums from the epilogue, and a launch that merges them.

A warpgroup's tiles lie a fixed stride apart. If they have the same channels, it carries its sums along to
its last tile in an image. Where the epilogue cannot sum, a norm's first pass reads the result.
"""

import math
from dataclasses import replace
from typing import Any

from solvers.igemm.tiling import MULTICAST_B, Tiling
from solvers.norms.launches import PAIR_BYTES, merge_launch, partials_params, passes_launch
from solvers.norms.solver import SplitNorm
from solvers.ops.norm import Norm
from solvers.plan import Kernel, Launch, Plan, Pointer, round_up


def _sums_in_epilogue(tiling: Tiling) -> bool:
    """It needs chunks of 64 pixels in 16 bits, and no tile may span two images that are kept apart."""
    gemm, _, tile, grid, epilogue, _ = tiling
    straddles = gemm.problem.moments == "image" and grid.plane % tile.a.extent
    is_narrow = tile.swapped and tile.n <= 32
    is_plain = gemm.problem.element_bytes == 2 and gemm.problem.groups == grid.all_splits == 1
    return is_plain and not (epilogue.a_is_inner or straddles or is_narrow)


def _summing(launch: Launch, tiling: Tiling, images: int, sums: Pointer) -> tuple[Launch, dict[str, Any]]:
    """With its `MomentPartials` (output.cuh)."""
    gemm, _, tile, grid, _, pipeline = tiling
    cluster_a_tiles = 1 + (grid.multicast == MULTICAST_B)
    image_tiles = grid.plane // tile.a.extent if images > 1 else grid.a_tiles * cluster_a_tiles
    stride, changes_channels = divmod(launch.grid[0] * (1 + pipeline.pingpong), grid.tiles // grid.a_tiles)
    stride_tiles = image_tiles if changes_channels else min(image_tiles, stride * cluster_a_tiles)
    splits = stride_tiles * (1 if tile.swapped else tile.warpgroups)
    counts = Pointer("workspace", sums.offset_bytes + PAIR_BYTES * images * gemm.problem.k * splits)
    moments = {"sums": sums, "counts": counts, "splits": splits, "images": images}
    moments |= {"image_tiles": image_tiles, "stride_tiles": stride_tiles}
    kernel = Kernel.of(launch.kernel.source, **dict(launch.kernel.constants), epilogue_moments=1)
    params = {**launch.params, "output": {**launch.params["output"], "moments": moments}}
    return replace(launch, kernel=kernel, params=params), moments


def with_moments(plan: Plan, tiling: Tiling) -> Plan:
    conv, steps, counts = tiling.gemm.problem, list[Any](plan.steps), None
    shared: dict[str, Any] = {
        name: getattr(conv, name) for name in ("dtype", "channels_last", "alignment_bytes")
    }
    kind, images = ("group", conv.n) if conv.moments == "image" else ("batch", 1)
    norm = Norm(**shared, kind=kind, n=conv.n, c=conv.k, groups=conv.k, pixels=math.prod(conv.output))
    sums = Pointer("workspace", round_up(plan.workspace_bytes, 256))
    if _sums_in_epilogue(tiling):
        steps[-1], written = _summing(steps[-1], tiling, images, sums)
        splits, counts = written["splits"], written["counts"]
        partials = dict.fromkeys(("lanes", "even_rows", "last_rows", "row_values"))
        partials |= {"sums": sums, "splits": splits, "images": images, "image_stride": conv.k * splits}
    else:
        passes = SplitNorm().tiling(norm, tiling.device, SplitNorm().default_config(norm, tiling.device))
        splits, partials = passes.splits, partials_params(passes, sums)
        launch = passes_launch(passes, partials, first=True, second=False)
        steps.append(
            replace(
                launch,
                params={**launch.params, **dict.fromkeys((*norm.results, "momentum")), "x": Pointer("y")},
            )
        )
    steps.append(merge_launch(norm, partials, Pointer("moments"), counts))
    return Plan(tuple(steps), sums.offset_bytes + (PAIR_BYTES * images * conv.k + 4) * splits)
