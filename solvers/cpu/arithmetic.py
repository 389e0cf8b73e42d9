"""What all NumPy solvers share: the type that they sum in, and the epilogue."""

from collections.abc import Callable, Mapping

import numpy as np

from solvers.plan import HostCall, Plan
from solvers.problem import Problem

Arrays = Mapping[str, np.ndarray]

# Numerical Recipes' Chebyshev fit of erfc, highest power first. Its relative error is under 1.2e-7.
_ERFC_FIT = (
    *(0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807),
    *(-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223),
)


def sum_type(problem: Problem) -> type[np.floating]:
    """float64 keeps int8 sums exact at BLAS speed, and long sums at fp32 accuracy."""
    terms = problem.flops // (2 * problem.elements(problem.result))
    return np.float64 if problem.dtype == "int8" or problem.taps > 256 or terms > 2**15 else np.float32


def _gelu(values: np.ndarray) -> np.ndarray:
    distance = np.abs(values, dtype=np.float64) / np.sqrt(2)
    t = 1 / (1 + distance / 2)
    tail = t / 2 * np.exp(np.polyval(_ERFC_FIT, t) - distance**2)
    return values * np.where(values < 0, tail, 1 - tail)


_ACTIVATIONS: dict[str | None, Callable[[np.ndarray], np.ndarray]] = {
    None: lambda values: values,
    "relu": lambda values: np.maximum(values, 0),
    "relu6": lambda values: np.clip(values, 0, 6),
    "silu": lambda values: values / (1 + np.exp(-values)),
    "gelu": _gelu,
}


def host_plan(problem: Problem, convolve: Callable[[Arrays], np.ndarray]) -> Plan:
    """`convolve` gives new unrounded sums, shaped like the result. The plan finishes and stores them."""

    def run(arrays: Arrays) -> None:
        # Overflow and NaN pass in silence, as they do on a GPU.
        with np.errstate(all="ignore"):
            sums = convolve(arrays)
            if problem.dtype == "int8":
                sums = sums.astype(np.int64).astype(np.int32)
            if problem.bias:
                sums += arrays["bias"].astype(sums.dtype).reshape(-1, 1, 1, 1)
            if problem.residual:
                sums += arrays["residual"].astype(sums.dtype, copy=False)
            arrays[problem.result][...] = _ACTIVATIONS[problem.activation](sums)

    return Plan((HostCall(run),))
