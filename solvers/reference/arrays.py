"""The reference on arrays. Operands go by name, and have the shapes of `Problem.shape`."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from solvers.dtypes import TYPES
from solvers.plan import SCALARS
from solvers.problem import Problem

NUMPY_DTYPES: dict[str, np.dtype] = {
    name: np.dtype(getattr(ml_dtypes, dtype.library_name, dtype.library_name))
    for name, dtype in TYPES.items()
}
CHUNK_ELEMENTS = 2**22
# Test values are uniform in [-LIMIT, LIMIT). The bound of int32 is near the size of a sum of int8 products.
_VALUE_LIMITS = {"int8": 128, "int32": 2**15}

_erf = np.vectorize(math.erf, otypes=[np.float64])
_ACTIVATIONS = {
    "relu": lambda x, _: np.maximum(x, 0),
    "relu6": lambda x, _: np.clip(x, 0, 6),
    "silu": lambda x, _: x * np.exp(-np.logaddexp(0, -x)),
    "gelu": lambda x, _: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "hardswish": lambda x, _: x * np.clip(x + 3, 0, 6) / 6,
    "leaky_relu": lambda x, negative_slope: np.where(x < 0, x * negative_slope, x),
    "gelu_tanh": lambda x, _: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def longest_sum(problem: Problem) -> int:
    """The most products that meet in one result."""
    if problem.direction == "bwd-weights":
        return problem.n * math.prod(map(min, problem.output, problem.input))
    if problem.direction == "fwd":
        return problem.c // problem.groups * math.prod(map(min, problem.filter, problem.input))
    axes = zip(problem.filter, problem.stride, problem.dilation, problem.output, strict=True)
    return problem.k // problem.groups * math.prod(min(o, -(-f * math.gcd(s, d) // s)) for f, s, d, o in axes)


def value_limit(problem: Problem, operand: str) -> float:
    """Test values are uniform in [-limit, limit), so that a quantised result seldom saturates."""
    if operand == "scale" and problem.is_quantised:
        typical_sum = value_limit(problem, "x") ** 2 / 3 * math.sqrt(longest_sum(problem))
        return _VALUE_LIMITS.get(problem.result_dtype, 4) / 2 / typical_sum
    if operand in ("x", "w") and problem.dtype == "int8" and problem.out_dtype and not problem.scale:
        return 2
    return _VALUE_LIMITS.get(problem.operand_dtype(operand), 1)


def dense_array(problem: Problem, operand: str, buffer: Any = None) -> np.ndarray:
    """An operand in the problem's layout, uninitialised or over the bytes of `buffer`."""
    dtype = NUMPY_DTYPES[problem.operand_dtype(operand)]
    strides = [stride * dtype.itemsize for stride in problem.strides(operand)]
    return np.ndarray(problem.shape(operand), dtype, buffer, strides=strides)


def random_operands(problem: Problem, seed: int = 0) -> dict[str, np.ndarray]:
    """Seeded test values for every operand that the problem reads."""
    generator = np.random.default_rng(seed)
    operands = {}
    for name in problem.inputs:
        dtype, limit = problem.operand_dtype(name), value_limit(problem, name)
        values = np.empty(problem.elements(name), NUMPY_DTYPES[dtype])
        for start in range(0, values.size, CHUNK_ELEMENTS):
            chunk = values[start : start + CHUNK_ELEMENTS]
            drawn = generator.uniform(-limit, limit, chunk.size)
            chunk[:] = np.floor(drawn) if TYPES[dtype].is_integer else drawn
        operands[name] = dense_array(problem, name, values.view(np.uint8))
    return operands


def convolve(problem: Problem, operands: Mapping[str, Any]) -> Any:
    """The result in float64, for NumPy or CuPy operands of any strides. For int8 sums it is exact.

    An 8-bit result is saturated, and not rounded. `negative_slope` may be among the operands.
    """
    for name in problem.inputs:
        if operands[name].shape != problem.shape(name):
            raise ValueError(f"{name} must have the shape {problem.shape(name)}, not {operands[name].shape}")
    if not isinstance(operands[problem.inputs[0]], np.ndarray):
        from solvers.reference.gpu import convolve_cupy

        return convolve_cupy(problem, operands)
    result = np.zeros(problem.shape(problem.result))
    _sum_products(problem, {**operands, problem.result: result})
    if problem.scale:
        result *= operands["scale"].astype(np.float64).reshape(-1, 1, 1, 1)
    if problem.bias:
        result += operands["bias"].astype(np.float64).reshape(-1, 1, 1, 1)
    negative_slope = float(np.float32(operands.get("negative_slope", SCALARS["negative_slope"])))
    for image in range(problem.n if problem.residual or problem.activation else 0):
        if problem.residual:
            result[image] += operands["residual"][image].astype(np.float64)
        if problem.activation:
            result[image] = _ACTIVATIONS[problem.activation](result[image], negative_slope)
    if ends := TYPES[problem.result_dtype].saturates_at:
        np.clip(result, *ends, out=result)
    return result


def _axis_pieces(problem: Problem, axis: int, longest: int) -> Iterator[tuple[slice, int, slice]]:
    """For each tap, the runs of y that meet x and not the padding: (part of x, tap, part of y)."""
    stride = problem.stride[axis]
    for tap in range(problem.filter[axis]):
        shift = tap * problem.dilation[axis] - problem.pad[axis]
        first = max(0, -(shift // stride))
        end = min(problem.output[axis], (problem.input[axis] - 1 - shift) // stride + 1)
        for start in range(first, end, longest):
            stop = min(end, start + longest)
            yield (
                slice(start * stride + shift, (stop - 1) * stride + shift + 1, stride),
                tap,
                slice(start, stop),
            )


def _sum_products(problem: Problem, tensors: Mapping[str, np.ndarray]) -> None:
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
