"""Applies an eval-mode batch norm in a convolution's epilogue, from the norm's live tensors."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from solvers.ops.conv import Conv
from solvers.plan import HostCall, Launch, LibraryCall, Plan, Pointer, Scalar, epilogue_params, per_channel

# The buffer that each field of `ChannelSources` (channel_terms.cuh) reads.
_SOURCES = {
    "scale": "norm_weight",
    "bias": "bias",
    "mean": "mean",
    "variance": "variance",
    "norm_bias": "norm_bias",
}
NORM_BUFFERS = frozenset(_SOURCES.values())


def with_norm(plan: Plan, problem: Conv, dtypes: Mapping[str, str]) -> Plan:
    """The same kernels, with (conv + bias - mean) * norm_weight / sqrt(variance + epsilon) + norm_bias
    in place of conv * scale + bias.

    The problem has a scale and a bias. `dtypes` gives the type of each of those five buffers that is
    present: fp32, or a 16-bit problem's own. They need only be aligned to their elements.
    """
    if not (problem.scale and problem.bias):
        raise ValueError(f"a norm takes the place of a scale and a bias, which {problem} lacks")
    if not {"mean", "variance"} <= dtypes.keys() <= NORM_BUFFERS:
        names = ", ".join(_SOURCES.values())
        raise ValueError(f"a norm has a mean and a variance, and at most {names}, not {', '.join(dtypes)}")
    for name, dtype in dtypes.items():
        if dtype != "fp32" and (dtype != problem.dtype or problem.is_quantised):
            raise TypeError(f"{name} must be fp32, or of the activations' 16-bit type, and is {dtype}")
    plain = epilogue_params(problem)
    sources = {field: per_channel(name, dtypes.get(name)) for field, name in _SOURCES.items()}
    normed = plain | {"channels": sources | {"epsilon": Scalar("epsilon")}}

    def swapped(fields: dict[str, Any]) -> dict[str, Any]:
        if fields == plain:
            return normed
        changed = {}
        for name, value in fields.items():
            if type(value) is dict:
                changed[name] = swapped(value)
            elif type(value) is Pointer and value.buffer in ("scale", "bias"):
                raise ValueError(f"a kernel must reach the {value.buffer} through `epilogue_params`")
        return fields | changed if changed else fields

    def step_with_norm(step: Launch | LibraryCall | HostCall) -> Launch | LibraryCall | HostCall:
        if isinstance(step, HostCall):
            return HostCall(partial(_run_with_norm, step.run, frozenset(dtypes)))
        return replace(step, params=swapped(dict(step.params))) if isinstance(step, Launch) else step

    return replace(plan, steps=tuple(map(step_with_norm, plan.steps)))


def _run_with_norm(
    run: Callable[[Mapping[str, Any]], None], present: frozenset[str], arrays: Mapping[str, Any]
) -> None:
    def values(name: str, absent: int = 0) -> Any:
        return arrays[name].astype(np.float32) if name in present else np.float32(absent)

    epsilon = np.float32(arrays.get("epsilon", Conv.scalars["epsilon"]))
    with np.errstate(all="ignore"):
        scale = values("norm_weight", 1) / np.sqrt(values("variance") + epsilon)
        offset = np.where(np.isinf(scale), values("bias"), 0)  # scaled apart, infinities could cancel to NaN
        shift = (values("bias") - offset - values("mean")) * scale + values("norm_bias")
    run({**arrays, "offset": offset, "scale": scale, "bias": shift})
