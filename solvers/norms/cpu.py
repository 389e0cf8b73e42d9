"""`norm-numpy`: any norm on the CPU."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from solvers.cpu.arithmetic import activated
from solvers.device import Device
from solvers.ops.norm import Norm
from solvers.plan import HostCall, Plan
from solvers.solver import APPLICABLE, Applicability, Config, Solver, refuse

_GELU_TANH = (1.5957691216, 1.5957691216 * 0.044715)  # GELU is about z * sigmoid(a z + b z^3)


def _through_activation(activation: str, dy: np.ndarray, z: np.ndarray, negative_slope: float) -> np.ndarray:
    match activation:
        case "relu":
            return np.where(z <= 0, 0, dy)
        case "relu6":
            return np.where((z <= 0) | (z >= 6), 0, dy)
        case "leaky_relu":
            return np.where(z > 0, dy, dy * negative_slope)
        case "hardswish":
            return np.where(z <= -3, 0, np.where(z >= 3, dy, dy * (z / 3 + 0.5)))
        case "gelu":
            below = np.where(z == 0, 0.5, activated("gelu", z, 0) / z)
            return dy * (below + z * np.exp(-z * z / 2) / np.sqrt(2 * np.pi))
    linear, cubic = (1, 0) if activation == "silu" else _GELU_TANH
    sigmoid = 1 / (1 + np.exp(-z * (linear + cubic * z * z)))
    return dy * sigmoid * (1 + z * (1 - sigmoid) * (linear + 3 * cubic * z * z))


class _Call:
    """Works in fp32 and sums in float64. Values for each channel are shaped (images or 1, c, 1)."""

    def __init__(self, problem: Norm, arrays: Mapping[str, Any]) -> None:
        self.problem = problem
        self.scalars = {name: np.float32(arrays.get(name, value)) for name, value in problem.scalars.items()}
        self.values: dict[str, Any] = {"weight": np.float32(1), "bias": np.float32(0)}
        for name in (*problem.inputs, *problem.updated):
            values = arrays[name].astype(np.float32, copy=False)
            self.values[name] = values if values.ndim == 3 else self.by_channel(values)
        if problem.shift:
            self.values["x"] = self.values["x"] + self.values["shift"]
        self.affine = self.values.get("affine", (self.values["weight"], self.values["bias"]))

    def by_channel(self, values: np.ndarray) -> np.ndarray:
        return values.repeat(self.problem.c // values.shape[-1], -1).reshape(-1, self.problem.c, 1)

    def by_group(self, values: np.ndarray) -> np.ndarray:
        return values[:, :: self.problem.c // self.problem.groups]

    def average(self, values: np.ndarray) -> np.ndarray:
        problem = self.problem
        sums = values.sum((0, 2) if problem.kind == "batch" else 2, np.float64)
        return self.by_channel(sums.reshape(*problem.shape("mean"), -1).sum(-1) / problem.count)

    def inverse_deviation(self, variance: np.ndarray) -> np.ndarray:
        return 1 / np.sqrt(variance.astype(np.float32) + self.scalars["epsilon"])

    def before_activation(self, centred: np.ndarray, inverse: np.ndarray) -> np.ndarray:
        weight, bias = self.affine
        scale = (weight * inverse).astype(np.float64)  # so that it rounds once, as an FMA does
        return (centred * scale + bias).astype(np.float32) + self.values.get("residual", 0)

    def forward(self) -> dict[str, np.ndarray]:
        problem, values = self.problem, self.values
        mean = self.average(values["x"]).astype(np.float32) if problem.training else values["running_mean"]
        centred = values["x"] - mean
        variance = self.average(centred * centred) if problem.training else values["running_variance"]
        inverse = self.inverse_deviation(variance)
        z, scale = self.before_activation(centred, inverse), values["weight"] * inverse
        if np.isinf(scale).any():  # PyTorch's CPU kernels scale x and the mean apart, and so have NaNs here
            z = np.where(np.isinf(scale), values["x"] * scale - mean * scale + z, z)
        results = {
            "y": activated(problem.activation, z, float(self.scalars["negative_slope"])),
            "mean": self.by_group(mean),
            "inverse_deviation": self.by_group(inverse),
            "affine": np.stack(np.broadcast_arrays(*self.affine)),
        }
        if problem.updated:
            momentum, unbiased = self.scalars["momentum"], variance * problem.count / (problem.count - 1)
            for name, seen in (("running_mean", mean), ("running_variance", unbiased)):
                results[name] = (1 - momentum) * values[name] + momentum * seen
        return results

    def over_channels(self) -> dict[str, np.ndarray]:
        x, scalars = self.values["x"], self.scalars
        length = np.sqrt((x * x).sum(1, np.float64, keepdims=True))
        z = self.before_activation(x, scalars["gain"] / np.maximum(length, scalars["epsilon"]))
        return {"y": activated(self.problem.activation, z, float(scalars["negative_slope"]))}

    def backward(self) -> dict[str, np.ndarray]:
        problem, values, dz = self.problem, self.values, self.values["dy"]
        if problem.kind == "bias":
            return {"dbias": dz.sum((0, 2), np.float64)}
        if problem.training:
            mean, inverse = values["mean"], values["inverse_deviation"]
        else:
            mean, inverse = values["running_mean"], self.inverse_deviation(values["running_variance"])
        centred = values["x"] - mean
        if problem.activation:
            z = values["y"] if "y" in values else self.before_activation(centred, inverse)
            dz = _through_activation(problem.activation, dz, z, float(self.scalars["negative_slope"]))
        normalised, scaled = centred * inverse, dz * values["weight"]
        if problem.training:
            scaled = scaled - self.average(scaled) - normalised * self.average(scaled * normalised)
        dweight, dbias = (terms.sum((0, 2), np.float64) for terms in (dz * normalised, dz))
        return {"dx": scaled * inverse, "dresidual": dz, "dweight": dweight, "dbias": dbias}


def _run(problem: Norm, arrays: Mapping[str, Any]) -> None:
    with np.errstate(all="ignore"):  # overflow and NaN pass in silence, as they do on a GPU
        call = _Call(problem, arrays)
        forward = call.over_channels if problem.kind == "pixel" else call.forward
        results = forward() if problem.direction == "fwd" else call.backward()
        for name in problem.written:  # the running statistics come last
            arrays[name][...] = results[name].reshape(problem.shape(name))


class NumpyNorm(Solver[Norm]):
    name = "norm-numpy"
    operation = "norm"
    understands = ("shift",)

    def is_applicable(self, problem: Norm, device: Device) -> Applicability:
        return refuse("it runs on the CPU") if device.is_gpu else APPLICABLE

    def cost_us(self, problem: Norm, device: Device, config: Config) -> float:
        return 60 + 80 * problem.elements("x") / device.bytes_per_us

    def plan(self, problem: Norm, device: Device, config: Config) -> Plan:
        return Plan((HostCall(partial(_run, problem)),))
