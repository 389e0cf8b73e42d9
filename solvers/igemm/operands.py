"""Decides for each operand whether it is read where it lies, and how, or packed first."""

from solvers.igemm.packing import Packer, is_exact_fp32
from solvers.igemm.tensors import ACCESS_BYTES, Tensor, access
from solvers.ops.conv import Conv
from solvers.plan import Pointer

# A box does not span the images of a tensor that is read as planes, so small planes would leave it empty.
MIN_PLANE = 32
MAX_WORD_PLANE = 2**28  # its bytes are counted in 32 bits


def planes_in_place(problem: Conv, tensor: Tensor) -> Tensor | None:
    may_fit = problem.alignment_bytes >= ACCESS_BYTES and tensor.plane >= MIN_PLANE
    return tensor._replace(planar=True) if may_fit and tensor.has_rows_of_pixels(access(problem)) else None


def _word_bytes(problem: Conv, tensor: Tensor, line: int) -> int:
    """The words that dense planes can be copied in, `line` pixels at a stretch. 0 if there are none."""
    is_dense = tensor.pixel_modes == [(tensor.plane, 1)] and tensor.channel_stride == tensor.plane
    if not is_dense or problem.alignment_bytes < 4 or tensor.plane > MAX_WORD_PLANE:
        return 0
    if line * problem.element_bytes % 4 == 0:
        return 8 if problem.alignment_bytes >= 8 and line * problem.element_bytes % 8 == 0 else 4
    # Odd planes work where a channel's parity alone says whether it starts within a word.
    return 4 if line == tensor.plane and tensor.gemm_channels % 2 == 0 else 0


def words_bytes(problem: Conv, a: Tensor | None, dy: Tensor | None, has_halo: bool) -> tuple[int, int]:
    """The words that A and dy can be copied in, of those two that may be read as planes."""
    a_bytes = _word_bytes(problem, a, a.plane) if a else 0
    if not dy or is_exact_fp32(problem):
        return a_bytes, 0
    if problem.tf32 and dy.channel_stride == 1 and not a_bytes:
        return 0, 4  # each word is one element, so the copies can transpose
    dy_bytes = _word_bytes(problem, dy, dy.sizes[2] if has_halo else dy.plane)
    # Odd planes are padded, which an im2col or a packed operand would not follow.
    is_odd = dy.plane * problem.element_bytes % 4 > 0
    return (a_bytes, dy_bytes) if not is_odd or (a_bytes and dy_bytes) else (0, 0)


def activation(packer: Packer, tensor: Tensor, may_be_planar: bool, word_bytes: int) -> Tensor:
    problem = packer.problem
    if problem.alignment_bytes >= ACCESS_BYTES and tensor.has_rows_of_channels(access(problem)):
        return tensor
    if word_bytes:
        return tensor._replace(planar=True, word_bytes=word_bytes)
    return (may_be_planar and planes_in_place(problem, tensor)) or packer.channels_last(tensor)


def gradient(packer: Packer, dy: Tensor, may_be_planar: bool, word_bytes: int) -> Tensor:
    """dy as B. Tensor cores only take an fp32 B that is K-major, and K is the pixels."""
    problem = packer.problem
    if problem.dtype != "fp32":
        return activation(packer, dy, may_be_planar, word_bytes)
    if problem.tf32 and word_bytes:
        return dy._replace(planar=True, word_bytes=word_bytes)
    return (problem.tf32 and may_be_planar and planes_in_place(problem, dy)) or packer.planes(dy)


def weights(packer: Packer, merged_groups: int, tile_k: int) -> Tensor:
    problem = packer.problem
    if problem.alignment_bytes >= ACCESS_BYTES and merged_groups == 1 and not is_exact_fp32(problem):
        (k, c, *_), (k_stride, c_stride, _, _, tap_stride) = problem.shape("w"), problem.strides("w")
        start, group_k = (Pointer("w"), problem.taps), k // problem.groups
        if problem.direction == "fwd":
            w = Tensor(*start, k, (1, 1, c), tap_stride, k_stride, (0, 0, c_stride), group_k, planar=True)
            if w.has_rows_of_pixels(access(problem)):
                return w
        # A step that ran past its group would take in the next one's weights.
        elif problem.element_bytes == 2 and (problem.groups == 1 or group_k % tile_k == 0):
            w = Tensor(*start, c, (1, 1, k), tap_stride, c_stride, (0, 0, k_stride), 0, gemm_pixels=group_k)
            if w.has_rows_of_channels(access(problem)):
                return w
    return packer.weights(merged_groups)
