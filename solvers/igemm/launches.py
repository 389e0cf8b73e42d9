"""A tiling as a plan: the main loop's launch, and the passes around it."""

from dataclasses import replace
from typing import Any

from solvers.igemm.gemm import Gemm
from solvers.igemm.packing import piece
from solvers.igemm.passes import interleave_launch, kernel_of, pack_launch, reduce_launch
from solvers.igemm.targets import Target, store_vector, target_of, target_param
from solvers.igemm.tensors import Digit, Tensor
from solvers.igemm.tiling import Tiling
from solvers.igemm.walks import Walk
from solvers.plan import Launch, Plan, TensorMap, epilogue_params
from solvers.problem import MAX_SIZE


def matrix_walks(gemm: Gemm) -> tuple[Walk, ...]:
    return tuple(map(Walk.identity, gemm.matrix.sizes))


def _axes(tiling: Tiling, tensor: Tensor, rank: int, joins_images: bool) -> list[Digit]:
    """A tensor's axes for the loads, from the contiguous one outwards."""
    channels, images = (tensor.channels, tensor.channel_stride), (tensor.images, tensor.image_stride)
    if rank:
        axes = [channels, *list(zip(tensor.sizes, tensor.strides, strict=True))[: -rank - 1 : -1], images]
    else:
        ((plane, stride),) = tensor.pixel_digits
        pixels = (plane, stride)
        if joins_images:
            pixels, images = (plane * tensor.images, stride if plane > 1 else tensor.image_stride), (1, 0)
        axes = [pixels, channels, images] if tensor.planar else [channels, pixels, images]
    # An axis of one has no stride, but TMA wants a valid one.
    return [(size, stride if size > 1 else piece(tiling.gemm.problem)) for size, stride in axes]


def _operand(
    tiling: Tiling, tensor: Tensor, walks: tuple[Walk, ...] | None, joins_images: bool, box: tuple[int, int]
) -> tuple[list[Any], dict[str, Any] | None]:
    """The descriptions of an operand's parts, and its `Walk` of loads.cuh. Only windows have `walks`."""
    if tensor.word_bytes:
        return [None], None
    gemm, element_bytes = tiling.gemm, tiling.gemm.problem.element_bytes
    rank = 0 if walks is None else 3 if tiling.is_portable else gemm.window_rank
    sizes, strides = zip(*_axes(tiling, tensor, rank, joins_images), strict=True)
    pointers = [tensor.pointer, *filter(None, [tensor.low_pointer])]
    walk_param = {
        "plane": MAX_SIZE if joins_images and not rank else tiling.plane,
        "width": gemm.grid[2],
        "height": gemm.grid[1],
        "rank": rank,
        "lower": walks and [walk.lower for walk in walks],
        "stride": walks and [walk.step for walk in walks],
    }
    if tiling.is_portable:
        return [{"start": pointer, "sizes": sizes, "strides": strides} for pointer in pointers], walk_param
    strides_bytes = tuple(stride * element_bytes for stride in strides[1:])
    tensor_map = TensorMap(tensor.pointer, element_bytes, sizes, strides_bytes, box if walks else (*box, 1))
    if walks:
        used = list(zip(walks, gemm.grid, strict=True))[: -rank - 1 : -1]
        tensor_map = replace(
            tensor_map,
            lower_corner=tuple(walk.lower for walk, _ in used),
            upper_corner=tuple(walk.upper(positions) for walk, positions in used),
            pixel_steps=tuple(walk.step for walk, _ in used),
        )
    return [replace(tensor_map, pointer=pointer) for pointer in pointers], walk_param


