"""A small w that each block gathers into shared memory once, from where it lies: see cuda/gathered_b.cuh."""

from typing import Any

from solvers.igemm.packing import is_exact_fp32
from solvers.igemm.stems import fold_of
from solvers.igemm.tensors import ACCESS_BYTES, Tensor, access
from solvers.ops.conv import Conv
from solvers.plan import Pointer

IN_STAGES, GATHERED = 1, 2  # values of the parameter `keeps_b`
MAX_GEMM_BYTES = 128 * 1024  # of w, which every block reads


def gather_refusal(problem: Conv) -> str | None:
    if problem.direction == "bwd-weights" or fold_of(problem):
        return "only the w of a layer that is no stem is gathered"
    if problem.element_bytes == 1 or is_exact_fp32(problem):
        return "only 16-bit and TF32 weights are gathered"
    return None


def gemm_bytes(problem: Conv, merged_groups: int) -> int:
    return problem.size_bytes("w") // problem.groups * merged_groups


def size_refusal(problem: Conv, merged_groups: int) -> str | None:
    size_bytes = gemm_bytes(problem, merged_groups)
    if size_bytes > MAX_GEMM_BYTES or size_bytes % ACCESS_BYTES or problem.alignment_bytes < ACCESS_BYTES:
        return f"a GEMM's weights are gathered if they are at most {MAX_GEMM_BYTES} bytes, in whole accesses"
    return None


def gathered_weights(problem: Conv, made_channels: int, summed_channels: int) -> Tensor:
    """As it will lie in shared memory, K-major. No load follows its strides."""
    layout = (1, 1, summed_channels), made_channels * summed_channels, summed_channels, (0, 0, 1)
    return Tensor(Pointer("w"), problem.taps, made_channels, *layout, made_channels, planar=True)


def gathered_param(
    problem: Conv, merged_groups: int, start_bytes: int, size_bytes: int, k_blocks: int
) -> dict[str, Any]:
    """The `GatheredB` of gathered_b.cuh."""
    group_c, is_forward = problem.c // problem.groups, problem.direction == "fwd"
    k_block_bytes = size_bytes // k_blocks
    tap_bytes = k_block_bytes // problem.taps
    inner, middle = (group_c, problem.taps) if problem.channels_last else (problem.taps, group_c)
    return {
        "w": Pointer("w"),
        "accesses": problem.elements("w") // problem.groups * merged_groups // access(problem),
        "inner": inner,
        "middle": middle,
        "group_k": problem.k // problem.groups,
        "has_taps_inside": not problem.channels_last,
        "is_forward": is_forward,
        "group_c": group_c,
        "start_bytes": start_bytes,
        "size_bytes": size_bytes,
        "first_tap_bytes": start_bytes + (0 if is_forward else k_block_bytes - tap_bytes),
        "tap_bytes": tap_bytes if is_forward else -tap_bytes,
        "k_block_bytes": k_block_bytes,
    }
