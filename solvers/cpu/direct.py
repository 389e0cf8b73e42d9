"""`direct` on the CPU: one product over the channels for each filter tap."""

import numpy as np

from solvers.cpu.arithmetic import Arrays
from solvers.cpu.windows import grouped_operands, multiply, tap_windows, ungrouped_result
from solvers.device import Device
from solvers.ops.conv import Conv


def _matrices(window: np.ndarray) -> np.ndarray:
    return window.reshape(*window.shape[:2], -1)


def convolve_by_taps(problem: Conv, arrays: Arrays) -> np.ndarray:
    x, w, y = operands = grouped_operands(problem, arrays)
    for tap, in_x, in_y in tap_windows(problem, [range(size) for size in problem.output]):
        x_part, w_part, y_part = x[..., *in_x], w[..., *tap], y[..., *in_y]
        if problem.direction == "fwd":
            y_part += multiply(np.ascontiguousarray(w_part), _matrices(x_part)).reshape(y_part.shape)
        elif problem.direction == "bwd-data":
            x_part += multiply(np.ascontiguousarray(w_part).mT, _matrices(y_part)).reshape(x_part.shape)
        else:
            w_part += multiply(_matrices(y_part), _matrices(x_part).mT)
    return ungrouped_result(problem, operands)


def by_taps_cost_us(problem: Conv, device: Device) -> float:
    moved_bytes = 4 * problem.elements("y") * (2 + problem.c / problem.k)
    tap_us = 15 + 2 * moved_bytes / device.bytes_per_us
    return 40 + problem.taps * tap_us + problem.flops / device.tensor_flops_per_us
