"""The roofline: a time that no plain kernel for a problem beats."""

from solvers.device import Device
from solvers.problem import Problem

_LAUNCH_US = 3.0
# What a product in this type costs, in 16-bit products. Exact fp32 takes three in TF32.
_PRODUCT_COSTS = {"tf32": 2, "fp32": 6}


def floor_us(problem: Problem, device: Device) -> float:
    """Its arithmetic at the peak rate, or each operand moved once, or one launch."""
    cost = _PRODUCT_COSTS.get("tf32" if problem.tf32 else problem.dtype, 1)
    arithmetic_us = cost * problem.flops / device.tensor_flops_per_us
    return max(arithmetic_us, problem.total_bytes / device.bytes_per_us, _LAUNCH_US)
