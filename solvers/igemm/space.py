"""The configs that are worth trying on a problem. Many more are valid."""

import itertools
from collections.abc import Iterator

from solvers.device import Device
from solvers.igemm.gathered_b import GATHERED, gather_refusal, size_refusal
from solvers.igemm.gemm import Gemm, lower_to_windows, shareable_taps
from solvers.igemm.main_loop import MainLoop, Parameters
from solvers.igemm.packing import MAX_PADDING, is_exact_fp32
from solvers.igemm.patches import DEPTH_TO_SPACE, patch_refusal
from solvers.igemm.slabs import slab_refusal
from solvers.igemm.stems import fold_of
from solvers.igemm.tiles import Misfit
from solvers.igemm.tiling import MIN_SPLIT_STEPS, Tiling
from solvers.igemm.v4r1 import PAIRED_PHASES, has_too_many_phases
from solvers.igemm.windows import window_refusal
from solvers.ops.conv import Conv
from solvers.plan import round_up
from solvers.solver import Config

PATCH_CHANNELS, PATCH_STRIDE = 32, 8  # depth-to-space is tried with fewer channels, or from this stride on
NARROW_CHANNELS = 64


def least_padding(sizes: tuple[int, ...], count: int) -> list[int]:
    """The sizes that pad `count` little more than the best of them."""
    least = min(round_up(count, size) for size in sizes)
    return [size for size in sizes if round_up(count, size) <= MAX_PADDING * least]


def _tile_ks_bytes(gemm: Gemm, choices: tuple[int, ...]) -> list[int]:
    problem = gemm.problem
    if problem.groups > 1 and not gemm.patch:
        # A step's K also sets how many groups are merged, and a lone group's weights need no packing.
        step_channels = choices[0] // problem.element_bytes * problem.groups
        fits_one_group = step_channels in (problem.c, problem.k) and problem.direction != "bwd-weights"
        return list(choices if fits_one_group else choices[1:])
    if gemm.is_wgrad and not gemm.pads_planes:
        return [choices[-1]]
    summed = gemm.plane if gemm.is_wgrad else max(gemm.a_channels, gemm.a.gemm_channels)
    return least_padding(choices, summed * problem.element_bytes)[-2:]


def _tile_shapes(loop: MainLoop, gemm: Gemm, swapped: int) -> list[tuple[int, int]]:
    if loop.load_refusal(gemm):
        return []
    pixels, tile_ns = gemm.problem.n * gemm.plane, loop.parameters["tile_n"]
    counts = gemm.taps * gemm.a_channels if gemm.is_wgrad else pixels, gemm.b_channels
    rows, columns = counts[::-1] if swapped else counts
    column_sizes = tile_ns if gemm.has_halo_columns else least_padding(tile_ns, columns)
    # Narrow tiles only pay where there is little work to share out: 2^20 results give each SM about one tile
    # of 128 x 64. 48 is three shared taps of 16 channels.
    little_work = pixels * gemm.b_channels <= 2**20 and not gemm.is_wgrad
    min_columns = min(max(column_sizes), 32 if little_work else 48 if gemm.has_halo_columns else 64)
    row_sizes = least_padding(loop.parameters["tile_m"], rows)
    return [(m, n) for m in row_sizes for n in column_sizes if n >= min_columns]


def _suits_patches(problem: Conv) -> bool:
    """Whether phases would leave a tile's columns mostly empty, or scatter their pixels in memory."""
    suits = problem.c < PATCH_CHANNELS or problem.stride[2] >= (PATCH_STRIDE if problem.channels_last else 2)
    return has_too_many_phases(problem) or (suits and not patch_refusal(problem))


def _suits_windows(problem: Conv) -> bool:
    """Whether x would be packed, and is not cheaper to read through shared taps."""
    suits = fold_of(problem) or (not problem.channels_last and problem.stride[2] > 1)
    return bool(suits) and not window_refusal(problem)


def _is_narrow(problem: Conv) -> bool:
    """Whether a step has so few products for each row of A that loading A is the limit."""
    return (problem.k if problem.direction == "fwd" else problem.c) <= NARROW_CHANNELS * problem.groups


