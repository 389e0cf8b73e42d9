"""The two GPU kernels of `direct`: how a config divides a problem among threads, and what that costs."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from solvers.device import Device
from solvers.direct.partials import gradient_params, plan_with_sum, summing_cost_us
from solvers.direct.roles import Roles, vector_elements
from solvers.ops.conv import Conv
from solvers.plan import Kernel, Launch, Plan, Pointer, ceil_div, epilogue_params, round_up, type_macros
from solvers.problem import MAX_SIZE
from solvers.solver import Config

_FOLDER = Path(__file__).parent
_THREADS = 256
CLOCKS_PER_US = 1700
_LOAD_LATENCY_US = 0.25


@dataclass(frozen=True)
class _Work:
    items: int
    lanes: int
    steps: float  # of one thread

    def launch(self, kernel: Kernel, **params: Any) -> Launch:
        blocks = ceil_div(self.items * self.lanes, _THREADS)
        rows = ceil_div(blocks, MAX_SIZE)
        work = {
            "items": self.items,
            "lane_bits": self.lanes.bit_length() - 1,
            "steps_per_block": max(16, math.isqrt(int(self.steps))),
        }
        return Launch(kernel, (ceil_div(blocks, rows), rows, 1), _THREADS, {"work": work, **params})

    def cost_us(
        self, problem: Conv, device: Device, instructions: float, cache_lines: float, slowdown: float
    ) -> float:
        """From a step's instructions, and the cache lines that a warp's step touches."""
        warps_per_sm = ceil_div(self.items * self.lanes, 32) / device.sm_count
        clocks = 100 + slowdown * self.steps * max(instructions / 3, cache_lines)
        latency_us = slowdown * self.steps * _LOAD_LATENCY_US * max(1, warps_per_sm / 40)
        memory_us = 1.3 * problem.total_bytes / device.bytes_per_us
        return 3 + max(warps_per_sm * clocks / CLOCKS_PER_US, latency_us, memory_us)


def _channel_vector(problem: Conv, operand: str, tile: int, per_group: int) -> int:
    contiguous = problem.strides(operand)[1] == 1 and problem.strides("w")[1] == 1
    return vector_elements(problem, operand, tile) if contiguous and per_group % tile == 0 else 1


class Gather:
    """Forward and backward-data."""

    def __init__(self, problem: Conv, device: Device, config: Config) -> None:
        self.problem, self.device = problem, device
        roles = self.roles = Roles(problem)
        self.results = min(config["channels"], roles.results_per_group)
        self.sources = next(count for count in (8, 4, 3, 2, 1) if roles.sources_per_group % count == 0)
        self.source_vector = _channel_vector(problem, roles.source, self.sources, roles.sources_per_group)
        self.result_vector = _channel_vector(problem, roles.result, self.results, roles.results_per_group)
        self.tiles_per_group = ceil_div(roles.results_per_group, self.results)
        items = problem.elements(roles.result) // roles.results_per_group * self.tiles_per_group
        steps = roles.taps_hit * ceil_div(roles.sources_per_group, self.sources * config["lanes"])
        self.work = _Work(items, config["lanes"], steps)

    def cost_us(self) -> float:
        problem, lanes, products = self.problem, self.work.lanes, self.sources * self.results
        source_loads = self.sources / self.source_vector
        weight_loads = products / (self.result_vector if self.roles.backward else self.source_vector)
        conversions = 0 if problem.dtype == "fp32" else self.sources + products
        instructions = 20 + 3 * (source_loads + weight_loads) + conversions + products
        # How many places in the source and in the filter a warp reads at once.
        if problem.strides(self.roles.result)[1] == 1:
            tiles = min(32 / lanes, self.tiles_per_group * problem.groups)
            spread = max(1, lanes / 8)
            source_places = spread * 32 / lanes / tiles
            if self.roles.backward:
                weight_places = lanes * max(1, tiles / 8)
            elif problem.strides("w")[0] * self.results * problem.element_bytes % 512 == 0:
                weight_places = spread * 26 / lanes if tiles > 1 else spread  # the filters share cache banks
            else:
                weight_places = spread * max(1, tiles / 3)
        else:
            source_places, weight_places = 1 + lanes, lanes
        cache_lines = source_loads * source_places + weight_loads * weight_places
        # Neighbouring columns of a strided backward-data hit different taps, and take turns.
        turns = problem.stride[2] if self.roles.backward and not problem.channels_last else 1
        slowdown = 1.2 * turns if self.roles.backward else 1
        return self.work.cost_us(problem, self.device, instructions, cache_lines, slowdown)

    def plan(self) -> Plan:
        problem, roles = self.problem, self.roles
        kernel = Kernel.of(
            _FOLDER / "direct_gather.cu",
            **type_macros(problem, finishes=True),
            backward=roles.backward,
            results=self.results,
            sources=self.sources,
            result_vector=self.result_vector,
            source_vector=self.source_vector,
            ragged=roles.results_per_group % self.results > 0,
        )
        axes = [roles.axis_params(axis) for axis in range(3)]

        def steps(name: str, operand: str) -> list[int]:
            # A step that leaves the tensor is never taken, and is capped so that it fits in 64 bits.
            pairs = zip(axes, problem.strides(operand)[2:], strict=True)
            return [min(axis[name] * stride, problem.elements(operand)) for axis, stride in pairs]

        launch = self.work.launch(
            kernel,
            source=Pointer(roles.source),
            weights=Pointer("w"),
            result=Pointer(roles.result),
            epilogue=epilogue_params(problem),
            axes=axes,
            result_sizes=problem.shape(roles.result)[2:],
            tiles=self.tiles_per_group * problem.groups,
            tiles_per_group=self.tiles_per_group,
            filter_strides=roles.filter_strides(),
            source_strides=problem.strides(roles.source),
            result_strides=problem.strides(roles.result),
            source_steps=[-step if roles.backward else step for step in steps("source_step", roles.source)],
            weight_steps=steps("tap_step", "w"),
            sources_per_group=roles.sources_per_group,
            results_per_group=roles.results_per_group,
            channels_last=problem.channels_last,
        )
        return Plan((launch,))


class WeightGradient:
    """Backward-weights, with y's pixels split until the GPU is full."""

    def __init__(self, problem: Conv, device: Device, config: Config) -> None:
        self.problem, self.device = problem, device
        c, k, lanes = problem.c // problem.groups, problem.k // problem.groups, config["lanes"]
        self.c_tile = min(config["channels"], c)
        self.k_tile = min(config["channels"], k, 32 // self.c_tile)
        self.c_vector = _channel_vector(problem, "x", self.c_tile, c)
        self.k_vector = _channel_vector(problem, "y", self.k_tile, k)
        self.c_tiles, self.k_tiles = ceil_div(c, self.c_tile), ceil_div(k, self.k_tile)
        tiles = problem.groups * self.c_tiles * self.k_tiles * problem.taps
        self.pixels = problem.elements("y") // problem.k
        splits = min(ceil_div(4096 * device.sm_count, tiles * lanes), ceil_div(self.pixels, 16 * lanes), 4096)
        self.pixels_per_split = round_up(ceil_div(self.pixels, splits), lanes)
        self.splits = ceil_div(self.pixels, self.pixels_per_split)
        self.work = _Work(tiles * self.splits, lanes, self.pixels_per_split / lanes)

    def cost_us(self) -> float:
        problem, lanes = self.problem, self.work.lanes
        loads = self.c_tile / self.c_vector + self.k_tile / self.k_vector
        row_change = 70 * min(1, lanes / problem.output[2])
        instructions = 25 + row_change + 4 * loads + self.c_tile * self.k_tile
        places = 1 + lanes if problem.strides("x")[1] == 1 else 1 + 32 / lanes
        summing_us = summing_cost_us(problem, self.device, self.splits)
        # A large tile's registers leave few warps to hide the loads.
        slowdown = 1.15 + self.c_tile * self.k_tile / (28 if problem.channels_last else 80)
        return self.work.cost_us(problem, self.device, instructions, loads * places, slowdown) + summing_us

    def plan(self) -> Plan:
        problem = self.problem
        c, k = problem.c // problem.groups, problem.k // problem.groups
        kernel = Kernel.of(
            _FOLDER / "direct_weights.cu",
            **type_macros(problem, finishes=False),
            c_tile=self.c_tile,
            k_tile=self.k_tile,
            c_vector=self.c_vector,
            k_vector=self.k_vector,
            ragged=c % self.c_tile + k % self.k_tile > 0,
        )
        geometry = ("filter", "output", "input", "pad", "stride", "dilation", "groups", "channels_last")
        launch = self.work.launch(
            kernel,
            x=Pointer("x"),
            y=Pointer("y"),
            gradient=gradient_params(problem, self.splits),
            **{name: getattr(problem, name) for name in geometry},
            **{f"{name}_strides": problem.strides(name) for name in "xyw"},
            c_tiles=self.c_tiles,
            k_tiles=self.k_tiles,
            pixels=self.pixels,
            pixels_per_split=self.pixels_per_split,
            c_per_group=c,
            k_per_group=k,
        )
        return plan_with_sum(problem, launch, self.splits)
