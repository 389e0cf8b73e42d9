"""What the two main loops have in common: their interface, and most of their launch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from solvers.device import Device
from solvers.igemm.axes import Axes
from solvers.igemm.gathered_b import taps_at_once
from solvers.igemm.gemm import Gemm, lower
from solvers.igemm.output import Output, compiled_store_vector, output_of, output_param
from solvers.igemm.passes import interleave_launch, pack_launch, partials_of, reduce_launch
from solvers.igemm.patches import DEPTH_TO_SPACE
from solvers.igemm.tensors import Tensor, access
from solvers.igemm.tiling import Tiling
from solvers.igemm.v4r1 import PAIRED_PHASES
from solvers.ops.conv import Conv
from solvers.plan import Launch, Plan, activation_code, ceil_div, has_channel_terms
from solvers.problem import MAX_SIZE
from solvers.solver import Config

Parameters = Mapping[str, tuple[int, ...]]
# Records store these names, and docs/solvers.md explains them. `depth_bytes` is the tile's K in bytes.
PARAMETERS = {
    "tile_m": (64, 128, 256),
    "warpgroups": (1, 2),
    "swapped": (0, 1),
    "depth_bytes": (32, 64, 128),
    "shares_taps": (0, 1),
    "split_fill_percent": (0, 25, 50, 100, 200, 300),
    "interleave": (0, 1, PAIRED_PHASES, DEPTH_TO_SPACE),
}


class MainLoop(ABC):
    suffix: ClassVar[str]  # of its solvers' names
    parameters: ClassVar[Parameters]
    skips_zero_blocks: ClassVar[bool] = False  # of a block-diagonal B
    pipelining: ClassVar[str]  # the parameter that says how its loads, MMAs and stores overlap
    # (tile_m, tile_n, warpgroups, and that parameter), among which there is nearly always a good one.
    likely_tiles: ClassVar[list[tuple[int, int, int, int]]]
    likely_fp8_tiles: ClassVar[list[tuple[int, int, int, int]]] = []  # besides those

    @abstractmethod
    def device_refusal(self, device: Device) -> str | None: ...

    def lower(self, problem: Conv, config: Config) -> Gemm:
        return lower(problem, config, self.skips_zero_blocks)

    def load_refusal(self, gemm: Gemm) -> str | None:
        """Why this loop cannot load the operands, whatever the tile."""
        return None

    def cluster_splits(self, tiling: Tiling) -> list[int]:
        """The sizes of cluster that are worth trying as a split of this tiling's K."""
        return []

    @abstractmethod
    def options(self, tiling: Tiling) -> list[Config]:
        """The changes to its own parameters that are worth trying on this tiling."""

    @abstractmethod
    def tiling(self, gemm: Gemm, device: Device, config: Config) -> Tiling:
        """Raises `Misfit` if the config does not fit."""

    @abstractmethod
    def launch(self, tiling: Tiling, choices: dict[str, int], params: dict[str, Any]) -> Launch:
        """Adds its own compile-time choices and arguments to those that both loops have."""

    def plan(self, tiling: Tiling) -> Plan:
        gemm, epilogue, output = tiling.gemm, tiling.epilogue, output_of(tiling)
        steps = [pack_launch(gemm, tiling.device)] if gemm.packs else []
        params = {**_schedule_params(tiling, output), "output": output_param(tiling, output)}
        steps.append(self.launch(tiling, _choices(tiling, params["output"]["store_vector"]), params))
        if not epilogue.has_second_pass:
            return Plan(tuple(steps), gemm.packed_bytes)
        if epilogue.reduces:
            steps.append(reduce_launch(gemm.problem, tiling.device, partials_of(tiling, output)))
        else:
            steps.append(interleave_launch(tiling, output))
        output_bytes = tiling.grid.splits * output.split_stride * epilogue.stored_bytes
        return Plan(tuple(steps), gemm.packed_bytes + output_bytes)


class View:
    """An operand as its loads see it: through im2col along `rank` axes, or with none as a plain tensor."""

    def __init__(self, tiling: Tiling, tensor: Tensor, axes: Axes, rank: int, is_flat: bool):
        gemm, channels = tiling.gemm, (tensor.channels, tensor.channel_stride)
        self.axes, self.rank, images = axes, rank if axes else 0, (tensor.images, tensor.image_stride)
        if axes:
            modes = [channels, *[(tensor.sizes[i], tensor.strides[i]) for i in (2, 1, 0)[:rank]], images]
        else:
            # Flat, the pixels of all images are one axis, so that a box may run on into the next image.
            (pixels,), images = (tensor.batch_modes, (1, 0)) if is_flat else (tensor.pixel_modes, images)
            modes = [pixels, channels, images] if tensor.planar else [channels, pixels, images]
        self.sizes = tuple([size for size, _ in modes])
        # An axis of one has no stride, but TMA wants a valid one.
        self.strides = [stride if size > 1 else access(gemm.problem) for size, stride in modes]
        self.pointers = [tensor.pointer, tensor.low_pointer] if tensor.low_pointer else [tensor.pointer]
        self.im2col = {  # the `Im2col` of loads.cuh
            "plane": MAX_SIZE if is_flat and not axes else tiling.grid.plane,
            "width": gemm.positions[2],
            "height": gemm.positions[1],
            "rank": self.rank,
            "lower": [axis.lower for axis in axes],
            "stride": [axis.stride for axis in axes],
        }

    @property
    def span(self) -> int:
        """The elements from its first to its last."""
        return 1 + sum([(size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True)])


