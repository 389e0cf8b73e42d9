"""Decides for each operand whether it is read where it lies, and how, or packed first."""

from dataclasses import replace

from solvers.igemm.packing import Packer, is_exact_fp32, piece
from solvers.igemm.tensors import PIECE_BYTES, Tensor
from solvers.plan import Pointer
from solvers.problem import Problem

# A box does not span the images of a tensor that is read as planes, so small planes would leave it empty.
LEAST_PLANE = 32
MOST_WORD_PLANE = 2**28  # its bytes are counted in 32 bits


def _is_aligned(problem: Problem) -> bool:
    return problem.alignment_bytes >= PIECE_BYTES


def _planes_in_place(problem: Problem, tensor: Tensor) -> Tensor | None:
    fits = _is_aligned(problem) and tensor.plane >= LEAST_PLANE and tensor.has_rows_of_pixels(piece(problem))
    return tensor.as_planes() if fits else None


def word_bytes(problem: Problem, tensor: Tensor, line: int) -> int:
    """The words that dense planes can be copied in, `line` pixels at a stretch. 0 if there are none."""
    is_dense = tensor.pixel_digits == [(tensor.plane, 1)] and tensor.channel_stride == tensor.plane
    if not is_dense or problem.alignment_bytes < 4 or tensor.plane > MOST_WORD_PLANE:
        return 0
    if line * problem.element_bytes % 4 == 0:
        return 8 if problem.alignment_bytes >= 8 and line * problem.element_bytes % 8 == 0 else 4
    # Odd planes work where a channel's parity alone says whether it starts within a word.
    return 4 if line == tensor.plane and tensor.bundle_channels % 2 == 0 else 0


def activation(packer: Packer, tensor: Tensor, may_be_planar: bool, words_bytes: int) -> Tensor:
    problem = packer.problem
    if _is_aligned(problem) and tensor.has_rows_of_channels(piece(problem)):
        return tensor
    if words_bytes:
        return replace(tensor, planar=True, word_bytes=words_bytes)
    return (may_be_planar and _planes_in_place(problem, tensor)) or packer.channels_last(tensor)


def gradient(packer: Packer, dy: Tensor, may_be_planar: bool, words_bytes: int) -> Tensor:
    """dy as the matrix. Tensor cores only take an fp32 matrix along its depth, which is the pixels."""
    problem = packer.problem
    if problem.dtype != "fp32":
        return activation(packer, dy, may_be_planar, words_bytes)
    if problem.tf32 and words_bytes:
        return replace(dy, planar=True, word_bytes=words_bytes)
    return (problem.tf32 and may_be_planar and _planes_in_place(problem, dy)) or packer.planes(dy)


def weights(packer: Packer, bundle_groups: int, depth: int) -> Tensor:
    problem = packer.problem
    if _is_aligned(problem) and bundle_groups == 1 and not is_exact_fp32(problem):
        (k, c, *_), (k_stride, c_stride, _, _, tap_stride) = problem.shape("w"), problem.strides("w")
        start, group_k = (Pointer("w"), problem.taps), k // problem.groups
        if problem.direction == "fwd":
            w = Tensor(*start, k, (1, 1, c), tap_stride, k_stride, (0, 0, c_stride), group_k)
            if w.has_rows_of_pixels(piece(problem)):
                return w.as_planes()
        # A step that ran past its group would take in the next one's weights.
        elif problem.element_bytes == 2 and (problem.groups == 1 or group_k % depth == 0):
            w = Tensor(*start, c, (1, 1, k), tap_stride, c_stride, (0, 0, k_stride), 0, bundle_pixels=group_k)
            if w.has_rows_of_channels(piece(problem)):
                return w
    return packer.weights(bundle_groups)
