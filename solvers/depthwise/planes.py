"""`depthwise-planes`: the filter's gradient where planes are so small that a thread takes whole ones."""

import itertools
import math
from pathlib import Path
from typing import ClassVar

from solvers.depthwise.launches import MAX_TERMS
from solvers.depthwise.solver import Depthwise
from solvers.depthwise.strip import max_channels
from solvers.depthwise.tiling import MAX_SHARED_BYTES
from solvers.device import SM_REGISTERS, Device
from solvers.direct.launches import CLOCKS_PER_US
from solvers.direct.partials import gradient_params, plan_with_sum, summing_cost_us
from solvers.ops.conv import Conv
from solvers.plan import Kernel, Launch, Plan, Pointer, ceil_div, element_constants
from solvers.solver import APPLICABLE, Applicability, Config, Solver, refuse

MAX_PIXELS, MAX_TAPS = 256, 49
MAX_UNROLLED_PRODUCTS = 5000
MAX_COUNT = 2**30
_SOURCE = Path(__file__).with_name("depthwise_planes.cu")
_SECTOR_BYTES = 32


def _registers(problem: Conv, channels: int) -> int:
    """For addresses and loads in flight, the rows of x that one row of y meets, and the sums."""
    rows = min(problem.input[1], (problem.filter[1] - 1) * problem.dilation[1] + 1)
    return 64 + channels * (rows * problem.input[2] + problem.taps)


def _block_images(config: Config) -> int:
    return config["images"] * config["threads"] // config["lanes"]


def _grid(problem: Conv, config: Config) -> tuple[int, int]:
    """The tiles of channels, and the splits of the batch."""
    tile_channels = config["lanes"] * config["channels"]
    return ceil_div(problem.c, tile_channels), ceil_div(problem.n, _block_images(config))


def _shared_bytes(problem: Conv, config: Config) -> int:
    return 4 * config["threads"] * config["channels"] * problem.taps


def _products_along(problem: Conv, axis: int) -> int:
    stride, dilation, pad = problem.stride[axis], problem.dilation[axis], problem.pad[axis]
    pairs = itertools.product(range(problem.output[axis]), range(problem.filter[axis]))
    return sum(0 <= position * stride + tap * dilation - pad < problem.input[axis] for position, tap in pairs)


class DepthwisePlanes(Solver[Conv]):
    """A thread takes `channels` channels of up to `images` images. In a block of `threads`, `lanes` lie
    along the channels. A block that takes the whole batch writes w at once, with no second launch."""

    name = "depthwise-planes"
    parameters: ClassVar = {
        "channels": (1, 2),
        "lanes": (4, 8, 16, 32),
        "threads": (128, 256, 512),
        "images": (1, 2, 4, 8, MAX_TERMS // MAX_PIXELS),
    }

    def is_applicable(self, problem: Conv, device: Device) -> Applicability:
        if problem.direction != "bwd-weights":
            return refuse(f"computes bwd-weights, not {problem.direction}")
        if device.compute_capability < 80:
            return refuse("needs a GPU from sm_80 on")
        if not (problem.c == problem.k == problem.groups and problem.channels_last and problem.rank == 2):
            return refuse("needs a plain depthwise layer, channels last, with at most two axes")
        if max(math.prod(problem.input), math.prod(problem.output)) > MAX_PIXELS or problem.taps > MAX_TAPS:
            return refuse(f"needs planes of at most {MAX_PIXELS} pixels, and at most {MAX_TAPS} taps")
        if math.prod(problem.output) * problem.taps > MAX_UNROLLED_PRODUCTS:
            return refuse(f"unrolls at most {MAX_UNROLLED_PRODUCTS} products of a pixel and a tap")
        if _registers(problem, 1) > 255:
            return refuse("the rows of x under the filter must fit in registers")
        if problem.c * max(problem.n, MAX_PIXELS) > MAX_COUNT:
            return refuse("counts planes, and offsets within an image, in 32 bits")
        return APPLICABLE

    def is_valid(self, problem: Conv, device: Device, config: Config) -> bool:
        return (
            config["channels"] <= max_channels(problem)
            and _registers(problem, config["channels"]) <= min(255, SM_REGISTERS // config["threads"])
            and _shared_bytes(problem, config) <= MAX_SHARED_BYTES
        )

    def configs(self, problem: Conv, device: Device) -> list[Config]:
        """Once a block takes the whole batch, more images change nothing."""
        distinct: dict[object, Config] = {}
        for config in super().configs(problem, device):
            shape = config["channels"], config["lanes"], config["threads"]
            distinct.setdefault((*shape, min(problem.n, _block_images(config))), config)
        return list(distinct.values())

    def cost_us(self, problem: Conv, device: Device, config: Config) -> float:
        channels, lanes, warps = config["channels"], config["lanes"], config["threads"] // 32
        tiles, splits = _grid(problem, config)
        rounds = ceil_div(min(problem.n, _block_images(config)), config["threads"] // lanes)
        sm_blocks = ceil_div(tiles * splits, device.sm_count)
        loads = math.prod(problem.input) + math.prod(problem.output)
        products = _products_along(problem, 1) * _products_along(problem, 2)
        instructions = rounds * (channels * (products + loads) + 2 * loads) + 6 * channels * problem.taps
        # Each of a warp's images is another cache line to a load.
        clocks = sm_blocks * warps * max(instructions / 4, rounds * loads * 32 / lanes)
        run_bytes = lanes * channels * problem.element_bytes
        busy_share = min(1, tiles * splits / device.sm_count) ** 0.5
        moved_bytes = problem.total_bytes * max(1, _SECTOR_BYTES / run_bytes) ** 0.5
        issue_us, memory_us = clocks / CLOCKS_PER_US, moved_bytes / device.bytes_per_us / busy_share
        return 3 + math.hypot(1.3 * issue_us, 1.2 * memory_us) + summing_cost_us(problem, device, splits)

    def plan(self, problem: Conv, device: Device, config: Config) -> Plan:
        tiles, splits = _grid(problem, config)
        axes = {"x": problem.input, "y": problem.output}
        axes |= {name: getattr(problem, name) for name in ("filter", "stride", "dilation", "pad")}
        geometry = {f"{name}_height": sizes[1] for name, sizes in axes.items()}
        geometry |= {f"{name}_width": sizes[2] for name, sizes in axes.items()}
        shape = {"lane_channels": config["channels"], "lanes": config["lanes"], "threads": config["threads"]}
        params = {
            "x": Pointer("x"),
            "y": Pointer("y"),
            "gradient": gradient_params(problem, splits),
            "images": problem.n,
            "channels": problem.c,
            "block_images": _block_images(config),
            "channel_tiles": tiles,
        }
        kernel = Kernel.of(_SOURCE, **element_constants(problem), **geometry, **shape)
        shared_bytes = _shared_bytes(problem, config)
        launch = Launch(kernel, (tiles * splits, 1, 1), config["threads"], params, shared_bytes)
        return plan_with_sum(problem, launch, splits)

    def plan_for_any_size(self, problem: Conv, device: Device, config: Config) -> Plan:
        """Every size of plane is a kernel of its own here."""
        tiled = Depthwise()
        if not tiled.is_applicable(problem, device):
            return self.plan(problem, device, config)
        return tiled.plan_for_any_size(problem, device, tiled.default_config(problem, device))
