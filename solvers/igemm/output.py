"""Where the main loop stores its tiles: in the result, or in the workspace for a second pass."""

import math
from typing import Any, NamedTuple

from solvers.igemm.axes import Phase
from solvers.igemm.epilogue import PHASE_VECTOR
from solvers.igemm.patches import scatter_param, store_run
from solvers.igemm.stems import Fold
from solvers.igemm.tensors import ACCESS_BYTES, Mode, vector_width
from solvers.igemm.tiling import Tiling
from solvers.plan import Pointer, ceil_div, epilogue_params, round_up

Digits = tuple[tuple[int, int, int], ...]  # fastest first, each as (radix, limit, stride)


class Output(NamedTuple):
    """Strides are in elements. An index of A whose digit is past its limit is padding, and is not stored."""

    a_digits: Digits
    a_span: int  # of all digits but the last, with a plane's padding
    b_stride: int
    split_stride: int
    phases: tuple[dict[Phase, int], ...] = ()  # along each axis, those that run and where they start


def output_of(tiling: Tiling) -> Output:
    if tiling.gemm.is_wgrad:
        return _folded_output(tiling, tiling.gemm.fold) if tiling.gemm.fold else _weights_output(tiling)
    return _phases_output(tiling) if tiling.epilogue.interleaves else _pixels_output(tiling)


def output_pointer(tiling: Tiling) -> Pointer:
    scratch = Pointer("workspace", tiling.gemm.packed_bytes)
    return scratch if tiling.epilogue.has_second_pass else Pointer(tiling.gemm.problem.result)


def _pixel_digits(tiling: Tiling, strides: list[int], image_stride: int) -> Digits:
    gemm, images = tiling.gemm, tiling.gemm.problem.n
    digits = [(gemm.positions[i], gemm.axes[i].positions, strides[i]) for i in (2, 1, 0)]
    return (*digits, (images, images, image_stride))


def _pixels_output(tiling: Tiling) -> Output:
    """y or dx, or one copy of it for each split."""
    gemm = tiling.gemm
    image_stride, channel_stride, *strides = gemm.problem.strides(gemm.problem.result)
    axes = list(zip(gemm.axes, strides, strict=True))
    steps = gemm.problem.stride if gemm.patch else [axis.phase_stride for axis in gemm.axes]
    digits = _pixel_digits(tiling, [steps[i] * strides[i] for i in range(3)], image_stride)
    phases = tuple([{phase: phase.residue * stride for phase in axis.phases} for axis, stride in axes])
    return Output(digits, tiling.grid.plane, channel_stride, round_up(gemm.result_elements, 4), phases)


def _phases_output(tiling: Tiling) -> Output:
    """Dense planes for each phase that has taps."""
    gemm, problem = tiling.gemm, tiling.gemm.problem
    depth, height, width = [axis.positions for axis in gemm.axes]
    plane = round_up(depth * height * width, PHASE_VECTOR)
    phases, elements = [], problem.n * problem.c * plane
    for axis in gemm.axes:
        # Every phase is stored at the first one's size, so that rows stay whole vectors.
        phases.append({phase: index * elements for index, phase in enumerate(axis.busy_phases)})
        elements *= len(axis.busy_phases)
    digits = _pixel_digits(tiling, [height * width, width, 1], problem.c * plane)
    return Output(digits, tiling.grid.plane, plane, elements, tuple(phases))


def _weights_output(tiling: Tiling) -> Output:
    """(split, k, tap, channel of the group), which is dw itself where nothing is split or rearranged."""
    gemm, channels, tap_channels = tiling.gemm, tiling.gemm.a_channels, tiling.grid.tap_channels
    is_padded = tiling.epilogue.reduces and gemm.merged_groups == 1
    pitch = round_up(channels, 4) if is_padded else channels // gemm.merged_groups
    # Shared taps take turns along A's index, an atom of channels each.
    shared, atom = gemm.shared_taps, tiling.tile.a.atom_width if gemm.shared_taps > 1 else tap_channels
    atoms, rows = tap_channels // atom, gemm.taps // shared
    channel_digit = (atom, min(atom, max(pitch, channels)), 1)
    digits = channel_digit, (shared, shared, pitch), (atoms, atoms, atom), (rows, rows, shared * pitch)
    return Output(digits, shared * tap_channels, gemm.taps * pitch, gemm.problem.k * gemm.taps * pitch)


