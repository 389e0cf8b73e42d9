"""Where the main loop stores its tiles: in the result, or in the workspace for a second pass."""

import math
from dataclasses import dataclass
from typing import Any

from solvers.igemm.stems import Fold
from solvers.igemm.tensors import Digit, vector_width
from solvers.igemm.tiling import Tiling
from solvers.igemm.walks import Phase
from solvers.plan import Pointer, ceil_div, epilogue_params, round_up


@dataclass(frozen=True)
class Target:
    """Strides are in elements. The image's digits run fastest first, each as (radix, limit, stride)."""

    pointer: Pointer
    image_digits: tuple[tuple[int, int, int], ...]
    image_span: int  # of all digits but the last, with a plane's padding
    matrix_stride: int
    bundle_stride: int
    split_stride: int
    phases: tuple[dict[Phase, int], ...]  # along each axis, those that run and where they start
    workspace_elements: int = 0


def target_of(tiling: Tiling) -> Target:
    if tiling.gemm.reduces_pixels:
        return _folded_target(tiling, tiling.gemm.fold) if tiling.gemm.fold else _weights_target(tiling)
    return _phases_target(tiling) if tiling.interleaves else _pixels_target(tiling)


def _scratch(tiling: Tiling) -> Pointer:
    return Pointer("workspace", tiling.gemm.packed_bytes)


def _pixel_digits(tiling: Tiling, strides: list[int], image_stride: int) -> tuple[tuple[int, int, int], ...]:
    gemm = tiling.gemm
    axes = zip(gemm.grid, (walk.positions for walk in gemm.walks), strides, strict=True)
    return (*reversed(list(axes)), (gemm.problem.n, gemm.problem.n, image_stride))


def _pixels_target(tiling: Tiling) -> Target:
    """y or dx, or one copy of it for each split."""
    gemm, problem = tiling.gemm, tiling.gemm.problem
    image_stride, channel_stride, *strides = problem.strides(problem.result)
    axes = list(zip(gemm.walks, strides, strict=True))
    split_stride = round_up(problem.elements(problem.result), 4)
    return Target(
        pointer=_scratch(tiling) if tiling.needs_reduction else Pointer(problem.result),
        image_digits=_pixel_digits(tiling, [walk.spread * stride for walk, stride in axes], image_stride),
        image_span=tiling.plane,
        matrix_stride=channel_stride,
        bundle_stride=gemm.matrix_channels * channel_stride,
        split_stride=split_stride,
        phases=tuple({phase: phase.residue * stride for phase in walk.phases} for walk, stride in axes),
        workspace_elements=tiling.splits * split_stride if tiling.needs_reduction else 0,
    )


def _phases_target(tiling: Tiling) -> Target:
    """Dense planes for each phase that has taps."""
    gemm, problem = tiling.gemm, tiling.gemm.problem
    depth, height, width = (walk.positions for walk in gemm.walks)
    plane = round_up(depth * height * width, 8)
    phases, elements = [], problem.n * problem.c * plane
    for walk in gemm.walks:
        # Every phase is stored at the first one's size, so that rows stay whole vectors.
        phases.append({phase: index * elements for index, phase in enumerate(walk.busy_phases)})
        elements *= len(walk.busy_phases)
    return Target(
        pointer=_scratch(tiling),
        image_digits=_pixel_digits(tiling, [height * width, width, 1], problem.c * plane),
        image_span=tiling.plane,
        matrix_stride=plane,
        bundle_stride=gemm.matrix_channels * plane,
        split_stride=0,
        phases=tuple(phases),
        workspace_elements=elements,
    )


def _weights_target(tiling: Tiling) -> Target:
    """(split, k, tap, channel of the group), which is dw itself where nothing is split or rearranged."""
    gemm, channels = tiling.gemm, tiling.gemm.image_channels
    is_padded = tiling.needs_reduction and gemm.bundle_groups == 1
    pitch = round_up(channels, 4) if is_padded else channels // gemm.bundle_groups
    slab = tiling.image_slab if gemm.width_taps > 1 else tiling.tap_channels
    slabs, tap_rows = tiling.tap_channels // slab, gemm.taps // gemm.width_taps
    split_stride = gemm.problem.k * gemm.taps * pitch
    return Target(
        pointer=_scratch(tiling) if tiling.needs_reduction else Pointer("w"),
        image_digits=(
            (slab, min(slab, max(pitch, channels)), 1),
            (gemm.width_taps, gemm.width_taps, pitch),
            (slabs, slabs, slab),
            (tap_rows, tap_rows, gemm.width_taps * pitch),
        ),
        image_span=gemm.width_taps * tiling.tap_channels,
        matrix_stride=gemm.taps * pitch,
        bundle_stride=gemm.matrix_channels * gemm.taps * pitch,
        split_stride=split_stride,
        phases=(),
        workspace_elements=tiling.splits * split_stride if tiling.needs_reduction else 0,
    )


