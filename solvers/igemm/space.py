"""The configs that are worth trying on a problem. Many more are valid."""

import itertools
from collections.abc import Callable, Iterator, Mapping

from solvers.device import Device
from solvers.igemm.gemm import Gemm, lower, lower_plainly, shared_taps
from solvers.igemm.tiling import ALONE, SHARE_IMAGE, SHARE_MATRIX, TWO_BLOCKS, TWO_TEAMS, Tiling
from solvers.plan import round_up
from solvers.problem import Problem
from solvers.solver import Config

Parameters = Mapping[str, tuple[int, ...]]
MOST_PADDING = 1.35  # of a tile's side or depth, over the least that any choice needs
LEAST_SPLIT_STEPS = 2
# (tile_m, tile_n, warpgroups, and the value of the loop's own parameter)
LIKELY_TILES = {
    "overlap": [
        *((64, tile_n, 1, ALONE) for tile_n in (16, 32, 64, 96, 192)),
        *((64, tile_n, 1, TWO_TEAMS) for tile_n in (128, 256)),
        *((128, tile_n, 1, TWO_TEAMS) for tile_n in (16, 64, 128, 192)),
        *((128, tile_n, 2, ALONE) for tile_n in (64, 96, 128, 192)),
        (256, 32, 2, ALONE),
    ],
    "stages": [
        *((64, tile_n, 1, 4) for tile_n in (16, 32, 64)),
        *((128, tile_n, 1, 3) for tile_n in (16, 32, 64, 96, 128)),
        *((256, tile_n, 2, 3) for tile_n in (64, 96, 128)),
    ],
}


def _snug(sizes: tuple[int, ...], count: int) -> list[int]:
    least = min(round_up(count, size) for size in sizes)
    return [size for size in sizes if round_up(count, size) <= MOST_PADDING * least]


def _depths_bytes(problem: Problem, choices: tuple[int, ...]) -> list[int]:
    if problem.groups > 1:
        # The depth also sets how many groups a bundle has, and a lone group's weights need no packing.
        widths_bytes = [
            channels // problem.groups * problem.element_bytes for channels in (problem.c, problem.k)
        ]
        return list(
            choices if choices[0] in widths_bytes and problem.direction != "bwd-weights" else choices[1:]
        )
    gemm = lower_plainly(problem, choices[-1])
    summed = gemm.plane if gemm.reduces_pixels else max(gemm.image_channels, gemm.image.bundle_channels)
    if gemm.reduces_pixels and not gemm.pads_planes:
        return [choices[-1]]
    return _snug(choices, summed * problem.element_bytes)[-2:]


def _tile_shapes(gemm: Gemm, parameters: Parameters, swapped: int) -> list[tuple[int, int]]:
    pixels = gemm.problem.n * gemm.plane
    counts = gemm.taps * gemm.image_channels if gemm.reduces_pixels else pixels, gemm.matrix_channels
    rows, columns = counts[::-1] if swapped else counts
    column_sizes = parameters["tile_n"] if gemm.has_halo_columns else _snug(parameters["tile_n"], columns)
    # Narrow tiles only pay where there is little work to share out.
    little_work = pixels * gemm.matrix_channels <= 2**20 and not gemm.reduces_pixels
    least_columns = min(max(column_sizes), 32 if little_work else 48 if gemm.has_halo_columns else 64)
    return [(m, n) for m in _snug(parameters["tile_m"], rows) for n in column_sizes if n >= least_columns]


def gemm_of(problem: Problem, config: Config) -> Gemm:
    may_slice = problem.groups > 1 and "stages" not in config and not config["swapped"]
    return lower(
        problem,
        config["depth_bytes"],
        bool(config["shares_taps"]),
        bool(config.get("word_stages")),
        may_slice,
    )