def _suits_slabs(problem: Conv, axes: int) -> bool:
    """Whether they save the packing, or loads of A that shared taps would not."""
    suits = not problem.channels_last or _is_narrow(problem) or shareable_taps(problem) == 1
    return suits and not (slab_refusal(problem, axes) or has_too_many_phases(problem))


def _suits_gathering(gemm: Gemm) -> bool:
    """Whether it saves packing w, or the stages altogether."""
    is_plain = not (gemm.patch or gemm.window or gather_refusal(gemm.problem))
    return (
        is_plain
        and bool(gemm.b.is_packed or gemm.slab)
        and not size_refusal(gemm.problem, gemm.merged_groups)
    )


def _lowerings(loop: MainLoop, problem: Conv, parameters: Parameters) -> Iterator[tuple[Config, Gemm]]:
    for form, gemm in _lowerings_of_a(loop, problem, parameters):
        yield form, gemm
        if "keeps_b" in parameters and _suits_gathering(gemm):
            gathering = {**form, "keeps_b": GATHERED}
            yield gathering, loop.lower(problem, gathering)


def _lowerings_of_a(loop: MainLoop, problem: Conv, parameters: Parameters) -> Iterator[tuple[Config, Gemm]]:
    """The ways of lowering a problem, each as a config whose other parameters have their first values."""
    first = {name: values[0] for name, values in parameters.items()}
    if not has_too_many_phases(problem):
        yield from _forms(loop, problem, parameters, first)
        if problem.direction == "bwd-data" and loop.lower(problem, first).may_pair_phases:
            yield from _forms(loop, problem, parameters, first | {"interleave": PAIRED_PHASES})
    if _suits_patches(problem):
        yield from _forms(loop, problem, parameters, first | {"interleave": DEPTH_TO_SPACE})
    for axes in parameters.get("slab_axes", ())[1:]:
        if _suits_slabs(problem, axes):
            yield from _forms(loop, problem, {**parameters, "word_stages": ()}, first | {"slab_axes": axes})
    if "windows" in parameters and _suits_windows(problem):
        gemm = lower_to_windows(problem)
        ks_bytes = _tile_ks_bytes(gemm, parameters["depth_bytes"])
        for k_bytes, swapped, stages in itertools.product(ks_bytes, (0, 1), parameters["word_stages"][1:]):
            form = {"windows": 1, "depth_bytes": k_bytes, "swapped": swapped, "word_stages": stages}
            yield first | form, gemm


def _forms(
    loop: MainLoop, problem: Conv, parameters: Parameters, first: dict[str, int]
) -> Iterator[tuple[Config, Gemm]]:
    """Varies the part of a config that comes before the tile: the step, shared taps, the swap and words."""
    widest = loop.lower(problem, first | {"depth_bytes": parameters["depth_bytes"][-1]})
    ks_bytes = _tile_ks_bytes(widest, parameters["depth_bytes"])
    # A slab's taps share A already. More of them to a step only help where a step is short.
    may_share = shareable_taps(problem) > 1 and not widest.patch and (not widest.slab or _is_narrow(problem))
    tap_choices = (0, 1) if may_share else (0,)
    for k_bytes, shares_taps, swapped in itertools.product(ks_bytes, tap_choices, (0, 1)):
        form = first | {"depth_bytes": k_bytes, "shares_taps": shares_taps, "swapped": swapped}
        gemm = loop.lower(problem, form)
        # Shorter steps are tried where shared memory is tight (shared taps, fp32, or the portable loop's
        # fixed number of stages), for groups, and where steps of 64 channels would be padded.
        is_crowded = (shares_taps and not gemm.slab) or is_exact_fp32(problem) or loop.pipelining == "stages"
        if k_bytes == ks_bytes[-1] or is_crowded or problem.groups > 1 or gemm.a_channels % 64:
            yield form, gemm
        for stages in parameters.get("word_stages", ())[1:] if gemm.packs and k_bytes == ks_bytes[-1] else ():
            in_words = {**form, "word_stages": stages}
            if len((unpacked := loop.lower(problem, in_words)).packs) < len(gemm.packs):
                yield in_words, unpacked


