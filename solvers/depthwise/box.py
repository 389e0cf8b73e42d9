"""How a box of a tensor lies in shared memory: the `Box` of box.cuh."""

import math
from collections.abc import Sequence
from typing import Any

from solvers.direct.roles import vector_elements
from solvers.dtypes import ELEMENT_BYTES
from solvers.ops.conv import Conv
from solvers.plan import ceil_div, round_up
from solvers.problem import MAX_SIZE


def _is_whole_vectors(problem: Conv, sizes: Sequence[int], extents: Sequence[int], vector: int) -> bool:
    """Whether each run starts and ends on a vector's edge, wherever the box lies."""
    if not problem.channels_last and extents[4] == sizes[4] and sizes[4] % vector == 0:
        return True
    if not problem.c == problem.k == problem.groups:
        return False
    if problem.channels_last:
        return sizes[1] % vector == extents[1] % vector == 0
    plane = math.prod(sizes[2:])
    return math.prod(extents[2:]) == plane and sizes[1] * plane % vector == extents[1] * plane % vector == 0


class Box:
    def __init__(self, problem: Conv, operand: str, extents: Sequence[int]) -> None:
        self.sizes, self.global_strides = problem.shape(operand), problem.strides(operand)
        self.extents = extents = list(map(min, extents, self.sizes))
        self.vector = vector = vector_elements(problem, operand)
        self.element_bytes = ELEMENT_BYTES[problem.operand_dtype(operand)]
        self.shared_strides = [0] * 5
        # (size, global step, shared step), innermost first. The first level is the run.
        self.levels = [(1, 1, 1)]
        # Runs that may start or end inside a vector need a gap between them.
        self.skewed = not _is_whole_vectors(problem, self.sizes, extents, vector)
        gap = vector - 1 if self.skewed else 0
        for axis in (1, 4, 3, 2, 0) if problem.channels_last else (4, 3, 2, 1, 0):
            stride, extent = self.global_strides[axis], extents[axis]
            size, global_step, shared_step = self.levels[-1]
            if size * global_step == stride:
                self.shared_strides[axis] = size * shared_step
                self.levels[-1] = (size * extent, global_step, shared_step)
            elif extent > 1:
                least = size * shared_step + gap
                self.shared_strides[axis] = least + (stride - least) % vector
                self.levels.append((extent, stride, self.shared_strides[axis]))
        self.run, self.runs = self.levels[0][0], math.prod(size for size, _, _ in self.levels[1:])
        self.moved_bytes = self.run * self.runs * self.element_bytes
        size, _, shared_step = self.levels[-1]
        self.shared_bytes = round_up((size * shared_step + 2 * vector) * self.element_bytes, 16)

    def team_size(self, threads: int) -> int:
        """A team moves at least a cache line at once, and more where there are few runs."""
        fewest = min(ceil_div(self.run, self.vector), 128 // (self.vector * self.element_bytes), threads)
        return max(fewest, threads // self.runs // fewest * fewest)

    @property
    def compiled_pitch(self) -> int:
        """The elements between columns if that is a usual distance, which then is compiled in. Else 0."""
        pitch = self.shared_strides[4]
        return pitch if pitch * self.element_bytes in (64, 128) else 0

    def params(self, start_bytes: int, threads: int, slides: bool) -> dict[str, Any]:
        outer = self.levels[1:]
        return {
            "global_strides": self.global_strides,
            "shared_strides": self.shared_strides,
            "last_origin": [
                size - extent if slides else MAX_SIZE
                for size, extent in zip(self.sizes, self.extents, strict=True)
            ],
            "start_bytes": start_bytes,
            "tensor_elements": math.prod(self.sizes),
            "run": self.run,
            "runs": self.runs,
            "level_sizes": [*(size for size, _, _ in outer), 1, 1, 1][:3],
            "global_steps": [step for _, step, _ in outer],
            "shared_steps": [step for _, _, step in outer],
            "team_size": self.team_size(threads),
            "teams": threads // self.team_size(threads),
        }
