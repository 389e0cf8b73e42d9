"""A convolution lowered to a GEMM between an image and a matrix.

    direction     image   matrix   summed over        result
    fwd           x       w        taps and channels  y
    bwd-data      dy      w        taps and channels  dx, phase by phase
    bwd-weights   x       dy       pixels             dw

Narrow groups run several to a bundle, as one GEMM with block-diagonal weights.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from solvers.igemm import operands
from solvers.igemm.packing import Packer, PackJob, is_exact_fp32, piece
from solvers.igemm.stems import Fold, fold_of, folded_image, folded_weights
from solvers.igemm.tensors import Tensor
from solvers.igemm.v4r1 import backward_walks, reads_dy_in_vectors
from solvers.igemm.walks import Walk, forward_walks
from solvers.plan import round_up
from solvers.problem import Problem

MOST_BUNDLE_GROUPS = 64
MOST_SHARED_TAPS, MOST_HALO_ROWS = 7, 32


@dataclass(frozen=True, eq=False)
class Gemm:
    problem: Problem
    image: Tensor
    matrix: Tensor
    walks: tuple[Walk, ...]
    bundle_groups: int
    image_channels: int  # of one bundle, as are the matrix's
    matrix_channels: int
    slices: int  # of the depth and of the matrix's channels, of which only like ones meet
    fold: Fold | None
    width_taps: int  # that share one load of the image
    grid: tuple[int, ...]  # the positions that are computed, which the width's halo adds to
    packs: tuple[PackJob, ...]

    @cached_property
    def reduces_pixels(self) -> bool:
        return self.problem.direction == "bwd-weights"

    @cached_property
    def bundles(self) -> int:
        return self.problem.groups // self.bundle_groups

    @cached_property
    def image_is_windowed(self) -> bool:
        plain = all(walk.is_identity for walk in self.walks) and self.image.has_even_pixels
        return not (self.image.planar or plain)

    @cached_property
    def matrix_is_windowed(self) -> bool:
        """dy gets zeros in the halo's positions."""
        return self.has_halo_columns and not self.matrix.planar

    @cached_property
    def has_halo_columns(self) -> bool:
        """Whether the taps that share a load of the image are columns of the result."""
        return self.reduces_pixels and self.width_taps > 1

    @cached_property
    def word_bytes(self) -> int:
        return self.image.word_bytes or self.matrix.word_bytes

    @cached_property
    def has_odd_planes(self) -> bool:
        """Whether planes that are copied in words end within one."""
        return self.word_bytes > 0 and self.plane * self.problem.element_bytes % 4 > 0

    @cached_property
    def pads_planes(self) -> bool:
        """Whether each image's pixels are padded to whole boxes, as TMA needs for planes in place."""
        planar_dy = self.reduces_pixels and self.matrix.planar and not self.matrix.is_packed
        return (self.image.planar or planar_dy) and not self.word_bytes

    @cached_property
    def window_rank(self) -> int:
        unused = [walk.size == 1 and walk.is_identity for walk in self.walks[:2]]
        return 1 if all(unused) else 2 if unused[0] else 3

    @cached_property
    def taps(self) -> int:
        """Summed over the phases."""
        return math.prod(sum(phase.taps for phase in walk.phases) for walk in self.walks)

    @cached_property
    def most_taps(self) -> int:
        return math.prod(walk.most_taps for walk in self.walks)

    @cached_property
    def phases(self) -> int:
        return math.prod(len(walk.phases) for walk in self.walks)

    @cached_property
    def busy_phases(self) -> int:
        return math.prod(len(walk.busy_phases) for walk in self.walks)

    @cached_property
    def plane(self) -> int:
        return math.prod(self.grid)

    @cached_property
    def packed_bytes(self) -> int:
        return sum(job.size_bytes for job in self.packs)

    @cached_property
    def result_elements(self) -> int:
        return self.problem.elements(self.problem.result)

    @cached_property
    def result_bytes(self) -> int:
        return self.problem.size_bytes(self.problem.result)

    @cached_property
    def read_bytes(self) -> int:
        """What the main loop reads, if it reads everything once."""
        elements = sum(each.images * each.plane * each.channels for each in (self.image, self.matrix))
        viewed_bytes = elements * self.problem.element_bytes + self.problem.residual * self.result_bytes
        return min(viewed_bytes, self.problem.total_bytes - self.result_bytes)

    @cached_property
    def result_has_rows_of_channels(self) -> bool:
        return self.problem.strides(self.problem.result)[1] == 1

    @cached_property
    def must_rearrange_weights(self) -> bool:
        """Whether dw is not the GEMM's result as it comes, so that a second pass picks it out."""
        as_it_comes = self.result_has_rows_of_channels and not self.fold
        return self.reduces_pixels and not as_it_comes


def shared_taps(problem: Problem) -> int:
    """How many taps along the width can read one run of pixels, each further along it."""
    taps = problem.filter[2]
    fits = taps <= MOST_SHARED_TAPS and (taps - 1) * problem.dilation[2] <= MOST_HALO_ROWS
    return taps if fits and problem.stride[2] == 1 and not fold_of(problem) else 1


def _bundle_groups(problem: Problem, image_channels: int, matrix_channels: int, depth: int) -> int:
    def work_per_group(count: int) -> float:
        ragged = (count * image_channels % piece(problem) > 0) + (
            count * matrix_channels % piece(problem) > 0
        )
        work = round_up(count * image_channels, depth) * (64 + round_up(count * matrix_channels, 16))
        return work * (1 + ragged) / count

    counts = range(1, min(problem.groups, MOST_BUNDLE_GROUPS) + 1)
    return min((count for count in counts if problem.groups % count == 0), key=work_per_group)


