"""The reference of a norm."""

import math
from collections.abc import Mapping
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from solvers.dtypes import ELEMENT_BYTES, TYPES
from solvers.ops.conv import ACTIVATIONS
from solvers.ops.norm import DIRECTIONS, DTYPES, KINDS, Norm
from solvers.plan import Kernel, Launch, Plan, Pointer, Scalar, ceil_div
from solvers.reference.base import SMALL_ELEMENTS, Reference, exact_buffer
from solvers.reference.conv import EXACT_ACTIVATIONS
from solvers.reference.tolerance import LIMITS, Tolerance, mean_square

_SOURCE = Path(__file__).with_name("norm_reference.cu")
_STATISTICS = ("mean", "inverse_deviation", "running_mean", "running_variance")
_KERNEL_READS = ("x", "dy", "y", "residual", "weight", "bias", "affine", "shift", *_STATISTICS)
_KERNEL_WRITES = ("y", "dx", "dresidual", "dweight", "dbias", "affine", *_STATISTICS)
_THREADS = 256
_THREADS_TO_FILL_A_GPU = 2**16
_FP32_STEP = 2**-23
# x and dy have means, so that every term of a result counts. The weights reach both kinks of a ReLU6.
_VALUE_RANGES = {
    "x": (-0.5, 1.5),
    "dy": (-0.5, 1.0),
    "weight": (-4.0, 4.0),
    "affine": (-4.0, 4.0),
    "mean": (0.0, 1.0),
    "running_mean": (0.0, 1.0),
    "inverse_deviation": (1.0, 2.0),
    "running_variance": (0.25, 1.0),
}


def _slope(activation: str, z: np.ndarray, negative_slope: float) -> np.ndarray:
    """The activation's derivative. On a kink it is PyTorch's."""
    match activation:
        case "relu":
            return 1.0 * (z > 0)
        case "relu6":
            return 1.0 * ((z > 0) & (z < 6))
        case "leaky_relu":
            return np.where(z > 0, 1.0, negative_slope)
        case "hardswish":
            return np.select([z <= -3, z < 3], [0.0, z / 3 + 0.5], 1.0)
    step, smooth = 1e-5, EXACT_ACTIVATIONS[activation]  # a central difference is good to 1e-10
    return (smooth(z + step, 0) - smooth(z - step, 0)) / (2 * step)


def _single(values: Any) -> np.ndarray:
    """Rounded to fp32."""
    return np.asarray(values).astype(np.float32).astype(np.float64)


