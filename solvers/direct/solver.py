"""`direct`: the convolution as it is defined, for every valid problem."""

from functools import partial
from typing import ClassVar

from solvers.cpu.arithmetic import host_plan
from solvers.cpu.direct import by_taps_cost_us, convolve_by_taps
from solvers.device import Device
from solvers.direct.launches import Gather, WeightGradient
from solvers.direct.roles import Roles
from solvers.ops.conv import OPTIONAL_FEATURES, Conv
from solvers.plan import Plan
from solvers.solver import APPLICABLE, Applicability, Config, Solver


def _on_gpu(problem: Conv, device: Device, config: Config) -> Gather | WeightGradient:
    return (WeightGradient if problem.direction == "bwd-weights" else Gather)(problem, device, config)


class Direct(Solver[Conv]):
    """A thread holds up to `channels` channels of the result, and `lanes` threads share each sum."""

    name = "direct"
    understands = OPTIONAL_FEATURES
    parameters: ClassVar = {"channels": (1, 4, 8), "lanes": (1, 8, 32)}

    def is_applicable(self, problem: Conv, device: Device) -> Applicability:
        return APPLICABLE

    def is_valid(self, problem: Conv, device: Device, config: Config) -> bool:
        if not device.is_gpu:
            return config["channels"] == config["lanes"] == 1
        roles = Roles(problem)
        channels, terms = roles.results_per_group, roles.sources_per_group
        if problem.direction == "bwd-weights":
            channels, terms = max(channels, terms), problem.elements("y") // problem.k
        return config["lanes"] <= terms and channels >= {1: 1, 4: 2, 8: 8}[config["channels"]]

    def cost_us(self, problem: Conv, device: Device, config: Config) -> float:
        if not device.is_gpu:
            return by_taps_cost_us(problem, device)
        return _on_gpu(problem, device, config).cost_us()

    def plan(self, problem: Conv, device: Device, config: Config) -> Plan:
        if not device.is_gpu:
            return host_plan(problem, partial(convolve_by_taps, problem))
        return _on_gpu(problem, device, config).plan()