def _folded_output(tiling: Tiling, fold: Fold) -> Output:
    """(split, k, width, depth, height, channel), where the height runs on from one stack to the next."""
    problem, taps, tap_channels = tiling.gemm.problem, tiling.gemm.taps, tiling.grid.tap_channels
    stack, width = fold.lines * problem.c, problem.filter[2]
    width_digit = (ceil_div(tap_channels, fold.pitch), width, taps * stack)
    digits = (fold.pitch, stack, 1), (1, 1, 0), width_digit, (taps, taps, stack)
    return Output(digits, tap_channels, width * taps * stack, round_up(problem.k * width * taps * stack, 4))


def weights_modes(tiling: Tiling, output: Output) -> list[Mode]:
    """Where the elements of dw, in the order of its memory, are in one split of the output."""
    gemm, problem = tiling.gemm, tiling.gemm.problem
    if gemm.window:
        return [(gemm.window.run, 1), (gemm.window.lines, gemm.window.pitch), (problem.k, output.b_stride)]
    channels, (depth, height, width) = (problem.c // problem.groups, 1), problem.filter
    taps = [(problem.taps, output.b_stride // gemm.taps)]
    if gemm.fold:
        layer = output.b_stride // width // depth
        taps = [(width, depth * layer), (height, problem.c), (depth, layer)]
    modes = [channels, *taps] if problem.channels_last else [*taps, channels]
    return [*modes, (problem.k, output.b_stride)]


def compiled_store_vector(tiling: Tiling, vector: int) -> int:
    """0 where it runs along the pixels, so that it would change with their number."""
    gemm, epilogue = tiling.gemm, tiling.epilogue
    is_scattered = gemm.axes[2].phase_stride > gemm.tile_phases and not epilogue.interleaves and vector == 1
    return 0 if gemm.patch or (epilogue.a_is_inner and not gemm.is_wgrad and not is_scattered) else vector


def _store_vector(tiling: Tiling, output: Output) -> int:
    """How many neighbours along the contiguous side are always inside together, and aligned."""
    gemm, epilogue = tiling.gemm, tiling.epilogue
    alignment_bytes = ACCESS_BYTES if epilogue.has_second_pass else gemm.problem.alignment_bytes
    # The vector must divide all of these.
    multiples = [max(1, alignment_bytes // epilogue.stored_bytes)]
    multiples.append(8 if tiling.tile.n == 16 else 16)  # a chunk has a vector for each of 128 threads
    if gemm.patch:
        return math.gcd(*multiples, store_run(gemm.problem, gemm.patch))
    if gemm.tile_phases > 1:  # whose vectors stay within a line of dx
        return math.gcd(*multiples, gemm.problem.input[2])
    multiples += [offset for axis in output.phases for offset in axis.values()]
    a, b = [(limit, stride) for _, limit, stride in output.a_digits], [(gemm.b_channels, output.b_stride)]
    inner, outer = (a, b) if epilogue.a_is_inner else (b, a)
    outer += [(gemm.gemm_count, gemm.b_channels * output.b_stride), (tiling.grid.splits, output.split_stride)]
    multiples += [stride for count, stride in outer if count > 1]
    if gemm.is_wgrad and gemm.merged_groups > 1:
        multiples.append(gemm.a_channels // gemm.merged_groups)
    if epilogue.a_is_inner:
        if gemm.phases > 1 and not epilogue.interleaves:
            # Phases may differ in size, so a vector stays within a row, and that must be dense.
            multiples.append(gemm.axes[2].positions if gemm.axes[2].phase_stride == 1 else 1)
        # Nor may one run into the padding of a row or a plane.
        (radix, limit, _), (second, lines, _), (third, _, _), _ = output.a_digits
        layer = radix * second
        for padded, true in (radix, limit), (layer, radix * lines), (output.a_span, layer * third):
            multiples += [padded, true] if padded != true else []
    return vector_width(inner, math.gcd(*multiples))


def output_param(tiling: Tiling, output: Output) -> dict[str, Any]:
    """The `Output` of output.cuh."""
    gemm, (radices, limits, strides) = tiling.gemm, zip(*reversed(output.a_digits), strict=True)
    return {
        "result": output_pointer(tiling),
        "epilogue": epilogue_params(gemm.problem) if tiling.epilogue.is_fused else None,
        "span": output.a_span,
        "radix_1": radices[2],
        "radix_2": radices[3],
        "top_limit": limits[0],
        "limits": limits[1:],
        "b_channels": gemm.b_channels,
        "store_vector": _store_vector(tiling, output),
        "odd_positions": gemm.axes[2].phases[-1].positions,
        "top_stride": strides[0],
        "strides": strides[1:],
        "b_stride": output.b_stride,
        "a_group": gemm.a_channels // gemm.merged_groups,
        "b_group": gemm.b_channels // gemm.merged_groups,
        "scatter": gemm.patch and scatter_param(gemm.problem, gemm.patch),
    }