def _slices(problem: Problem, depth: int) -> int:
    """Groups as narrow as one or two products need no zeros between them: each product adds to its own
    channels. The image keeps its wide rows, which is what TMA is quick at."""
    width = problem.c // problem.groups
    is_square = problem.c == problem.k and problem.c % depth == 0 and depth % width == 0
    has_windows = problem.taps > 1 and problem.direction != "bwd-weights"
    return max(1, depth // max(width, 16)) if is_square and has_windows and problem.element_bytes == 2 else 1


def _halo_width(problem: Problem, walk: Walk) -> int:
    """The positions in a row once its halo is among them. Those past the true ones are dropped."""
    # What the last positions read past a row's end may be the next row's padding.
    padding = max(0, -walk.lower)
    width = walk.positions + walk.reach
    width = min(width, max(walk.positions, walk.size - walk.lower, width - padding))
    if problem.direction == "bwd-weights" or problem.channels_last:
        return width
    # A planar result is stored in vectors that may not cross a row's end.
    wider = (round_up(width, vector) for vector in (8, 4, 2) if walk.positions % vector == 0)
    return next((padded for padded in wider if padded <= 1.06 * width), width)


def _skipping(image: Tensor, walks: tuple[Walk, ...]) -> tuple[Tensor, tuple[Walk, ...]]:
    """Leave the pixels that a strided one-tap axis never reads out of the view."""
    sizes, strides, new_walks = list(image.sizes), list(image.strides), list(walks)
    for axis, walk in enumerate(walks):
        if walk.only_skips:
            sizes[axis], strides[axis] = walk.positions, strides[axis] * walk.step
            new_walks[axis] = Walk.identity(walk.positions)
    return replace(image, sizes=tuple(sizes), strides=tuple(strides)), tuple(new_walks)


def _in_words(
    problem: Problem, image: Tensor | None, dy: Tensor | None, shares_taps: bool
) -> tuple[int, int]:
    """The words that the image and dy can be copied in, of those two that may be read as planes."""
    image_bytes = operands.word_bytes(problem, image, image.plane) if image else 0
    if not dy or is_exact_fp32(problem):
        return image_bytes, 0
    dy_bytes = operands.word_bytes(problem, dy, dy.sizes[2] if shares_taps else dy.plane)
    # Odd planes are padded, which a window or a packed operand would not follow.
    is_odd = dy.plane * problem.element_bytes % 4 > 0
    return (image_bytes, dy_bytes) if not is_odd or (image_bytes and dy_bytes) else (0, 0)


@lru_cache(maxsize=64)
def _image_in_place(problem: Problem, bundles: int) -> tuple[Tensor, tuple[Walk, ...], bool]:
    """The image, the walks over it, and whether they allow reading it as planes."""
    if problem.direction == "bwd-data":
        image, walks = Tensor.of(problem, "y", bundles), backward_walks(problem)
        may_be_planar = reads_dy_in_vectors(problem)
    else:
        image, walks = _skipping(Tensor.of(problem, "x", bundles), forward_walks(problem))
        may_be_planar = all(walk.is_identity for walk in walks)
    return image, walks, may_be_planar and problem.dtype != "int8"  # which tensor cores cannot transpose


# It has no defaults, since the cache would take a call without them for another one.
@lru_cache(maxsize=256)
def lower(problem: Problem, depth_bytes: int, shares_taps: bool, copies_words: bool, may_slice: bool) -> Gemm:
    backward, fold = problem.direction == "bwd-data", fold_of(problem)
    group_c, group_k = problem.c // problem.groups, problem.k // problem.groups
    image_channels, matrix_channels = (group_k, group_c) if backward else (group_c, group_k)
    depth = depth_bytes // problem.element_bytes
    slices = _slices(problem, depth) if may_slice else 1
    bundle_groups = (
        depth // group_c if slices > 1 else _bundle_groups(problem, image_channels, matrix_channels, depth)
    )
    bundles, packer = problem.groups // bundle_groups, Packer(problem)
    image, walks, may_be_planar = _image_in_place(problem, bundles)
    dy = Tensor.of(problem, "y", bundles) if problem.direction == "bwd-weights" else None
    width_taps = shared_taps(problem) if shares_taps else 1
    image_words = dy_words = 0
    if copies_words:
        image_words, dy_words = _in_words(problem, image if may_be_planar else None, dy, width_taps > 1)

    if fold:
        image, walks = folded_image(packer, image, walks, fold)
        image_channels = fold.channels
    else:
        # Words do not pad planes as TMA does, so the two cannot both read planes.
        image = operands.activation(packer, image, may_be_planar and not dy_words, image_words)
    if dy:
        matrix = operands.gradient(packer, dy, width_taps == 1 and not image_words, dy_words)
    else:
        matrix = (
            folded_weights(packer, fold)
            if fold
            else operands.weights(packer, bundle_groups // slices, depth // slices)
        )
        matrix = replace(
            matrix,
            bundle_channels=matrix.bundle_channels * slices,
            bundle_pixels=matrix.bundle_pixels * slices,
        )
    width = walks[2].positions
    if width_taps > 1:
        width = round_up(_halo_width(problem, walks[2]), max(1, matrix.word_bytes // problem.element_bytes))
    return Gemm(
        problem=problem,
        image=image,
        matrix=matrix,
        walks=walks,
        bundle_groups=bundle_groups,
        image_channels=image_channels * bundle_groups,
        matrix_channels=matrix_channels * bundle_groups,
        slices=slices,
        fold=fold,
        width_taps=width_taps,
        grid=(walks[0].positions, walks[1].positions, width),
        packs=tuple(packer.jobs),
    )


def lower_plainly(problem: Problem, depth_bytes: int) -> Gemm:
    """With no shared taps, words or slices."""
    return lower(problem, depth_bytes, False, False, False)
