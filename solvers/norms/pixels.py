"""`norm-pixels`: the norm over each pixel's channels."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, NamedTuple

from solvers.device import Device
from solvers.norms.launches import elementwise_macros, pointer_to
from solvers.norms.tiling import MAX_ROWS, WARP_THREADS, aligned_elements
from solvers.ops.norm import Norm
from solvers.plan import Kernel, Launch, Plan, Scalar, ceil_div, round_up
from solvers.solver import APPLICABLE, Applicability, Config, Solver, refuse

_SOURCE = Path(__file__).with_name("norm_pixels.cu")
_MAX_HELD = 8
_MAX_THREADS = 512


class _Patch(NamedTuple):
    """What one thread holds."""

    channels_last: bool
    vector: int
    channels: int
    pixels: int

    @classmethod
    def of(cls, problem: Norm, held: int) -> "_Patch":
        channels_last = problem.channels_last or problem.pixels == 1
        vector = math.gcd(aligned_elements(problem), problem.c if channels_last else problem.pixels)
        return cls(channels_last, vector, *((vector, held) if channels_last else (held, vector)))


def _tile(problem: Norm, config: Config) -> tuple[int, int]:
    """How many threads of a block lie along the channels, and how many along the pixels."""
    patch = _Patch.of(problem, config["held"])
    lanes = ceil_div(problem.c, patch.channels)
    columns = config["threads"] // lanes
    if not patch.channels_last and columns > 8:  # so that a block takes whole lines of 128 bytes
        columns -= columns % 8
    return lanes, columns


class PixelNorm(Solver[Norm]):
    """A block of at most `threads` threads holds all channels of some pixels, `held` vectors in a thread."""

    name = "norm-pixels"
    operation = "norm"
    parameters: ClassVar[Mapping[str, tuple[int, ...]]] = {
        "threads": (64, 128, 256, _MAX_THREADS),
        "held": (4, _MAX_HELD),
    }

    def is_applicable(self, problem: Norm, device: Device) -> Applicability:
        if not device.is_gpu:
            return refuse("it needs a GPU")
        if problem.kind != "pixel":
            return refuse("the norm is not over each pixel's channels")
        if problem.n * problem.pixels > MAX_ROWS:
            return refuse("there are more than 2^30 pixels")
        if problem.c > (max_channels := _MAX_THREADS * _Patch.of(problem, _MAX_HELD).channels):
            return refuse(f"a block holds at most {max_channels} channels")
        return APPLICABLE

    def is_valid(self, problem: Norm, device: Device, config: Config) -> bool:
        return _tile(problem, config)[1] > 0

    def cost_us(self, problem: Norm, device: Device, config: Config) -> float:
        """Short runs waste bandwidth. Many small blocks in an SM hide one another's barriers."""
        patch, (lanes, columns) = _Patch.of(problem, config["held"]), _tile(problem, config)
        run_bytes = patch.vector * problem.element_bytes * columns * (lanes if patch.channels_last else 1)
        splits_sectors = not patch.channels_last and run_bytes % 32 > 0
        waste = 16 / run_bytes + 0.5 * splits_sectors + config["threads"] / 10_000 + config["held"] / 40
        return 2 + problem.total_bytes / device.bytes_per_us * (1 + waste)

    def plan(self, problem: Norm, device: Device, config: Config) -> Plan:
        patch, (lanes, columns) = _Patch.of(problem, config["held"]), _tile(problem, config)
        plane_places = problem.pixels // (1 if patch.channels_last else patch.vector)
        params = {
            **{name: pointer_to(problem, name) for name in ("x", "y", "weight", "bias")},
            **{name: Scalar(name) for name in ("gain", "epsilon", "negative_slope")},
            "lanes": lanes,
            "columns": columns,
            "plane_vectors": plane_places,
            "channels": problem.c,
            "places": problem.n * plane_places,
        }
        kernel = Kernel.of(
            _SOURCE,
            **elementwise_macros(problem),
            channels_last=patch.channels_last,
            vector=patch.vector,
            held=config["held"],
        )
        tile_pixels = columns * patch.pixels
        grid = (ceil_div(problem.n * problem.pixels, tile_pixels), 1, 1)
        shared_bytes = 4 * tile_pixels * (1 + (lanes | 1))
        return Plan((Launch(kernel, grid, round_up(lanes * columns, WARP_THREADS), params, shared_bytes),))
