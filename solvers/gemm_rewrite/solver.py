"""When a convolution is a GEMM, and which of the library's algorithms runs it."""

from functools import partial

from solvers.cpu.arithmetic import host_plan
from solvers.cpu.gemm import convolve_as_gemm
from solvers.device import Device
from solvers.gemm_rewrite.gemm import as_gemm
from solvers.plan import Plan
from solvers.problem import Problem
from solvers.solver import APPLICABLE, Applicability, Config, Solver, refuse


class GemmRewrite(Solver):
    name = "gemm-rewrite"

    def is_applicable(self, problem: Problem, device: Device) -> Applicability:
        if problem.taps > 1:
            return refuse("needs a 1x1 or 1x1x1 filter")
        if max(problem.stride) > 1:
            return refuse("needs a stride of 1")
        if any(problem.pad) or problem.output != problem.input:
            return refuse("needs no padding")
        if problem.groups > 1:
            return refuse("needs one group")
        if problem.dtype == "int8" and problem.has_epilogue:
            return refuse("pointwise work is never folded into a quantised GEMM")
        return refuse("runs on the CPU only") if device.is_gpu else APPLICABLE

    def cost_us(self, problem: Problem, device: Device, config: Config) -> float:
        return 30 + problem.flops / device.tensor_flops_per_us + problem.total_bytes / device.bytes_per_us

    def plan(self, problem: Problem, device: Device, config: Config) -> Plan:
        return host_plan(problem, partial(convolve_as_gemm, problem, as_gemm(problem)))
