"""A blocked im2col GEMM on the CPU."""

import itertools
import math
from functools import partial
from typing import ClassVar

import numpy as np

from solvers.cpu.arithmetic import Arrays, host_plan
from solvers.cpu.windows import grouped_operands, multiply, tap_windows, ungrouped_result
from solvers.device import Device
from solvers.ops.conv import OPTIONAL_FEATURES, Conv
from solvers.plan import Plan, ceil_div
from solvers.solver import APPLICABLE, Applicability, Config, Solver, refuse


def _block_shape(problem: Conv, block_kib: int) -> list[int]:
    """The largest box of y's (n, *pixels) whose patches fit in the block, and at least one pixel."""
    room = max(1, block_kib * 1024 // (4 * problem.c * problem.taps))
    shape: list[int] = []
    for size in reversed((problem.n, *problem.output)):
        shape.insert(0, min(size, room))
        room = max(1, room // size)
    return shape


def _convolve(problem: Conv, block_kib: int, arrays: Arrays) -> np.ndarray:
    x, w, y = operands = grouped_operands(problem, arrays)
    filters = w.reshape(*w.shape[:2], -1)
    cuts = [
        [range(start, min(size, start + step)) for start in range(0, size, step)]
        for size, step in zip(y.shape[2:], _block_shape(problem, block_kib), strict=True)
    ]
    for box in itertools.product(*cuts):
        images, depths, heights, widths = (slice(extent.start, extent.stop) for extent in box)
        x_part, y_part = x[:, :, images], y[:, :, images, depths, heights, widths]
        patches_shape = (*x.shape[:2], *problem.filter, *map(len, box))
        if problem.direction == "bwd-data":
            patches = multiply(filters.mT, y_part.reshape(*y.shape[:2], -1)).reshape(patches_shape)
            for tap, in_x, in_box in tap_windows(problem, box[1:]):
                x_part[..., *in_x] += patches[:, :, *tap, :, *in_box]
            continue
        patches = np.zeros(patches_shape, x.dtype)
        for tap, in_x, in_box in tap_windows(problem, box[1:]):
            patches[:, :, *tap, :, *in_box] = x_part[..., *in_x]
        columns = patches.reshape(problem.groups, filters.shape[2], -1)
        if problem.direction == "fwd":
            y_part[...] = multiply(filters, columns).reshape(y_part.shape)
        else:
            filters += multiply(y_part.reshape(*y.shape[:2], -1), columns.mT)
    return ungrouped_result(problem, operands)


class Im2colGemm(Solver[Conv]):
    """Gathers the patches of a block of pixels, so that one GEMM sums over all channels and taps."""

    name = "im2col-gemm"
    understands = OPTIONAL_FEATURES
    parameters: ClassVar = {"block_kib": (256, 1024, 4096, 16384)}

    def is_applicable(self, problem: Conv, device: Device) -> Applicability:
        return refuse("runs on the CPU only") if device.is_gpu else APPLICABLE

    def configs(self, problem: Conv, device: Device) -> list[Config]:
        by_shape = {tuple(_block_shape(problem, kib)): kib for kib in self.parameters["block_kib"][::-1]}
        return [{"block_kib": kib} for kib in sorted(by_shape.values())]

    def cost_us(self, problem: Conv, device: Device, config: Config) -> float:
        shape = _block_shape(problem, config["block_kib"])
        blocks = math.prod(map(ceil_div, (problem.n, *problem.output), shape))
        patch_bytes = 4 * problem.c * problem.taps * math.prod(shape)
        passes = 2 if patch_bytes <= 4 << 20 else 3  # larger blocks leave the cache
        moved_bytes = passes * patch_bytes + 4 * problem.elements("w")
        block_us = 30 + 4 * problem.taps + moved_bytes / device.bytes_per_us
        arithmetic_us = problem.flops / device.tensor_flops_per_us
        return 40 + blocks * block_us + arithmetic_us + 2 * problem.total_bytes / device.bytes_per_us

    def plan(self, problem: Conv, device: Device, config: Config) -> Plan:
        return host_plan(problem, partial(_convolve, problem, config["block_kib"]))