def _forms(problem: Problem, parameters: Parameters) -> Iterator[dict[str, int]]:
    """The ways of lowering a problem, as configs whose other parameters have their first values."""
    first = {name: values[0] for name, values in parameters.items()}
    depths_bytes = _depths_bytes(problem, parameters["depth_bytes"])
    for depth_bytes, shares_taps, swapped in itertools.product(
        depths_bytes, range(min(2, shared_taps(problem))), (0, 1)
    ):
        form = first | {"depth_bytes": depth_bytes, "shares_taps": shares_taps, "swapped": swapped}
        gemm = gemm_of(problem, form)
        # A shallower step is for stages that shared taps or low parts make too large.
        is_crowded = shares_taps or problem.dtype == "fp32" or "stages" in parameters
        if depth_bytes == depths_bytes[-1] or is_crowded or problem.groups > 1 or gemm.image_channels % 64:
            yield form
        if "word_stages" in parameters and gemm.packs and depth_bytes == depths_bytes[-1]:
            word_forms = [form | {"word_stages": stages} for stages in parameters["word_stages"][1:]]
            if len(gemm_of(problem, word_forms[0]).packs) < len(gemm.packs):
                yield from word_forms


def _may_interleave(gemm: Gemm) -> bool:
    return gemm.phases > 1 and not gemm.result_has_rows_of_channels


def base_configs(
    problem: Problem, device: Device, parameters: Parameters, can_load: Callable[[Gemm], bool]
) -> Iterator[tuple[Config, Tiling]]:
    """The tile shapes and loops, with nothing shared or split."""
    loop = "stages" if "stages" in parameters else "overlap"
    for form in _forms(problem, parameters):
        gemm = gemm_of(problem, form)
        shapes = _tile_shapes(gemm, parameters, form["swapped"]) if can_load(gemm) else []
        styles = itertools.product(shapes, (1, 2), parameters[loop], range(1 + _may_interleave(gemm)))
        for (tile_m, tile_n), warpgroups, loop_value, interleave in styles:
            config = form | {"tile_m": tile_m, "tile_n": tile_n, "warpgroups": warpgroups}
            config |= {loop: loop_value, "interleave": interleave}
            if (tiling := Tiling(gemm, device, config)).fits:
                yield config, tiling


def likely_configs(
    problem: Problem, device: Device, parameters: Parameters, can_load: Callable[[Gemm], bool]
) -> Iterator[tuple[Config, Tiling]]:
    """A few dozen configs among which there is nearly always a good one. There may be none."""
    few = {**parameters, "word_stages": (0, 4)} if "word_stages" in parameters else parameters
    loop = "stages" if "stages" in parameters else "overlap"
    for form in _forms(problem, few):
        gemm = gemm_of(problem, form)
        shapes = _tile_shapes(gemm, parameters, form["swapped"]) if can_load(gemm) else []
        for tile_m, tile_n, warpgroups, loop_value in LIKELY_TILES[loop]:
            for fill_percent in (100, 0) if (tile_m, tile_n) in shapes else ():
                config = form | {
                    "tile_m": tile_m,
                    "tile_n": tile_n,
                    "warpgroups": warpgroups,
                    loop: loop_value,
                }
                config |= {"interleave": int(_may_interleave(gemm)), "split_fill_percent": fill_percent}
                if (tiling := Tiling(gemm, device, config)).fits:
                    yield config, tiling
                    if tiling.splits == 1:
                        break


def variants(config: Config, base: Tiling, parameters: Parameters) -> Iterator[tuple[Config, Tiling]]:
    """A base config with each distinct split, and each way of sharing an operand that suits it."""
    sharings: list[Config] = [{}]
    if "sharing" in parameters and base.overlap != TWO_BLOCKS and base.sums >= 48 and base.most_steps >= 4:
        pairs = {SHARE_IMAGE: base.matrix_tiles, SHARE_MATRIX: base.image_tiles}
        sharings += [{"sharing": value} for value, tiles in pairs.items() if tiles % 2 == 0 or tiles > 8]
    for sharing in sharings:
        seen_splits = set()
        for percent in parameters["split_fill_percent"]:
            if percent and base.slots * percent < 200 * base.unsplit_tiles:
                continue
            variant = {**config, **sharing, "split_fill_percent": percent}
            tiling = Tiling(base.gemm, base.device, variant) if percent or sharing else base
            if not tiling.fits or tiling.splits in seen_splits:
                continue
            seen_splits.add(tiling.splits)
            too_short = percent and tiling.most_steps < LEAST_SPLIT_STEPS * tiling.splits
            idle_team = tiling.teams > 1 and tiling.tiles <= tiling.slots
            lone_group = tiling.overlap == ALONE and tiling.groups == 1 and tiling.tiles > 3 * tiling.slots
            if not (too_short or idle_team or (lone_group and not tiling.is_portable)):
                yield variant, tiling
