"""A 1x1 depthwise convolution only multiplies each channel by a number."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np

from solvers import (
    APPLICABLE,
    Applicability,
    Config,
    Conv,
    Device,
    HostCall,
    Kernel,
    Launch,
    Plan,
    Pointer,
    Solver,
    element_constants,
    refuse,
)

SOURCE = Path(__file__).with_name("channel_scale.cu")


def scale_on_cpu(arrays: Mapping[str, np.ndarray]) -> None:
    np.multiply(arrays["x"], arrays["w"].swapaxes(0, 1), out=arrays["y"])


class ChannelScale(Solver):
    name = "channel-scale"
    parameters: ClassVar[Mapping[str, tuple[int, ...]]] = {"threads": (128, 256, 512)}

    def is_applicable(self, problem: Conv, device: Device) -> Applicability:
        if problem.direction != "fwd" or problem.dtype == "int8" or problem.has_epilogue:
            return refuse("computes plain floating-point forward convolutions")
        if not problem.c == problem.k == problem.groups or problem.taps > 1:
            return refuse("needs a 1x1 depthwise filter")
        if any(problem.pad) or max(problem.stride) > 1 or problem.output != problem.input:
            return refuse("needs no padding and a stride of 1")
        if problem.elements("x") >= 2**31:
            return refuse("indexes in 32 bits")
        return APPLICABLE

    def is_valid(self, problem: Conv, device: Device, config: Config) -> bool:
        return device.is_gpu or config["threads"] == 128  # the CPU has nothing to tune

    def cost_us(self, problem: Conv, device: Device, config: Config) -> float:
        return 5 * problem.floor_us(device)  # cautious, so that it only runs once tuning has seen it win

    def plan(self, problem: Conv, device: Device, config: Config) -> Plan:
        if not device.is_gpu:
            return Plan((HostCall(scale_on_cpu),))
        params = {
            **{name: Pointer(name) for name in "xwy"},
            "elements": problem.elements("x"),
            "channels": problem.c,
            "channel_stride": problem.strides("x")[1],
        }
        grid = (math.ceil(problem.elements("x") / config["threads"]), 1, 1)
        return Plan(
            (Launch(Kernel.of(SOURCE, **element_constants(problem)), grid, config["threads"], params),)
        )
