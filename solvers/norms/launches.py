"""The launches of the kernels that share a `Tiling` and its partial sums."""

from pathlib import Path
from typing import Any

from solvers.dtypes import ELEMENT_BYTES, TYPES
from solvers.norms.tiling import Tiling, View
from solvers.ops.conv import ACTIVATIONS
from solvers.ops.norm import Norm
from solvers.plan import Kernel, Launch, Pointer, Scalar, ceil_div, round_up

_PASSES = Path(__file__).with_name("norm_passes.cu")
_BIAS = Path(__file__).with_name("bias_gradient.cu")
_MERGE = Path(__file__).with_name("norm_merge.cu")
PAIR_BYTES = 8  # a SumPair
_WARP_SUMS_BYTES = 32 * 12
_MERGE_THREADS = 256
_PREFETCHED_STEPS = 4
_RUNNING = ("running_mean", "running_variance")
_SAME_NAMES = ("x", "dy", "dx", "weight", "bias", "affine", "shift", "mean", "inverse_deviation", *_RUNNING)


def needs_sums(problem: Norm) -> bool:
    """The first pass also writes dresidual."""
    return problem.training or problem.parameter_gradients or "dresidual" in problem.results


def pointer_to(problem: Norm, *names: str) -> Pointer | None:
    """To the first of these operands that the problem has."""
    return next((Pointer(name) for name in names if name in problem.operands), None)


def _type_macros(problem: Norm) -> dict[str, int]:
    return {"dtype": TYPES[problem.dtype].code, "parameter_dtype": TYPES[problem.parameter_dtype].code}


def elementwise_macros(problem: Norm) -> dict[str, int]:
    activation = (None, *ACTIVATIONS).index(problem.activation)
    return _type_macros(problem) | {"out_dtype": TYPES[problem.result_dtype].code, "activation": activation}


def _view_macros(view: View) -> dict[str, int]:
    return {
        "backward": view.problem.direction == "bwd",
        "by_rows": view.by_rows,
        "spans_planes": view.by_rows and view.plane > 1,
        "grouped": view.group_channels > 1,
        "vector": view.vector,
    }


def _passes_kernel(view: View) -> Kernel:
    problem = view.problem
    return Kernel.of(
        _PASSES,
        **elementwise_macros(problem),
        statistics_dtype=TYPES[problem.statistics_dtype].code,
        residual=problem.residual,
        **_view_macros(view),
    )


def partials_bytes(tiling: Tiling) -> int:
    return tiling.view.images * tiling.view.problem.c * tiling.splits * PAIR_BYTES


def partials_params(tiling: Tiling, sums: Pointer | None) -> dict[str, Any]:
    """The `Partials` of sums.cuh, as a first pass with this tiling leaves them."""
    view = tiling.view
    rounds, last_rows = divmod(view.rows, tiling.splits * tiling.lanes)
    return {
        "sums": sums,
        "image_stride": view.problem.c * tiling.splits,
        "splits": tiling.splits,
        "images": view.images,
        "lanes": tiling.lanes,
        "even_rows": rounds * tiling.lanes,
        "last_rows": last_rows,
        "row_values": view.row_values,
    }


def held_step_bytes(tiling: Tiling) -> tuple[int, int]:
    """The shared memory that holds one step of a block's x, and of its dy."""
    problem, elements = tiling.view.problem, tiling.threads * tiling.view.vector
    dy_bytes = ELEMENT_BYTES[problem.result_dtype] if problem.direction == "bwd" else 0
    return elements * problem.element_bytes, elements * dy_bytes


def _lane_pitch(tiling: Tiling) -> int:
    """Half a warp stores 16 pairs at once. This pitch spreads neighbouring columns over the banks."""
    if not tiling.view.by_rows:
        return tiling.lanes
    stagger = ceil_div(16, tiling.columns)
    return tiling.lanes + (stagger - tiling.lanes) % (2 * stagger)


def _merging_bytes(tiling: Tiling) -> int:
    """What `merge_lanes` takes from the start of shared memory."""
    slots = tiling.view.vector if tiling.view.by_rows else 1
    return _WARP_SUMS_BYTES + slots * tiling.columns * _lane_pitch(tiling) * PAIR_BYTES


