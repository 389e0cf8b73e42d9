"""The reference of a convolution."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from solvers.dtypes import TYPES
from solvers.ops.conv import Conv
from solvers.plan import Plan
from solvers.reference.base import Reference
from solvers.reference.conv_cases import random_problem
from solvers.reference.conv_gpu import reference_plan
from solvers.reference.tolerance import CHUNK_ELEMENTS, LIMITS, Tolerance, mean_square

# The most that rounding to an 8-bit result moves a value: as a share of it, and at any size.
_HALF_STEPS = {"int8": (0.0, 0.5), "fp8": (2**-4, 2**-10)}
# A handful of sums may all cancel by chance, so no norm counts as less than this many typical sums.
_MIN_NORM_SUMS = 4
# Test values are uniform in [-LIMIT, LIMIT). The bound of int32 is near the size of a sum of int8 products.
_VALUE_LIMITS = {"int8": 128, "int32": 2**15}

_erf = np.vectorize(math.erf, otypes=[np.float64])
EXACT_ACTIVATIONS = {
    "relu": lambda x, _: np.maximum(x, 0),
    "relu6": lambda x, _: np.clip(x, 0, 6),
    "silu": lambda x, _: x * np.exp(-np.logaddexp(0, -x)),
    "gelu": lambda x, _: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "hardswish": lambda x, _: x * np.clip(x + 3, 0, 6) / 6,
    "leaky_relu": lambda x, negative_slope: np.where(x < 0, x * negative_slope, x),
    "gelu_tanh": lambda x, _: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


class ConvReference(Reference[Conv]):
    operation = "conv"
    random_problem = staticmethod(random_problem)

    def value_range(self, operand: str) -> tuple[float, float]:
        limit = value_limit(self.problem, operand)
        return -limit, limit

    def exact(self, operands: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return {self.problem.result: convolve(self.problem, operands)}

    def gpu_plan(self) -> Plan:
        return reference_plan(self.problem)

    def tolerance(self, name: str, operands: Mapping[str, np.ndarray] | None = None) -> Tolerance:
        problem = self.problem
        first, second, *added = (
            mean_square(operands[operand]) if operands else value_limit(problem, operand) ** 2 / 3
            for operand in problem.inputs
            if operand != "scale"
        )
        largest_scale = 1.0
        if problem.scale:
            largest_scale = float(abs(operands["scale"]).max()) if operands else value_limit(problem, "scale")
        typical_sum = math.sqrt(first * second * problem.longest_sum * largest_scale**2 + sum(added))
        if problem.late_scale:
            typical_sum *= abs(float((operands or {}).get("gain", problem.scalars["gain"])))
        norm, share = LIMITS["tf32" if problem.tf32 else problem.dtype]
        half_steps = _HALF_STEPS.get(problem.result_dtype, ())
        if problem.out_dtype:  # the epilogue runs in fp32, and its result may be rounded to 16 bits
            result_norm, result_share = LIMITS["fp32" if half_steps else problem.out_dtype]
            norm, share = norm + result_norm, share + result_share
        return Tolerance(norm, 2 * norm, share * typical_sum, _MIN_NORM_SUMS * typical_sum, *half_steps)


def value_limit(problem: Conv, operand: str) -> float:
    """Test values are uniform in [-limit, limit), so that a quantised result seldom saturates."""
    if operand == "scale" and problem.is_quantised:
        typical_sum = value_limit(problem, "x") ** 2 / 3 * math.sqrt(problem.longest_sum)
        return _VALUE_LIMITS.get(problem.result_dtype, 4) / 2 / typical_sum
    if operand in ("x", "w") and problem.dtype == "int8" and problem.out_dtype and not problem.scale:
        return 2
    return _VALUE_LIMITS.get(problem.operand_dtype(operand), 1)


def convolve(problem: Conv, operands: Mapping[str, Any]) -> Any:
    """The result in float64, for operands of any strides. For int8 sums it is exact.

    An 8-bit result is saturated, and not rounded. Scalars may be among the operands.
    """
    for name in problem.inputs:
        if operands[name].shape != problem.shape(name):
            raise ValueError(f"{name} must have the shape {problem.shape(name)}, not {operands[name].shape}")
    result = np.zeros(problem.shape(problem.result))
    _sum_products(problem, {**operands, problem.result: result})
    if problem.scale:
        result *= operands["scale"].astype(np.float64).reshape(-1, 1, 1, 1)
    if problem.bias:
        result += operands["bias"].astype(np.float64).reshape(-1, 1, 1, 1)
    negative_slope = float(np.float32(operands.get("negative_slope", problem.scalars["negative_slope"])))
    for image in range(problem.n if problem.residual or problem.activation else 0):
        if problem.residual and not problem.late_residual:
            result[image] += operands["residual"][image].astype(np.float64)
        if problem.activation:
            result[image] = EXACT_ACTIVATIONS[problem.activation](result[image], negative_slope)
        if problem.late_residual:
            result[image] += operands["residual"][image].astype(np.float64)
    if problem.late_scale:
        result *= float(np.float32(operands.get("gain", problem.scalars["gain"])))
    if ends := TYPES[problem.result_dtype].saturates_at:
        np.clip(result, *ends, out=result)
    return result


def _axis_pieces(problem: Conv, axis: int, longest: int) -> Iterator[tuple[slice, int, slice]]:
    """For each tap, the runs of y that meet x and not the padding: (part of x, tap, part of y)."""
    stride = problem.stride[axis]
    for tap in range(problem.filter[axis]):
        shift = tap * problem.dilation[axis] - problem.pad[axis]
        first = max(0, -(shift // stride))
        end = min(problem.output[axis], (problem.input[axis] - 1 - shift) // stride + 1)
        for start in range(first, end, longest):
            stop = min(end, start + longest)
            in_x = slice(start * stride + shift, (stop - 1) * stride + shift + 1, stride)
            yield in_x, tap, slice(start, stop)


def _sum_products(problem: Conv, tensors: Mapping[str, np.ndarray]) -> None:
    """Add x * w to y, y * w to x or y * x to w, one tap and one block of pixels at a time."""
    room = CHUNK_ELEMENTS // max(problem.c, problem.k)
    block = []
    for size in reversed((problem.n, *problem.output)):
        block.append(max(1, min(size, room)))
        room //= size
    images, *longest = reversed(block)
    batches = [slice(start, start + images) for start in range(0, problem.n, images)]
    axes = [_axis_pieces(problem, axis, longest[axis]) for axis in range(3)]

    def by_group(view: np.ndarray) -> np.ndarray:
        """(group, channel, pixel)"""
        values = view.swapaxes(0, 1).astype(np.float64, order="C")
        return values.reshape(problem.groups, view.shape[1] // problem.groups, -1)

    def add(view: np.ndarray, sums: np.ndarray) -> None:
        view += sums.reshape(view.swapaxes(0, 1).shape).swapaxes(0, 1)

    for batch, *pieces in itertools.product(batches, *axes):
        x_part, tap, y_part = zip(*pieces, strict=True)
        x, w, y = tensors["x"][batch, :, *x_part], tensors["w"][:, :, *tap], tensors["y"][batch, :, *y_part]
        if problem.direction == "bwd-weights":
            w += (by_group(y) @ by_group(x).mT).reshape(w.shape)
            continue
        weights = w.astype(np.float64).reshape(problem.groups, -1, w.shape[1])
        if problem.direction == "fwd":
            add(y, weights @ by_group(x))
        else:
            add(x, weights.mT @ by_group(y))
