"""What all NumPy solvers share: the type that they sum in, and the epilogue."""

from collections.abc import Callable, Mapping

import numpy as np

from solvers.buffers import SCALARS
from solvers.dtypes import TYPES, DType
from solvers.ops.conv import Conv
from solvers.plan import HostCall, Plan

Arrays = Mapping[str, np.ndarray]

# Numerical Recipes' Chebyshev fit of erfc, highest power first. Its relative error is under 1.2e-7.
_ERFC_FIT = (
    *(0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807),
    *(-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223),
)


def sum_type(problem: Conv) -> type[np.floating]:
    """float64 keeps int8 sums exact at BLAS speed, and long sums at fp32 accuracy."""
    terms = problem.flops // (2 * problem.elements(problem.result))
    is_long = problem.taps > 256 or terms > 2**15
    return np.float64 if TYPES[problem.dtype].is_integer or is_long else np.float32


def _gelu(values: np.ndarray) -> np.ndarray:
    distance = np.abs(values, dtype=np.float64) / np.sqrt(2)
    t = 1 / (1 + distance / 2)
    tail = t / 2 * np.exp(np.polyval(_ERFC_FIT, t) - distance**2)
    return values * np.where(values < 0, tail, 1 - tail)


def activated(activation: str | None, values: np.ndarray, negative_slope: float) -> np.ndarray:
    match activation:
        case "relu":
            return np.maximum(values, 0)
        case "relu6":
            return np.clip(values, 0, 6)
        case "silu":
            return values / (1 + np.exp(-values))
        case "gelu":
            return _gelu(values)
        case "hardswish":
            return values * np.clip(values / 6 + 0.5, 0, 1)
        case "leaky_relu":
            return np.where(values > 0, values, values * negative_slope)
        case "gelu_tanh":
            return values / (1 + np.exp(-1.5957691216 * values * (1 + 0.044715 * values * values)))
    return values


def _saturated(values: np.ndarray, dtype: DType) -> np.ndarray:
    """Ready to be cast. NumPy would truncate to an integer, and overflow to NaN in fp8."""
    if not dtype.saturates_at:
        return values
    values = np.clip(values, *dtype.saturates_at)
    return np.rint(np.nan_to_num(values)) if dtype.is_integer else values


def host_plan(problem: Conv, convolve: Callable[[Arrays], np.ndarray]) -> Plan:
    """`convolve` gives new unrounded sums, shaped like the result. The plan finishes and stores them."""

    def run(arrays: Arrays) -> None:
        # Overflow and NaN pass in silence, as they do on a GPU.
        with np.errstate(all="ignore"):
            sums = convolve(arrays)
            if TYPES[problem.dtype].is_integer:
                sums = sums.astype(np.int64).astype(np.int32)
                sums = sums.astype(np.float32) if problem.out_dtype else sums
            if "offset" in arrays:  # from `with_norm`
                sums += arrays["offset"].reshape(-1, 1, 1, 1)
            if problem.scale:
                sums *= arrays["scale"].reshape(-1, 1, 1, 1)
            if problem.bias:
                sums += arrays["bias"].astype(sums.dtype).reshape(-1, 1, 1, 1)
            if problem.residual and not problem.late_residual:
                sums += arrays["residual"].astype(sums.dtype, copy=False)
            negative_slope = float(arrays.get("negative_slope", SCALARS["negative_slope"]))
            values = activated(problem.activation, sums, negative_slope)
            if problem.late_residual:
                values = values + arrays["residual"].astype(sums.dtype, copy=False)
            if problem.late_scale:
                values *= float(arrays.get("gain", SCALARS["gain"]))
            arrays[problem.result][...] = _saturated(values, TYPES[problem.result_dtype])

    return Plan((HostCall(run),))