class NormReference(Reference[Norm]):
    operation = "norm"

    @staticmethod
    def random_problem(chance: Random, max_elements: int = SMALL_ELEMENTS) -> Norm:
        def size(*usual: int) -> int:
            is_usual = chance.random() < 0.7
            return chance.choice(usual) if is_usual else round(max_elements ** (chance.random() * 0.7))

        while True:
            dtype, kind = chance.choice(DTYPES), chance.choices(KINDS, (4, 4, 1, 1))[0]
            n, groups = size(1, 2, 3, 8, 33), size(1, 2, 3, 8, 32)
            pixels = size(1, 4, 9, 49, 64, 196, 256, 1000)
            c = groups * size(1, 1, 2, 4, 5, 8, 10, 24)
            if n * c * pixels <= max_elements:
                break
        beside_x = ("fp32", dtype)
        out_dtypes = DTYPES if dtype == "fp32" else beside_x
        shared: dict[str, Any] = {"kind": kind, "dtype": dtype, "n": n, "c": c, "pixels": pixels}
        shared |= {
            "channels_last": chance.random() < 0.5,
            "parameter_dtype": chance.choice(beside_x),
            "alignment_bytes": max(ELEMENT_BYTES[dtype], chance.choice((16,) * 9 + (2, 4, 8))),
        }
        if kind == "bias":
            return Norm(**shared, direction="bwd")
        return Norm(
            **shared,
            direction=(direction := "fwd" if kind == "pixel" else chance.choice(DIRECTIONS)),
            groups=groups,
            training=kind != "batch" or chance.random() < 0.75,
            weight=chance.random() < 0.8,
            bias=chance.random() < 0.8,
            running=kind == "batch" and n * pixels > 1 and chance.random() < 0.7,
            residual=kind != "pixel" and chance.random() < 0.3,
            activation=chance.choice((None, None, "relu", chance.choice(ACTIVATIONS))),
            parameter_gradients=chance.random() < 0.8,
            statistics_dtype=chance.choice(beside_x),
            out_dtype=chance.choice(out_dtypes) if chance.random() < 0.2 else None,
            shift=(direction, kind) == ("fwd", "group") and n < 4,
        )

    def value_range(self, operand: str) -> tuple[float, float]:
        if operand == "dy" and self.problem.parameter_dtype == "fp16":  # a mean would overflow dbias
            return -1.0, 1.0
        return _VALUE_RANGES.get(operand, (-1.0, 1.0))

    def _grouped(self, name: str, array: np.ndarray) -> np.ndarray:
        """In float64, along those of (image, group, channel in the group, pixel) that the operand has."""
        problem = self.problem
        if array.shape != problem.shape(name):
            raise ValueError(f"{name} must have the shape {problem.shape(name)}, not {array.shape}")
        channels = 1 if name in ("mean", "inverse_deviation") else problem.c // problem.groups
        pixels = problem.pixels if array.ndim == 3 else 1
        return array.astype(np.float64).reshape(-1, problem.groups, channels, pixels)

    def _average(self, values: np.ndarray) -> np.ndarray:
        return values.mean((0, 3) if self.problem.kind == "batch" else (2, 3), keepdims=True)

    def exact(self, operands: Mapping[str, Any]) -> dict[str, np.ndarray]:
        problem = self.problem
        values: dict[str, Any] = {"weight": 1.0, "bias": 0.0, "residual": 0.0}
        values |= {name: _single(operands.get(name, default)) for name, default in problem.scalars.items()}
        values |= {name: self._grouped(name, operands[name]) for name in (*problem.inputs, *problem.updated)}
        results = self._forward(values) if problem.direction == "fwd" else self._backward(values)
        return {name: results[name].reshape(problem.shape(name)) for name in problem.written}

    def _forward(self, values: Mapping[str, Any]) -> dict[str, np.ndarray]:
        problem, x = self.problem, values["x"] + values.get("shift", 0)
        mean = self._average(x) if problem.training else values["running_mean"]
        variance = self._average((x - mean) ** 2) if problem.training else values["running_variance"]
        inverse = (variance + values["epsilon"]) ** -0.5
        normalised = (x - mean) * inverse
        if problem.kind == "pixel":
            length = np.linalg.norm(x, axis=1, keepdims=True)
            normalised = x / np.maximum(length, values["epsilon"]) * values["gain"]
        y = normalised * values["weight"] + values["bias"] + values["residual"]
        if problem.activation:
            y = EXACT_ACTIVATIONS[problem.activation](y, values["negative_slope"])
        results = {"y": y, "mean": mean, "inverse_deviation": inverse}
        results["affine"] = np.stack(np.broadcast_arrays(values["weight"], values["bias"]))
        if problem.updated:
            unbiased = variance * problem.count / (problem.count - 1)
            for name, seen in zip(problem.updated, (mean, unbiased), strict=True):
                results[name] = values[name] + values["momentum"] * (seen - values[name])
        return results

    def _backward(self, values: Mapping[str, Any]) -> dict[str, np.ndarray]:
        if self.problem.kind == "bias":
            return {"dbias": values["dy"].sum((0, 3))}
        problem, x, weight, dz = self.problem, values["x"], values["weight"], values["dy"]
        if problem.training:
            mean, inverse = values["mean"], values["inverse_deviation"]
        else:  # rounded as the forward pass rounds it, for the sake of the kinks
            mean = values["running_mean"]
            inverse = _single(1 / _single(np.sqrt(_single(values["running_variance"] + values["epsilon"]))))
        if problem.activation:
            z_weight, bias = values.get("affine", (weight, values["bias"]))
            z = _single(_single(x - mean) * _single(z_weight * inverse) + bias)
            z = values.get("y", _single(z + values["residual"]))
            dz = dz * _slope(problem.activation, z, values["negative_slope"])
        normalised, scaled = (x - mean) * inverse, dz * weight
        if problem.training:
            scaled = scaled - self._average(scaled) - normalised * self._average(scaled * normalised)
        sums = {"dweight": (dz * normalised).sum((0, 3)), "dbias": dz.sum((0, 3))}
        return {"dx": scaled * inverse, "dresidual": dz, **sums}

    def gpu_plan(self) -> Plan:
        problem = self.problem
        planes, statistics = problem.n * problem.c, problem.elements("mean")
        parts = min(problem.pixels, ceil_div(_THREADS_TO_FILL_A_GPU, planes))
        params: dict[str, Any] = dict.fromkeys((*_KERNEL_READS, *map(exact_buffer, _KERNEL_WRITES)))
        for name in (*problem.inputs, *problem.updated):
            params[name] = {"data": Pointer(name), "dtype": TYPES[problem.operand_dtype(name)].code}
        sizes = "n", "c", "pixels", "groups", "channels_last", "training"
        params |= {
            **{name: Pointer(name) for name in map(exact_buffer, problem.written)},
            **{name: Scalar(name) for name in problem.scalars},
            **{name: getattr(problem, name) for name in sizes},
            "is_batch": problem.kind != "group",
            "activation": (None, *ACTIVATIONS).index(problem.activation),
            "parts": parts,
            "averages": Pointer("workspace"),
            "part_sums": Pointer("workspace", 16 * statistics),
        }
        stage_items = (planes * parts, max(statistics, problem.c), problem.elements("x"))
        stages = {3: problem.n * problem.pixels} if problem.kind == "pixel" else dict(enumerate(stage_items))
        if problem.kind == "bias":  # it has no dx
            del stages[2]
        kernel, launches = Kernel.of(_SOURCE), []
        for stage, items in stages.items():
            grid = min(ceil_div(items, _THREADS), 2**20), 1, 1
            launches.append(Launch(kernel, grid, _THREADS, params | {"stage": stage, "items": items}))
        return Plan(tuple(launches), 16 * (statistics + planes * parts))

    def _offset_deviations(self, operands: Mapping[str, np.ndarray] | None) -> float:
        """The largest mean, in deviations. Rounding it to fp32 moves even a right y by so many steps."""
        problem, epsilon = self.problem, self.problem.scalars["epsilon"]
        if operands:
            x = self._grouped("x", operands["x"])
            x += self._grouped("shift", operands["shift"]) if problem.shift else 0
            mean = self._average(x)
            return float((abs(mean) / np.sqrt(self._average((x - mean) ** 2) + epsilon)).max())
        # Among many groups of very few test values, some lie close together by chance.
        return min((1e6 * problem.elements("mean")) ** (1 / max(problem.count - 1, 1)), epsilon**-0.5)

    def tolerance(self, name: str, operands: Mapping[str, np.ndarray] | None = None) -> Tolerance:
        problem = self.problem

        def size(operand: str, absent: float = 0.0) -> float:
            """The root mean square."""
            if operand not in (*problem.inputs, *problem.updated):
                return absent
            low, high = self.value_range(operand)
            of_test_values = (low**2 + low * high + high**2) / 3
            return math.sqrt(mean_square(operands[operand]) if operands else of_test_values)

        dtypes = [problem.operand_dtype(name)]
        match name:
            case "y":
                typical = math.hypot(size("weight", 1), size("bias"), size("residual"))
                if problem.kind == "pixel":  # the gain of a test is 1
                    typical = math.hypot(size("weight", 1) / math.sqrt(problem.c), size("bias"))
            case "dx":
                inverse = size("inverse_deviation") if problem.training else size("running_variance") ** -0.5
                typical = size("dy") * size("weight", 1) * inverse
                if problem.residual:  # it may be made from the rounded dresidual
                    dtypes.append(problem.result_dtype)
            case "dresidual":
                typical = size("dy")
            case "dweight" | "dbias":
                typical = size("dy") * math.sqrt(problem.n * problem.pixels)
            case "mean" | "running_mean":
                typical = size("x")
            case _:  # the other statistics are sums of positive terms, which cannot cancel
                typical = 0.0
        norm, share = (sum(limits) for limits in zip(*(LIMITS[dtype] for dtype in dtypes), strict=True))
        subtracts_mean = problem.training and problem.kind != "pixel"
        if subtracts_mean and name in ("y", "inverse_deviation", "running_variance"):
            rounding = _FP32_STEP * self._offset_deviations(operands)
            norm, share = norm + rounding, share + 4 * rounding
        # A result that cancels is held to the size of its terms.
        least_norm = typical * max(4, math.sqrt(problem.elements(name)) / 2)
        return Tolerance(norm, 2 * norm, share * typical, least_norm)
