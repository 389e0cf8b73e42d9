"""A convolution lowered to a GEMM between A and B. cuda/config.cuh says which tensors those are.

A grouped layer is several GEMMs. Narrow groups are merged, several to one GEMM with block-diagonal weights.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from solvers.igemm import gathered_b, operands, slabs
from solvers.igemm.axes import Axes, Axis, forward_axes, identity_axis
from solvers.igemm.packing import Packer, PackJob
from solvers.igemm.patches import DEPTH_TO_SPACE, Patch, patch_of, patch_weights
from solvers.igemm.stems import Fold, fold_of, folded_weights, folded_x
from solvers.igemm.tensors import Tensor, access
from solvers.igemm.v4r1 import PAIRED_PHASES, backward_axes, reads_dy_in_vectors
from solvers.igemm.windows import Window, gathered_x, window_of, window_weights
from solvers.ops.conv import Conv
from solvers.plan import round_up
from solvers.solver import Config

MAX_MERGED_GROUPS = 64
MAX_SHARED_TAPS, MAX_HALO_ROWS = 7, 32  # which bound a stage's size
MAX_ROW_PADDING = 1.06  # the work that wider stores are worth, as a factor


class Gemm(NamedTuple):
    problem: Conv
    is_wgrad: bool  # backward-weights, where K runs over pixels
    a: Tensor
    b: Tensor
    axes: Axes
    rank: int  # the axes in use
    a_is_im2col: bool  # gathered through the filter's window, and no plain matrix
    packs: tuple[PackJob, ...]
    packed_bytes: int
    a_channels: int  # of one GEMM, as are B's
    b_channels: int
    result_elements: int
    result_is_channels_last: bool
    word_bytes: int  # of the operands that are copied in words. Of B's, if they differ
    pads_planes: bool  # to whole boxes, as TMA needs for planes in place
    positions: tuple[int, ...]  # that are computed along each axis. Shared taps add a halo to the width
    fold: Fold | None = None
    patch: Patch | None = None
    window: Window | None = None
    slab: slabs.Slab | None = None
    merged_groups: int = 1
    diagonal_blocks: int = 1  # of B's tile, if only they are multiplied
    taps: int = 1  # of all phases
    max_taps: int = 1  # of one
    phases: int = 1
    shared_taps: int = 1  # along the width, that read one load of A
    tile_phases: int = 1  # along the width, that one tile takes and stores together
    gathers_b: bool = False

    @property
    def gemm_count(self) -> int:
        return self.problem.groups // self.merged_groups

    @property
    def filter(self) -> tuple[int, ...]:
        """What is left of it, once a stem is folded or dx is cut into patches."""
        return self.fold.filter if self.fold else self.patch.taps if self.patch else self.problem.filter

    @property
    def plane(self) -> int:
        return math.prod(self.positions)

    @property
    def busy_phases(self) -> int:
        return math.prod([len(axis.busy_phases) for axis in self.axes])

    @property
    def has_halo_columns(self) -> bool:
        """Whether the shared taps are columns of the result. dy then gets zeros in the halo's positions."""
        return self.is_wgrad and self.shared_taps > 1

    @property
    def b_axes(self) -> Axes:
        """Those zeros come from gathering B by im2col too. Otherwise it has no axes."""
        return tuple(map(identity_axis, self.b.sizes)) if self.has_halo_columns and not self.b.planar else ()

    @property
    def transposes_a(self) -> bool:
        return bool(self.slab and self.slab.transposed_pixels)

    @property
    def transposes_b(self) -> bool:
        """Whether a channels-last dy is made K-major as its words are copied."""
        is_channels_last = self.b.channel_stride == 1 and not self.a.planar
        return self.problem.tf32 and self.b.word_bytes > 0 and is_channels_last

    @property
    def has_odd_planes(self) -> bool:
        """Whether planes that are copied in words end within one."""
        return self.word_bytes > 0 and not self.window and self.plane * self.problem.element_bytes % 4 > 0

    @property
    def must_rearrange_weights(self) -> bool:
        """Whether dw is not the GEMM's result as it comes, so that a second pass picks it out."""
        if self.window:
            return self.is_wgrad and self.window.has_gaps
        return self.is_wgrad and (self.fold is not None or not self.result_is_channels_last)

    @property
    def may_interleave(self) -> bool:
        """Whether phases would scatter their stores, so that a second pass may do better."""
        return self.phases > 1 and not self.result_is_channels_last

    @property
    def may_pair_phases(self) -> bool:
        """With empty phases the second pass has little to read, and measures faster."""
        has_pairs = self.axes[2].phase_stride == len(self.axes[2].phases) == 2
        return has_pairs and self.may_interleave and self.busy_phases == self.phases


