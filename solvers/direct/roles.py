"""A convolution seen from one of its images: each result element gathers from the source."""

import math
from typing import Any

from solvers.dtypes import ELEMENT_BYTES
from solvers.ops.conv import Conv


class Roles:
    """bwd-weights is seen as forward is: it walks y, and gathers from x."""

    def __init__(self, problem: Conv) -> None:
        self.problem, self.backward = problem, problem.direction == "bwd-data"
        c, k = problem.c // problem.groups, problem.k // problem.groups
        self.source, self.result = ("y", "x") if self.backward else ("x", "y")
        self.sources_per_group, self.results_per_group = (k, c) if self.backward else (c, k)

    @property
    def taps_hit(self) -> float:
        """By an average result element, away from the edges."""
        return self.problem.taps / (math.prod(self.problem.stride) if self.backward else 1)

    def axis_params(self, axis: int) -> dict[str, int]:
        """The `Axis` of taps.cuh."""
        stride, dilation = self.problem.stride[axis], self.problem.dilation[axis]
        common = math.gcd(stride, dilation) if self.backward else 1
        tap_step = stride // common if self.backward else 1
        return {
            "taps": self.problem.filter[axis],
            "pad": self.problem.pad[axis],
            "dilation": dilation,
            "source_size": self.problem.shape(self.source)[2 + axis],
            "inverse": pow(dilation // common, -1, tap_step),
            "stride": stride,
            "common_factor": common,
            "tap_step": tap_step,
            "source_step": dilation // common,
        }

    def filter_strides(self) -> dict[str, Any]:
        """The `FilterStrides` of taps.cuh."""
        k, c, _, _, tap = self.problem.strides("w")
        return {
            "group": k * (self.problem.k // self.problem.groups),
            "result_channel": c if self.backward else k,
            "source_channel": k if self.backward else c,
            "tap": tap,
        }


def vector_elements(problem: Conv, operand: str, *counts: int) -> int:
    """The widest aligned access to an operand that divides all these counts of elements."""
    return math.gcd(max(1, problem.alignment_bytes // ELEMENT_BYTES[problem.operand_dtype(operand)]), *counts)