def _fitting(loop: MainLoop, gemm: Gemm, device: Device, config: Config) -> Tiling | None:
    try:
        return loop.tiling(gemm, device, config)
    except Misfit:
        return None


def likely_configs(loop: MainLoop, problem: Conv, device: Device) -> Iterator[tuple[Config, Tiling]]:
    """A few dozen configs among which there is nearly always a good one. There may be none."""
    few = {name: (0, 4) if name == "word_stages" else values for name, values in loop.parameters.items()}
    for form, gemm in _lowerings(loop, problem, few):
        shapes = _tile_shapes(loop, gemm, form["swapped"])
        for m, n, warpgroups, style in loop.likely_tiles + loop.likely_fp8_tiles * (problem.dtype == "fp8"):
            for fill_percent in (100, 0) if (m, n) in shapes else ():
                config = {**form, "tile_m": m, "tile_n": n, "warpgroups": warpgroups, loop.pipelining: style}
                config["interleave"] = form["interleave"] or int(gemm.may_interleave)
                config["split_fill_percent"] = fill_percent
                if tiling := _fitting(loop, gemm, device, config):
                    yield config, tiling
                    if tiling.grid.splits == 1:
                        break
                    if not fill_percent:
                        continue
                    for blocks in loop.cluster_splits(tiling)[-2:]:
                        in_cluster = {**config, "split_fill_percent": 0, "cluster_splits": blocks}
                        if tiling := _fitting(loop, gemm, device, in_cluster):
                            yield in_cluster, tiling


def all_configs(loop: MainLoop, problem: Conv, device: Device) -> Iterator[tuple[Config, Tiling]]:
    for form, gemm in _lowerings(loop, problem, loop.parameters):
        shapes, styles = _tile_shapes(loop, gemm, form["swapped"]), loop.parameters[loop.pipelining]
        interleaves = [form["interleave"]] if form["interleave"] else range(1 + gemm.may_interleave)
        for (m, n), warpgroups, style, interleave in itertools.product(shapes, (1, 2), styles, interleaves):
            config = {**form, "tile_m": m, "tile_n": n, "warpgroups": warpgroups}
            config |= {loop.pipelining: style, "interleave": interleave}
            if base := _fitting(loop, gemm, device, config):
                yield from _variants(loop, config, base)


def _leaves_consumers_idle(tiling: Tiling) -> bool:
    """Ping-pong needs a second tile. With one consumer nothing hides the epilogues, which is tolerable for
    up to three tiles."""
    grid, pipeline = tiling.grid, tiling.pipeline
    if pipeline.pingpong:
        return grid.tiles <= grid.slots
    is_lone = pipeline.uses_wgmma and pipeline.blocks_per_sm == tiling.tile.warpgroups == 1
    return is_lone and grid.tiles > 3 * grid.slots


def _variants(loop: MainLoop, config: Config, base: Tiling) -> Iterator[tuple[Config, Tiling]]:
    """A config with each distinct split of K, and each cluster or other option that suits it."""
    grid = base.grid
    for option in ({}, *loop.options(base)):
        seen_splits = set()
        for percent in loop.parameters["split_fill_percent"]:
            if percent and grid.slots * percent // 100 < 2 * grid.tiles // grid.splits:
                continue
            if "cluster_splits" in option and percent and (percent != 100 or not base.gemm.is_wgrad):
                continue  # only backward-weights has sums long enough for both kinds of split
            variant = {**config, **option, "split_fill_percent": percent}
            tiling = _fitting(loop, base.gemm, base.device, variant) if percent or option else base
            if tiling and tiling.grid.splits not in seen_splits:
                seen_splits.add(tiling.grid.splits)
                too_short = percent and grid.max_steps < MIN_SPLIT_STEPS * tiling.grid.all_splits
                if not (too_short or _leaves_consumers_idle(tiling)):
                    yield variant, tiling
