"""Rough times of the norms' launches."""

import math

from solvers.device import Device
from solvers.norms.launches import PAIR_BYTES
from solvers.norms.tiling import Tiling

_SM_BYTES_PER_US = 5e4


def _moving_us(tiling: Tiling, device: Device, moved_bytes: float) -> float:
    view = tiling.view
    vector_bytes = view.vector * view.problem.element_bytes
    run_bytes = vector_bytes * (
        tiling.columns if view.by_rows else min(tiling.lanes, view.plane // view.vector)
    )
    resident = view.max_threads // tiling.threads
    rounds = math.ceil(tiling.blocks / device.sm_count)
    by_sm_us = (
        moved_bytes
        / tiling.blocks
        * rounds
        / _SM_BYTES_PER_US
        * (1 + 32 / run_bytes)
        * (16 / vector_bytes) ** 0.5
    )
    waves = math.ceil(rounds / resident)
    return max(moved_bytes / device.bytes_per_us * (1 + 8 / run_bytes), by_sm_us) + waves * (
        1 + tiling.steps / 10
    )


def split_us(tiling: Tiling, device: Device, merges: bool) -> float:
    problem = tiling.view.problem
    folded_bytes = (
        max(tiling.tile_channels, tiling.view.group_channels) * PAIR_BYTES * (1 if merges else tiling.splits)
    )
    folding_us = folded_bytes * math.ceil(tiling.blocks / device.sm_count) / 2e4
    return 3.5 + 3 * merges + folding_us + _moving_us(tiling, device, 1.5 * problem.total_bytes)


def on_chip_us(tiling: Tiling, device: Device, held_steps: int) -> float:
    return 1.5 + _moving_us(
        tiling, device, (1.5 - 0.5 * held_steps / tiling.steps) * tiling.view.problem.total_bytes
    )
