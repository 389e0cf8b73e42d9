"""How far a right result may lie from the reference, in norm and element by element."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

CHUNK_ELEMENTS = 2**22
# The relative L2 error, and what one element may be off by as a share of a typical sum.
LIMITS = {
    "fp32": (2e-6, 3.2e-5),
    "tf32": (1e-3, 1.6e-2),
    "fp16": (1e-3, 4e-3),
    "bf16": (4e-3, 8e-3),
    "int8": (0.0, 0.0),
    "fp8": (1e-3, 1.6e-2),  # its tensor cores keep 13 bits of a running sum's fraction
}


@dataclass(frozen=True)
class Comparison:
    """True if the result is right. `error` is the relative L2 error, infinite where a value is not finite."""

    error: float
    limit: float
    bad_elements: int
    operand: str = "the result"

    def __bool__(self) -> bool:
        return self.error <= self.limit and not self.bad_elements

    def __str__(self) -> str:
        norm = f"error {self.error:.2e} (limit {self.limit:.0e})"
        return f"{norm}, {self.bad_elements} elements of {self.operand} out of tolerance"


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


def verdict(comparisons: Mapping[str, Comparison]) -> Comparison:
    """Of all that a call wrote: the first operand that is wrong, or else the main result."""
    name = min(comparisons, key=lambda name: bool(comparisons[name]))
    return replace(comparisons[name], operand=name)


def _chunks(*arrays: np.ndarray) -> Iterator[Any]:
    """Matching runs of the arrays' elements, in float64."""
    size = min(CHUNK_ELEMENTS, arrays[0].size)
    return np.nditer(arrays, ["external_loop", "buffered"], op_dtypes=["f8"] * len(arrays), buffersize=size)


def mean_square(array: np.ndarray) -> float:
    return sum(float(chunk @ chunk) for chunk in _chunks(array)) / array.size
