"""A small w that each block gathers into shared memory once, from where it lies: see cuda/gathered_b.cuh."""

from typing import Any

from solvers.igemm.packing import is_exact_fp32
from solvers.igemm.stems import fold_of
from solvers.igemm.tensors import Tensor
from solvers.ops.conv import Conv
from solvers.plan import Pointer

IN_STAGES, GATHERED = 1, 2  # values of the parameter `keeps_b`
MAX_GEMM_BYTES = 128 * 1024  # of w, which every block reads
MAX_TAPS_AT_ONCE = 9  # each takes a few registers


def gather_refusal(problem: Conv) -> str | None:
    if problem.direction == "bwd-weights" or fold_of(problem):
        return "only the w of a layer that is no stem is gathered"
    if problem.element_bytes == 1 or is_exact_fp32(problem):
        return "only 16-bit and TF32 weights are gathered"
    return None


def size_refusal(problem: Conv, merged_groups: int) -> str | None:
    size_bytes = problem.size_bytes("w") // problem.groups * merged_groups
    return f"a block gathers at most {MAX_GEMM_BYTES} bytes of w" if size_bytes > MAX_GEMM_BYTES else None


def taps_at_once(problem: Conv) -> int:
    return max(taps for taps in range(1, MAX_TAPS_AT_ONCE + 1) if problem.taps % taps == 0)


def gathered_weights(problem: Conv, made_channels: int, summed_channels: int) -> Tensor:
    """As it will lie in shared memory, K-major. No load follows its strides."""
    layout = (1, 1, summed_channels), made_channels * summed_channels, summed_channels, (0, 0, 1)
    return Tensor(Pointer("w"), problem.taps, made_channels, *layout, made_channels, planar=True)


def gathered_param(
    problem: Conv, merged_groups: int, start_bytes: int, size_bytes: int, k_blocks: int
) -> dict[str, Any]:
    """The `GatheredB` of gathered_b.cuh."""
    group_c, group_k = problem.c // problem.groups, problem.k // problem.groups
    is_forward, k_block_bytes = problem.direction == "fwd", size_bytes // k_blocks
    tap_bytes, (_, c_stride, _, _, tap_stride) = k_block_bytes // problem.taps, problem.strides("w")
    return {
        "w": Pointer("w"),
        "is_forward": is_forward,
        "taps": problem.taps,
        "pairs": merged_groups * group_k * group_c,
        "group_c": group_c,
        "group_k": group_k,
        "c_stride": c_stride,
        "tap_stride": tap_stride,
        "start_bytes": start_bytes,
        "size_bytes": size_bytes,
        "first_tap_bytes": start_bytes + (0 if is_forward else k_block_bytes - tap_bytes),
        "tap_bytes": tap_bytes if is_forward else -tap_bytes,
        "k_block_bytes": k_block_bytes,
    }
