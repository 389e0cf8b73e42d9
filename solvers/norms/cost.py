"""Rough times of the norms' launches. The constants are a fit to all configs of 100 norms on Hopper.

A launch takes about as long as memory needs for all its bytes or as its busiest SM needs, whichever is
longer, and then its fixed work.
"""

from solvers.device import Device
from solvers.dtypes import ELEMENT_BYTES
from solvers.norms.launches import needs_sums
from solvers.norms.tiling import Tiling
from solvers.plan import ceil_div

_LAUNCH_US = 1.1
_MERGE_LAUNCH_US = 1.4
# What a block takes beside its passes: latency in each wave of blocks, and instructions in each thread.
_WAVE_US = 0.4
_PLANES_THREAD_US = 1.5e-3
_ROWS_THREAD_US = 2.5e-3
_SPANNING_THREAD_US = 2.9e-3
_EXPOSED_SHARE = 0.72  # of that in later waves, where other blocks' transfers hide the rest
_STEP_US = 0.13  # the latency of a thread's loads
_ACCESS_US = 9.5e-5  # in an SM, for one thread's access
_RUN_US = 4.5e-4  # in an SM, for each contiguous run
_PARTIAL_US = 7.7e-5  # in an SM, for each partial sum that a block reads
_PARTIAL_LATENCY_US = 0.06  # for each that a thread reads
_STORED_PARTIAL_US = 3.6e-3  # in an SM, for each channel of a tile
_LARGE_BLOCK_TIME = 0.049  # added where one block fills an SM, which then idles at its barriers
_MEMORY_TIME = 0.95  # beside the device's nominal rate
_READ_GAP_BYTES = 11.0  # what each contiguous run costs memory on top of its own bytes
_WRITE_GAP_BYTES = 7.8
_PART_SECTOR_TIME = 2.9  # added where runs end inside a sector, which then has to be read to be written
_KEPT_BYTES_PER_SM = 2.8e5  # of the first pass's bytes, what the second finds in the caches
_SHARPNESS = 1.4  # of the maximum of the two times
_SECTOR_BYTES = 32


def _launch_us(
    tiling: Tiling, device: Device, read: float, written: float, cached: float, passes: int, partials: int = 0
) -> float:
    """For each element, so many bytes are read from memory, written, and read from the caches."""
    view, problem = tiling.view, tiling.view.problem
    run_vectors = tiling.columns if view.by_rows else min(tiling.lanes, view.plane // view.vector)
    if view.by_rows and tiling.tiles == 1:
        run_vectors *= tiling.lanes
    run_bytes = run_vectors * view.vector * problem.element_bytes
    written_time = 1 + _WRITE_GAP_BYTES / run_bytes
    if run_bytes % _SECTOR_BYTES:
        written_time += _PART_SECTOR_TIME * min(1, _SECTOR_BYTES / run_bytes)
    moved_bytes = view.elements * (read * (1 + _READ_GAP_BYTES / run_bytes) + written * written_time)
    memory_us = _MEMORY_TIME * moved_bytes / device.bytes_per_us

    sm_blocks = ceil_div(tiling.blocks, device.sm_count)
    waves = ceil_div(sm_blocks, view.max_threads // tiling.threads)
    accesses = tiling.threads * tiling.steps * (read + written + cached) / problem.element_bytes
    issue_us = sm_blocks * accesses * (_ACCESS_US + _RUN_US / min(run_vectors, 32))
    latency_us = waves * passes * tiling.steps * _STEP_US
    moving_us = (memory_us**_SHARPNESS + issue_us**_SHARPNESS + latency_us**_SHARPNESS) ** (1 / _SHARPNESS)
    moving_us *= 1 + _LARGE_BLOCK_TIME * (tiling.threads > view.max_threads // 2)

    thread_us = _PLANES_THREAD_US
    if view.by_rows:
        thread_us = _SPANNING_THREAD_US if view.plane > 1 else _ROWS_THREAD_US
    fixed_us = waves * (passes * _WAVE_US + _PARTIAL_LATENCY_US * partials / tiling.threads)
    fixed_us += sm_blocks * (passes * tiling.threads * thread_us + partials * _PARTIAL_US)
    later_us = fixed_us * (1 - 1 / waves)
    return _LAUNCH_US + fixed_us / waves + _EXPOSED_SHARE * later_us + max(moving_us, later_us)


def _traffic(tiling: Tiling) -> tuple[int, ...]:
    """Bytes for each element: what only the first pass reads and writes, what both read, and what only the
    second reads and writes."""
    problem = tiling.view.problem
    x, y = problem.element_bytes, ELEMENT_BYTES[problem.result_dtype]
    if problem.direction == "fwd":
        return 0, 0, x, y * problem.residual, y
    return y * problem.residual, y * problem.residual, x + y, 0, x


def split_us(tiling: Tiling, device: Device, merges: bool) -> float:
    view = tiling.view
    first_read, first_written, shared, second_read, second_written = _traffic(tiling)
    if not needs_sums(view.problem):
        return _launch_us(tiling, device, shared + second_read, second_written, 0, 1)
    merges = merges and tiling.splits > 1
    cached = min(shared, _KEPT_BYTES_PER_SM * device.sm_count / view.elements)
    partials = max(tiling.tile_channels, view.group_channels) * (1 if merges else tiling.splits)
    first_us = _launch_us(tiling, device, shared + first_read, first_written, 0, 1)
    second_us = _launch_us(tiling, device, shared - cached + second_read, second_written, cached, 1, partials)
    first_us += ceil_div(tiling.blocks, device.sm_count) * tiling.tile_channels * _STORED_PARTIAL_US
    return first_us + merges * _MERGE_LAUNCH_US + second_us


def on_chip_us(tiling: Tiling, device: Device, held_steps: int) -> float:
    view = tiling.view
    first_read, first_written, shared, second_read, second_written = _traffic(tiling)
    resident_share = min(1, device.sm_count * (view.max_threads // tiling.threads) / tiling.blocks)
    unheld = shared * (1 - held_steps / tiling.steps)
    cached = min(unheld, _KEPT_BYTES_PER_SM * device.sm_count / (view.elements * resident_share))
    read = first_read + shared + second_read + unheld - cached
    sums_images = view.problem.parameter_gradients and view.images > 1
    both_us = _launch_us(tiling, device, read, first_written + second_written, cached, 2)
    return both_us + sums_images * _MERGE_LAUNCH_US