def _folded_target(tiling: Tiling, fold: Fold) -> Target:
    """(split, k, width, depth, height, channel), where the height runs on from one stack to the next."""
    problem, taps = tiling.gemm.problem, tiling.gemm.taps
    stack, width = fold.lines * problem.c, problem.filter[2]
    split_stride = round_up(problem.k * width * taps * stack, 4)
    return Target(
        pointer=_scratch(tiling),
        image_digits=(
            (fold.pitch, stack, 1),
            (1, 1, 0),
            (ceil_div(tiling.tap_channels, fold.pitch), width, taps * stack),
            (taps, taps, stack),
        ),
        image_span=tiling.tap_channels,
        matrix_stride=width * taps * stack,
        bundle_stride=0,
        split_stride=split_stride,
        phases=(),
        workspace_elements=tiling.splits * split_stride,
    )


def weights_digits(tiling: Tiling, target: Target) -> list[Digit]:
    """Where the elements of dw, in the order of its memory, are in one split of the target."""
    gemm, problem = tiling.gemm, tiling.gemm.problem
    channels, (depth, height, width) = (problem.c // problem.groups, 1), problem.filter
    taps = [(problem.taps, target.matrix_stride // gemm.taps)]
    if gemm.fold:
        layer = target.matrix_stride // width // depth
        taps = [(width, depth * layer), (height, problem.c), (depth, layer)]
    return [
        *([channels, *taps] if problem.channels_last else [*taps, channels]),
        (problem.k, target.matrix_stride),
    ]


def store_vector(tiling: Tiling, target: Target) -> int:
    """How many neighbours along the contiguous side are always inside together, and aligned."""
    gemm = tiling.gemm
    alignment_bytes = 16 if target.workspace_elements else gemm.problem.alignment_bytes
    widest = math.gcd(
        max(1, alignment_bytes // tiling.stored_bytes),
        *(offset for axis in target.phases for offset in axis.values()),
    )
    image = [(limit, stride) for _, limit, stride in target.image_digits]
    matrix = [(gemm.matrix_channels, target.matrix_stride)]
    inner, outer = (image, matrix) if tiling.image_is_inner else (matrix, image)
    outer += [(gemm.bundles, target.bundle_stride), (tiling.splits, target.split_stride)]
    widest = math.gcd(widest, *(stride for count, stride in outer if count > 1))
    if gemm.reduces_pixels and gemm.bundle_groups > 1:
        widest = math.gcd(widest, gemm.image_channels // gemm.bundle_groups)
    if tiling.image_is_inner:
        if gemm.phases > 1 and not tiling.interleaves:
            # Phases may differ in size, so a vector stays within a row, and that must be dense.
            width = gemm.walks[2]
            widest = math.gcd(widest, width.positions if width.spread == 1 else 1)
        # Nor may one run into the padding of a row or a plane.
        (radix, limit, _), *slower = target.image_digits
        if radix != limit:
            widest = math.gcd(widest, radix, limit)
        unpadded_span = radix * math.prod(radix for radix, _, _ in slower[:-1])
        if target.image_span != unpadded_span:
            widest = math.gcd(widest, target.image_span, unpadded_span)
    return vector_width(inner, widest)


def target_param(tiling: Tiling, target: Target) -> dict[str, Any]:
    """The `Target` of target.cuh."""
    radices, limits, strides = zip(*reversed(target.image_digits), strict=True)
    return {
        "result": target.pointer,
        "epilogue": epilogue_params(tiling.gemm.problem) if tiling.is_fused else None,
        "span": target.image_span,
        "radix_1": radices[2],
        "radix_2": radices[3],
        "top_limit": limits[0],
        "limits": limits[1:],
        "b_channels": tiling.gemm.matrix_channels,
        "top_stride": strides[0],
        "strides": strides[1:],
        "b_stride": target.matrix_stride,
        "a_group": tiling.gemm.image_channels // tiling.gemm.bundle_groups,
        "b_group": tiling.gemm.matrix_channels // tiling.gemm.bundle_groups,
    }
