"""`direct`: the convolution as it is defined, for every valid problem."""

from functools import partial

from solvers.cpu.arithmetic import host_plan
from solvers.cpu.direct import by_taps_cost_us, convolve_by_taps
from solvers.device import Device
from solvers.plan import Plan
from solvers.problem import Problem
from solvers.solver import APPLICABLE, Applicability, Config, Solver, refuse


class Direct(Solver):
    name = "direct"

    def is_applicable(self, problem: Problem, device: Device) -> Applicability:
        return refuse("runs on the CPU only") if device.is_gpu else APPLICABLE

    def cost_us(self, problem: Problem, device: Device, config: Config) -> float:
        return by_taps_cost_us(problem, device)

    def plan(self, problem: Problem, device: Device, config: Config) -> Plan:
        return host_plan(problem, partial(convolve_by_taps, problem))