def views(tiling: Tiling, rank: int) -> tuple[View | None, View | None]:
    """Of A and B. An operand that is copied in words or gathered has none."""
    gemm, is_flat = tiling.gemm, not tiling.gemm.pads_planes
    a = None if gemm.a.word_bytes else View(tiling, gemm.a, gemm.axes * gemm.a_is_im2col, rank, is_flat)
    b = (
        None
        if gemm.b.word_bytes or gemm.gathers_b
        else View(tiling, gemm.b, gemm.b_axes, rank, is_flat and gemm.is_wgrad)
    )
    return a, b


def operands_param(tiling: Tiling, a: View | None, b: View | None) -> dict[str, Any]:
    """The `Operands` of loads.cuh."""
    gemm = tiling.gemm
    depth_taps, height_taps, width_taps = [axis.max_taps or 1 for axis in gemm.axes]
    return {
        "a": a and a.im2col,
        "b": b and b.im2col,
        "a_gemm_channels": gemm.a.gemm_channels,
        "b_gemm_channels": gemm.b.gemm_channels,
        "tap_channels": tiling.grid.tap_channels,
        "width_taps": width_taps // gemm.shared_taps,
        "height_taps": height_taps,
        "depth_taps": depth_taps,
        "b_channels": gemm.b_channels,
        "b_gemm_pixels": gemm.b.gemm_pixels,
    }


def _schedule_params(tiling: Tiling, output: Output) -> dict[str, Any]:
    """The `Schedule` and the `Phases` of tile_scheduler.cuh."""
    gemm, grid = tiling.gemm, tiling.grid
    _, height, width = gemm.filter
    axes: list[dict[str, int]] = []
    entries: list[dict[str, int]] = []
    for index, axis in enumerate(gemm.axes):
        starts, stride = output.phases[index] if output.phases else {}, (height * width, width, 1)[index]
        tap_step = axis.tap_step * stride if axis.max_taps > 1 else 0
        together = gemm.tile_phases if index == 2 else 1
        place = {"first_phase": len(entries), "phases": len(starts) // together or 1}
        axes.append({"tap_step": tap_step, "dilation": axis.dilation, **place})
        # The longest phases go first, so that the short ones fill the last wave.
        for phase in starts if together > 1 else sorted(starts, key=lambda phase: -phase.taps):
            taps = phase.taps // (gemm.shared_taps if index == 2 else 1)
            shortfall = 0 if tiling.epilogue.interleaves else axis.positions - phase.positions
            first = {"first_tap": phase.first_tap * stride, "first_offset": phase.first_offset - axis.lower}
            entries.append({**first, "taps": taps, "shortfall": shortfall, "result_offset": starts[phase]})
    schedule = {
        "tiles": grid.tiles,
        "multicast": grid.multicast,
        "has_one_phase": gemm.phases == 1,
        "b_tiles": grid.b_tiles,
        "gemm_count": gemm.gemm_count,
        "band_tiles": ceil_div(grid.a_tiles, grid.bands),
        "axes": axes,
        "bands": grid.bands,
        "splits": grid.all_splits,
        "cluster_splits": grid.cluster_splits,
        "k_blocks": grid.k_blocks,
        "gemm_stride": gemm.b_channels // (gemm.patch.pixels if gemm.patch else 1) * output.b_stride,
        "split_stride": output.split_stride,
    }
    return {"schedule": schedule, "phases": {"entries": entries}}


def _choices(tiling: Tiling, store_vector: int) -> dict[str, int]:
    gemm, _, tile, grid, epilogue, pipeline = tiling
    return {
        "wgrad": gemm.is_wgrad,
        "exact_fp32": tile.b_parts == 2,
        "a_in_registers": tile.a_in_registers,
        "tile_m": tile.m,
        "tile_n": tile.n,
        "swapped": tile.swapped,
        "tile_k_bytes": tile.k_bytes,
        "tile_warpgroups": tile.warpgroups,
        "block_tiles": tile.block_tiles,
        "a_atom_width": tile.a.atom_width,
        "b_atom_width": tile.b.atom_width,
        "shared_taps": gemm.shared_taps,
        "tap_dilation": tile.tap_dilation,
        "diagonal_blocks": gemm.diagonal_blocks,
        "slabs": gemm.slab is not None,
        "gathered_taps": gemm.gathers_b and taps_at_once(gemm.problem),
        "cluster_split": grid.cluster_splits > 1,
        "stores_diagonal": gemm.is_wgrad and gemm.merged_groups > 1,
        "depth_to_space": gemm.patch is not None,
        "stores_across_lines": gemm.patch is not None and not gemm.result_is_channels_last,
        "store_vector": compiled_store_vector(tiling, store_vector),
        "stage_bytes": tile.stage_bytes,
        "fixed_shared_bytes": pipeline.fixed_bytes,
        "tile_phases": gemm.tile_phases,
        "stores_sums": epilogue.stores_sums,
        "bias": epilogue.is_fused and gemm.problem.bias and not has_channel_terms(gemm.problem),
        "residual": epilogue.stages_residual,
        "activation": epilogue.is_fused and activation_code(gemm.problem),
        "column_major": epilogue.a_is_inner != tile.swapped,
        "table_bytes": epilogue.table_bytes,
        "staging_bytes": epilogue.staging_bytes,
    }