def shareable_taps(problem: Conv) -> int:
    """How many taps along the width can read one run of pixels, each further along it."""
    taps = problem.filter[2]
    fits = 1 < taps <= MAX_SHARED_TAPS and (taps - 1) * problem.dilation[2] <= MAX_HALO_ROWS
    return taps if fits and problem.stride[2] == 1 and not fold_of(problem) else 1


@lru_cache(maxsize=256)
def _merged_groups(groups: int, a_channels: int, b_channels: int, multiple: int, tile_k: int) -> int:
    def work_per_group(count: int) -> float:
        """A step loads at least 64 rows of A, and an operand with ragged rows must be packed too."""
        ragged = (count * a_channels % multiple > 0) + (count * b_channels % multiple > 0)
        work = round_up(count * a_channels, tile_k) * (64 + round_up(count * b_channels, 16))
        return work * (1 + ragged) / count

    counts = range(1, min(groups, MAX_MERGED_GROUPS) + 1)
    return min((count for count in counts if groups % count == 0), key=work_per_group)


def _diagonal_blocks(problem: Conv, tile_k: int) -> int:
    """Groups as narrow as one or two MMAs (16 along K) need no zeros between them: each MMA adds to its own
    channels. A keeps its wide rows, which is what TMA is quick at."""
    width = problem.c // problem.groups
    is_square = problem.c == problem.k and problem.c % tile_k == 0 and tile_k % width == 0
    has_taps = problem.taps > 1 and problem.direction != "bwd-weights"
    return max(1, tile_k // max(width, 16)) if is_square and has_taps and problem.element_bytes == 2 else 1


def _with_halo(axis: Axis) -> int:
    """What the last positions read past a row's end may be the next row's padding."""
    length = axis.positions + axis.reach
    return min(length, max(axis.positions, axis.size - axis.lower, length - max(0, -axis.lower)))


def _halo_positions(problem: Conv, axes: Axes, word: int) -> tuple[int, ...]:
    """The positions once each row has its halo, in whole words. Those past the true ones are dropped."""
    axis, width = axes[2], _with_halo(axes[2])
    if problem.direction != "bwd-weights" and not problem.channels_last:
        # Channels first is stored in vectors that may not cross a row's end.
        wider = (round_up(width, vector) for vector in (8, 4, 2) if axis.positions % vector == 0)
        width = next((padded for padded in wider if padded <= MAX_ROW_PADDING * width), width)
    return axes[0].positions, axes[1].positions, round_up(width, max(1, word))


def _a_in_place(problem: Conv, gemm_count: int) -> tuple[Tensor, Axes, bool]:
    """A, its axes, and whether they allow reading it as planes."""
    if problem.direction == "bwd-data":
        return Tensor.of(problem, "y", gemm_count), backward_axes(problem), reads_dy_in_vectors(problem)
    x, axes = Tensor.of(problem, "x", gemm_count), list(forward_axes(problem))
    for index, axis in enumerate(axes):
        is_pointwise = axis.lower == axis.reach == 0 and (axis.positions - 1) * axis.stride < axis.size
        if is_pointwise and not axis.is_identity:  # the view leaves out the pixels that the stride skips
            sizes, strides = list(x.sizes), list(x.strides)
            sizes[index], strides[index] = axis.positions, strides[index] * axis.stride
            x = x._replace(sizes=tuple(sizes), strides=tuple(strides))
            axes[index] = identity_axis(axis.positions)
    return x, tuple(axes), all([axis.is_identity for axis in axes])


def _gemm(packer: Packer, a: Tensor, b: Tensor, axes: Axes, **particular: Any) -> Gemm:
    """Adds what follows from the operands and the axes, however they were lowered."""
    problem, (depth, height, width) = packer.problem, axes
    is_wgrad = problem.direction == "bwd-weights"
    is_plain = a.planar or (all([axis.is_identity for axis in axes]) and len(a.batch_modes) == 1)
    unused = [axis.size == 1 and axis.is_identity for axis in (depth, height)]
    has_planes = a.planar or (is_wgrad and b.planar and not b.is_packed)
    return Gemm(
        problem=problem,
        is_wgrad=is_wgrad,
        a=a,
        b=b,
        axes=axes,
        rank=1 if all(unused) else 2 if unused[0] else 3,
        a_is_im2col=not is_plain,
        packs=tuple(packer.jobs),
        packed_bytes=packer.size_bytes,
        taps=depth.taps * height.taps * width.taps,
        max_taps=depth.max_taps * height.max_taps * width.max_taps,
        phases=len(depth.phases) * len(height.phases) * len(width.phases),
        result_elements=problem.elements(problem.result),
        result_is_channels_last=problem.strides(problem.result)[1] == 1,
        word_bytes=b.word_bytes or a.word_bytes,
        pads_planes=has_planes and not (b.word_bytes or (a.planar and a.word_bytes)),
        positions=particular.pop("positions", None) or (depth.positions, height.positions, width.positions),
        **particular,
    )


@lru_cache(maxsize=16)
def lower_to_windows(problem: Conv) -> Gemm:
    """A layer with one tap, whose channels are a window's elements."""
    window, packer, dy = window_of(problem), Packer(problem), Tensor.of(problem, "y", 1)
    if problem.direction == "bwd-weights":
        _, dy_words = operands.words_bytes(problem, None, dy, has_halo=False)
        b = operands.gradient(packer, dy, True, 0 if operands.planes_in_place(problem, dy) else dy_words)
    else:
        b = window_weights(packer, window)
    a, axes = gathered_x(problem, window), tuple(map(identity_axis, problem.output))
    return _gemm(packer, a, b, axes, window=window, a_channels=window.channels, b_channels=problem.k)


@lru_cache(maxsize=16)
def lower_to_patches(problem: Conv, in_words: bool = False) -> Gemm:
    """A layer with stride 1, whose result's channels are a patch's pixels and channels together."""
    patch, packer, dy = patch_of(problem), Packer(problem), Tensor.of(problem, "y", problem.groups)
    may_be_planar = all([axis.is_identity for axis in patch.axes])
    dy_words, _ = operands.words_bytes(problem, dy if may_be_planar and in_words else None, None, False)
    a, b = operands.activation(packer, dy, may_be_planar, dy_words), patch_weights(packer, patch)
    columns = problem.c // problem.groups * patch.pixels
    return _gemm(packer, a, b, patch.axes, patch=patch, a_channels=dy.gemm_channels, b_channels=columns)


@lru_cache(maxsize=16)
def _lower_stem(problem: Conv, fold: Fold, in_words: bool) -> Gemm:
    packer, (x, axes, _), dy = Packer(problem), _a_in_place(problem, 1), Tensor.of(problem, "y", 1)
    a, axes = folded_x(packer, x, axes, fold)
    if problem.direction == "bwd-weights":
        b = operands.gradient(packer, dy, True, in_words * operands.words_bytes(problem, None, dy, False)[1])
    else:
        b = folded_weights(packer, fold)
    return _gemm(packer, a, b, axes, fold=fold, a_channels=fold.channels, b_channels=problem.k)


@lru_cache(maxsize=64)
def _lower_gradient(problem: Conv, merged: int, shared_taps: int, in_words: bool) -> Gemm:
    """Backward-weights, where B is dy."""
    packer, (x, axes, is_pointwise) = Packer(problem), _a_in_place(problem, problem.groups // merged)
    dy, x_words, dy_words = Tensor.of(problem, "y", problem.groups // merged), 0, 0
    if in_words:
        x_words, dy_words = operands.words_bytes(problem, x if is_pointwise else None, dy, shared_taps > 1)
    # Words do not pad planes as TMA does, so the two cannot both read planes.
    a = operands.activation(packer, x, is_pointwise and not dy_words, x_words)
    b = operands.gradient(packer, dy, shared_taps == 1 and not x_words, dy_words)
    positions = shared_taps > 1 and _halo_positions(problem, axes, b.word_bytes // problem.element_bytes)
    channels = {"a_channels": x.gemm_channels, "b_channels": dy.gemm_channels, "merged_groups": merged}
    return _gemm(packer, a, b, axes, shared_taps=shared_taps, positions=positions, **channels)


@lru_cache(maxsize=64)
def _lower_data(
    problem: Conv, tile_k: int, merged: int, blocks: int, in_words: bool, slab_axes: int, gathers_b: bool
) -> Gemm:
    """Forward and backward-data, where B is w."""
    packer, (a, axes, is_pointwise) = Packer(problem), _a_in_place(problem, problem.groups // merged)
    made_channels = problem.shape(problem.result)[1] // problem.groups * merged
    particular = {"a_channels": a.gemm_channels, "b_channels": made_channels, "merged_groups": merged}
    if transposed_pixels := slab_axes and slabs.transposed_pixels(problem, a):
        axes = (*axes[:2], slabs.from_whole_word(axes[2], transposed_pixels))
    else:
        may_be_planar = is_pointwise and problem.element_bytes > 1  # tensor cores cannot transpose 8 bits
        a_words, _ = operands.words_bytes(problem, a if may_be_planar and in_words else None, None, False)
        a = operands.activation(packer, a, may_be_planar, a_words)
    if gathers_b:
        b = gathered_b.gathered_weights(problem, made_channels, particular["a_channels"])
    else:
        b = operands.weights(packer, merged // blocks, tile_k // blocks)
        b = b._replace(gemm_channels=b.gemm_channels * blocks, gemm_pixels=b.gemm_pixels * blocks)
    gemm = _gemm(packer, a, b, axes, diagonal_blocks=blocks, gathers_b=gathers_b, **particular)
    if not slab_axes:
        return gemm
    depth, height, width = _halo_positions(problem, axes, transposed_pixels)
    positions = depth, _with_halo(axes[1]) if slab_axes == 2 else height, width
    return gemm._replace(positions=positions, slab=slabs.slab_of(axes, width, slab_axes, transposed_pixels))


def lower(problem: Conv, config: Config, skips_zero_blocks: bool = False) -> Gemm:
    """A choice that changes no operand stays out of the caches' keys, so that a new shape is lowered once."""
    in_words, slab_axes = bool(config.get("word_stages")), config.get("slab_axes", 0)
    if config.get("windows"):
        return lower_to_windows(problem)
    if config["interleave"] == DEPTH_TO_SPACE:
        return lower_to_patches(problem, in_words)
    if fold := fold_of(problem):
        return _lower_stem(problem, fold, in_words)
    tile_k = config["depth_bytes"] // problem.element_bytes if problem.groups > 1 else 1
    taps = shareable_taps(problem) if config["shares_taps"] else 1
    blocks = _diagonal_blocks(problem, tile_k) if skips_zero_blocks and not config["swapped"] else 1
    c, k = problem.c // problem.groups, problem.k // problem.groups
    widths = (k, c) if problem.direction == "bwd-data" else (c, k)
    merged = tile_k // c if blocks > 1 else _merged_groups(problem.groups, *widths, access(problem), tile_k)
    if problem.direction == "bwd-weights":
        return _lower_gradient(problem, merged, taps, in_words)
    gathers_b = config.get("keeps_b") == gathered_b.GATHERED
    gemm = _lower_data(problem, tile_k, merged, blocks, in_words, slab_axes, gathers_b)
    if taps > 1:
        positions = gemm.positions if slab_axes else _halo_positions(problem, gemm.axes, 1)
        gemm = gemm._replace(shared_taps=taps, positions=positions)
    return gemm._replace(tile_phases=2) if config["interleave"] == PAIRED_PHASES else gemm