def shared_layout(tiling: Tiling, held_steps: int = 0) -> tuple[dict[str, int], int]:
    """Where each array starts in shared memory, and where the last one ends."""
    x_bytes, dy_bytes = held_step_bytes(tiling)
    sizes_bytes = {
        "channel_sums_at": tiling.tile_channels * PAIR_BYTES,
        "group_terms_at": (tiling.tile_channels + tiling.tile_channels // 8) * PAIR_BYTES,
        "held_x_at": held_steps * x_bytes,
        "held_dy_at": held_steps * dy_bytes,
    }
    starts, end = {}, _merging_bytes(tiling)
    for name, size_bytes in sizes_bytes.items():
        starts[name], end = end, round_up(end + size_bytes, 128)
    return starts, end


def passes_launch(
    tiling: Tiling, partials: dict[str, Any], *, first: bool, second: bool, held_steps: int = 0
) -> Launch:
    """The first pass, the second, or both."""
    view, problem = tiling.view, tiling.view.problem
    starts, shared_bytes = shared_layout(tiling, held_steps)
    is_forward = problem.direction == "fwd"
    sees_all_images = not first or view.images == 1
    params = {
        "tiling": tiling.params(),
        "partials": partials,
        **{name: pointer_to(problem, name) for name in _SAME_NAMES},
        "z_weight": pointer_to(problem, "weight"),
        "residual": pointer_to(problem, "residual") if is_forward else pointer_to(problem, "residual", "y"),
        "y": pointer_to(problem, "y" if is_forward else "dresidual"),
        **{name: pointer_to(problem, name) if sees_all_images else None for name in ("dweight", "dbias")},
        **{name: Scalar(name) for name in ("epsilon", "momentum", "negative_slope")},
        "inverse_count": 1 / problem.count,
        "inverse_count_less_one": 1 / max(problem.count - 1, 1),
        "training": problem.training,
        "runs_first_pass": first,
        "runs_second_pass": second,
        "groups": problem.groups,
        "gradient_channels": ceil_div(tiling.tile_channels, view.images * tiling.splits),
        "prefetched_steps": _PREFETCHED_STEPS if first or not partials["sums"] else 0,
        "held_steps": held_steps,
        "lane_pitch": _lane_pitch(tiling),
        **starts,
    }
    if problem.training and not second:
        params |= dict.fromkeys(_RUNNING)
    if "affine" in problem.inputs:
        second_row = Pointer("affine", problem.size_bytes("affine") // 2)
        params |= {"z_weight": Pointer("affine"), "bias": second_row}
    return Launch(_passes_kernel(view), (tiling.blocks, 1, 1), tiling.threads, params, shared_bytes)


def bias_launch(tiling: Tiling, partials: dict[str, Any]) -> Launch:
    kernel = Kernel.of(_BIAS, **_type_macros(tiling.view.problem), **_view_macros(tiling.view))
    params = {
        "tiling": tiling.params(),
        "partials": partials,
        "dy": Pointer("dy"),
        "dbias": Pointer("dbias"),
        "lane_pitch": _lane_pitch(tiling),
    }
    return Launch(kernel, (tiling.blocks, 1, 1), tiling.threads, params, _merging_bytes(tiling))


def merge_launch(problem: Norm, partials: dict[str, Any], merged: Pointer | None = None) -> Launch:
    """Adds up the splits into `merged`, or else the splits and the images into dweight and dbias."""
    images, terms = partials["images"], partials["splits"]
    if not merged:
        images, terms = 1, images * terms
    tile_channels = max(1, _MERGE_THREADS >> (ceil_div(terms, 4) - 1).bit_length())  # four terms to a thread
    tiles = ceil_div(problem.c, tile_channels)
    params = {
        "partials": partials,
        "merged": merged,
        **{name: None if merged else pointer_to(problem, name) for name in ("dweight", "dbias")},
        "tiles": tiles,
        "channels": problem.c,
        "tile_channels": tile_channels,
    }
    kernel = Kernel.of(_MERGE, **_type_macros(problem), backward=problem.direction == "bwd")
    return Launch(kernel, (tiles * images, 1, 1), _MERGE_THREADS, params, _WARP_SUMS_BYTES)
