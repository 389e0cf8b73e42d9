"""How far a right result may lie from the reference, in norm and element by element."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from solvers.problem import Problem
from solvers.reference.arrays import CHUNK_ELEMENTS, longest_sum, value_limit

# The relative L2 error, and what one element may be off by as a share of a typical sum.
_LIMITS = {
    "fp32": (2e-6, 3.2e-5),
    "tf32": (1e-3, 1.6e-2),
    "fp16": (1e-3, 4e-3),
    "bf16": (4e-3, 8e-3),
    "int8": (0.0, 0.0),
    "fp8": (1e-3, 1.6e-2),  # its tensor cores keep 13 bits of a running sum's fraction
}
# The most that rounding to an 8-bit result moves a value: as a share of it, and at any size.
_HALF_STEPS = {"int8": (0.0, 0.5), "fp8": (2**-4, 2**-10)}
# A handful of sums may all cancel by chance, so no norm counts as less than this many typical sums.
_LEAST_NORM_SUMS = 4


@dataclass(frozen=True)
class Comparison:
    """True if the result is right. `error` is the relative L2 error, infinite where a value is not finite."""

    error: float
    limit: float
    bad_elements: int

    def __bool__(self) -> bool:
        return self.error <= self.limit and not self.bad_elements

    def __str__(self) -> str:
        norm = f"error {self.error:.2e} (limit {self.limit:.0e})"
        return f"{norm}, {self.bad_elements} elements out of tolerance"


@dataclass(frozen=True)
class Tolerance:
    """An element passes if its distance from the exact value is at most relative * |exact| + absolute.

    An 8-bit result's rounding would hide all other errors, so half a step does not count as distance.
    """

    norm: float
    relative: float
    absolute: float
    least_norm: float
    relative_half_step: float = 0.0
    least_half_step: float = 0.0

    @classmethod
    def of(cls, problem: Problem, operands: Mapping[str, np.ndarray] | None = None) -> "Tolerance":
        """The rule for these operands, or else for the test values of `random_operands`."""
        mean_squares = {
            name: _mean_square(operands[name]) if operands else value_limit(problem, name) ** 2 / 3
            for name in problem.inputs
            if name != "scale"
        }
        largest_scale = 1.0
        if problem.scale:
            largest_scale = float(abs(operands["scale"]).max()) if operands else value_limit(problem, "scale")
        first, second, *added = mean_squares.values()
        typical_sum = math.sqrt(first * second * longest_sum(problem) * largest_scale**2 + sum(added))
        norm, share = _LIMITS["tf32" if problem.tf32 else problem.dtype]
        half_steps = _HALF_STEPS.get(problem.result_dtype, ())
        if problem.out_dtype:  # the epilogue runs in fp32, and its result may be rounded to 16 bits
            result_norm, result_share = _LIMITS["fp32" if half_steps else problem.out_dtype]
            norm, share = norm + result_norm, share + result_share
        return cls(norm, 2 * norm, share * typical_sum, _LEAST_NORM_SUMS * typical_sum, *half_steps)

    def judge(self, squared_error: float, squared_exact: float, bad_elements: int) -> Comparison:
        """The verdict, from sums over the whole result."""
        size = max(math.sqrt(squared_exact), self.least_norm, math.ulp(0))
        error = math.sqrt(squared_error) / size
        return Comparison(math.inf if math.isnan(error) else error, self.norm, bad_elements)

    def compare(self, result: np.ndarray, exact: np.ndarray) -> Comparison:
        if result.shape != exact.shape:
            raise ValueError(f"the result must have the shape {exact.shape}, not {result.shape}")
        squared_error, squared_exact, bad_elements = 0.0, 0.0, 0
        with np.errstate(invalid="ignore", over="ignore"):
            for values, wanted in _chunks(result, exact):
                half_step = np.maximum(self.relative_half_step * np.abs(wanted), self.least_half_step)
                distance = np.maximum(np.abs(values - wanted) - half_step, 0)
                squared_error += float(distance @ distance)
                squared_exact += float(wanted @ wanted)
                bad_elements += int(np.sum(~(distance <= self.relative * np.abs(wanted) + self.absolute)))
        return self.judge(squared_error, squared_exact, bad_elements)


def compare(problem: Problem, operands: Mapping[str, Any], result: Any, exact: Any) -> Comparison:
    """Hold a result to `convolve(problem, operands)`, for finite NumPy or CuPy arrays."""

    def on_host(array: Any) -> np.ndarray:
        return array if isinstance(array, np.ndarray) else array.get(order="A")

    tolerance = Tolerance.of(problem, {name: on_host(operands[name]) for name in problem.inputs})
    return tolerance.compare(on_host(result), on_host(exact))


def _chunks(*arrays: np.ndarray) -> Iterator[Any]:
    """Matching runs of the arrays' elements, in float64."""
    size = min(CHUNK_ELEMENTS, arrays[0].size)
    return np.nditer(arrays, ["external_loop", "buffered"], op_dtypes=["f8"] * len(arrays), buffersize=size)


def _mean_square(array: np.ndarray) -> float:
    return sum(float(chunk @ chunk) for chunk in _chunks(array)) / array.size