def _loads(tiling: Tiling) -> dict[str, Any]:
    gemm = tiling.gemm
    (image,), image_walk = _operand(
        tiling,
        gemm.image,
        gemm.walks if gemm.image_is_windowed else None,
        joins_images=not gemm.pads_planes,
        box=(tiling.image_slab or tiling.depth, tiling.image_rows),
    )
    matrix, matrix_walk = _operand(
        tiling,
        gemm.matrix,
        matrix_walks(gemm) if gemm.matrix_is_windowed else None,
        joins_images=gemm.reduces_pixels and not gemm.pads_planes,
        box=(tiling.matrix_slab, tiling.depth)
        if tiling.matrix_slab
        else (tiling.depth // gemm.slices, tiling.matrix_extent),
    )
    depth_taps, height_taps, width_taps = (max(1, walk.most_taps) for walk in gemm.walks)
    operands = {
        "a": image_walk,
        "b": matrix_walk,
        "a_gemm_channels": gemm.image.bundle_channels,
        "b_gemm_channels": gemm.matrix.bundle_channels,
        "tap_channels": tiling.tap_channels if gemm.reduces_pixels else 1,
        "width_taps": width_taps // gemm.width_taps,
        "height_taps": height_taps,
        "depth_taps": depth_taps,
        "b_channels": gemm.matrix_channels,
        "b_gemm_pixels": gemm.matrix.bundle_pixels,
    }
    return {"a": image, "b": matrix, "operands": operands}


def _schedule(tiling: Tiling, target: Target) -> dict[str, Any]:
    gemm = tiling.gemm
    _, height, width = gemm.fold.filter if gemm.fold else gemm.problem.filter
    axes: list[dict[str, int]] = []
    entries: list[dict[str, int]] = []
    for axis, (walk, tap_stride) in enumerate(zip(gemm.walks, (height * width, width, 1), strict=True)):
        starts = target.phases[axis] if target.phases else {}
        axes.append(
            {
                "first_phase": len(entries),
                "tap_step": walk.tap_step * tap_stride if walk.most_taps > 1 else 0,
                "dilation": walk.offset_step,
                "phases": max(1, len(starts)),
            }
        )
        # The longest phases go first, so that the short ones fill the last wave.
        for phase in sorted(starts, key=lambda phase: -phase.taps):
            entries.append(
                {
                    "first_tap": phase.first_tap * tap_stride,
                    "taps": phase.taps // (gemm.width_taps if axis == 2 else 1),
                    "first_offset": phase.first_offset - walk.lower,
                    "shortfall": 0 if tiling.interleaves else walk.positions - phase.positions,
                    "result_offset": starts[phase],
                }
            )
    schedule = {
        "tiles": tiling.tiles,
        "multicast": tiling.sharing,
        "b_tiles": tiling.matrix_tiles,
        "gemm_count": gemm.bundles,
        "band_tiles": tiling.run_tiles,
        "axes": axes,
        "bands": tiling.runs,
        "splits": tiling.splits,
        "k_blocks": tiling.depth_blocks,
        "gemm_stride": target.bundle_stride,
        "split_stride": target.split_stride,
    }
    return {"schedule": schedule, "phases": {"entries": entries}}


def _shared_constants(tiling: Tiling, target: Target) -> dict[str, int]:
    gemm = tiling.gemm
    return {
        "exact_fp32": tiling.parts == 2,
        "wgrad": gemm.reduces_pixels,
        "swap_ab": tiling.swapped,
        "tile_warpgroups": tiling.groups,
        "tile_m": tiling.tile_m,
        "tile_n": tiling.tile_n,
        "diagonal_blocks": gemm.slices,
        "tile_k_bytes": tiling.depth_bytes,
        "a_atom_width": tiling.image_slab,
        "b_atom_width": tiling.matrix_slab,
        "shared_taps": gemm.width_taps,
        "tap_dilation": tiling.tap_rows,
        "stage_bytes": tiling.stage_bytes,
        "stores_sums": tiling.stores_sums,
        "bias": tiling.is_fused and gemm.problem.bias,
        "residual": tiling.stages_residual,
        "activation": tiling.is_fused and epilogue_params(gemm.problem)["activation"],
        "stores_diagonal": gemm.reduces_pixels and gemm.bundle_groups > 1,
        "column_major": tiling.rows_are_inner,
        "store_vector": store_vector(tiling, target),
        "table_bytes": tiling.table_bytes,
        "staging_bytes": tiling.staging_bytes,
        "fixed_shared_bytes": tiling.shared_bytes - tiling.stages * tiling.stage_bytes,
    }


def _portable_launch(tiling: Tiling, constants: dict[str, int], params: dict[str, Any]) -> Launch:
    gemm = tiling.gemm
    kernel = kernel_of(
        "mma",
        gemm.problem,
        **constants,
        stages=tiling.stages,
        a_im2col=gemm.image_is_windowed,
        im2col_rank=max(2, gemm.window_rank),
    )
    return Launch(kernel, (tiling.blocks, 1, 1), 128 * tiling.groups, params, tiling.shared_bytes)


def _planes_param(tiling: Tiling, tensor: Tensor) -> dict[str, Any] | None:
    """The `Planes` of words.cuh. A plane is one line, unless the halo pads each of its rows."""
    if not tensor.word_bytes:
        return None
    has_halo = tiling.gemm.has_halo_columns
    line, padded_line = (tensor.sizes[2], tiling.gemm.grid[2]) if has_halo else (tensor.plane, tiling.plane)
    return {
        "start": tensor.pointer,
        "images": tensor.images,
        "channels": tensor.channels,
        "plane": tensor.plane,
        "line": line,
        "padded_line": padded_line,
        "lines": tensor.plane // line,
    }


def _hopper_launch(tiling: Tiling, constants: dict[str, int], params: dict[str, Any]) -> Launch:
    gemm, slabs = tiling.gemm, (tiling.image_slab > 0, tiling.matrix_slab > 0)
    kernel = kernel_of(
        "wgmma",
        gemm.problem,
        **constants,
        pingpong=tiling.teams > 1,
        wgmma_columns=tiling.tile_n // gemm.slices,
        rows_mn_major=slabs[tiling.swapped],
        columns_mn_major=slabs[not tiling.swapped],
        a_in_words=gemm.image.word_bytes > 0,
        b_in_words=gemm.matrix.word_bytes > 0,
        word_bytes=gemm.word_bytes or 4,
        odd_planes=gemm.has_odd_planes,
    )
    params |= {
        "stages": tiling.stages,
        "a_is_ready": bool(gemm.packs) and not gemm.image.is_packed,
        "b_is_ready": bool(gemm.packs) and not gemm.matrix.is_packed,
        "a_planes": _planes_param(tiling, gemm.image),
        "b_planes": _planes_param(tiling, gemm.matrix),
    }
    grid, threads = (tiling.blocks, 1, 1), 128 * tiling.warpgroups
    return Launch(kernel, grid, threads, params, tiling.shared_bytes, tiling.cluster_blocks)


def plan_of(tiling: Tiling) -> Plan:
    gemm, target = tiling.gemm, target_of(tiling)
    steps = [pack_launch(gemm)] if gemm.packs else []
    params = {**_loads(tiling), **_schedule(tiling, target), "output": target_param(tiling, target)}
    main_launch = _portable_launch if tiling.is_portable else _hopper_launch
    steps.append(main_launch(tiling, _shared_constants(tiling, target), params))
    if tiling.needs_reduction:
        steps.append(reduce_launch(tiling, target))
    elif tiling.interleaves:
        steps.append(interleave_launch(tiling, target))
    return Plan(tuple(steps), gemm.packed_bytes + target.workspace_elements * tiling.stored_bytes)
