"""The second half of a split bwd-weights: fp32 partial sums in the workspace, added in a fixed order."""

from pathlib import Path
from typing import Any

from solvers.device import Device
from solvers.ops.conv import Conv
from solvers.plan import Kernel, Launch, LibraryCall, Plan, Pointer, ceil_div, element_constants

_SOURCE = Path(__file__).with_name("sum_partials.cu")
_THREADS = 256


def partial_bytes(problem: Conv, splits: int) -> int:
    """How much of the workspace, from its start, holds partial sums."""
    return 4 * splits * problem.elements("w") if splits > 1 else 0


def gradient_params(problem: Conv, splits: int) -> dict[str, Any]:
    """The `Gradient` of partials.cuh."""
    partials = Pointer("workspace") if splits > 1 else None
    return {"weights": Pointer("w"), "partials": partials, "elements": problem.elements("w")}


def summing_cost_us(problem: Conv, device: Device, splits: int) -> float:
    reading_us = partial_bytes(problem, splits) / device.bytes_per_us
    return 2 + splits / 1000 + reading_us + min(1.5, 2 * reading_us) if splits > 1 else 0


def plan_with_sum(problem: Conv, step: Launch | LibraryCall, splits: int, workspace_bytes: int = 0) -> Plan:
    """A step that leaves `splits` partial sums, and then their sum."""
    workspace_bytes = max(workspace_bytes, partial_bytes(problem, splits))
    if splits == 1:
        return Plan((step,), workspace_bytes)
    # A thread takes about eight splits, and a row reads at least a 32-byte sector.
    column_bits = max(3, 8 - ((splits - 1) // 8).bit_length())
    summing = Launch(
        Kernel.of(_SOURCE, **element_constants(problem)),
        (ceil_div(problem.elements("w"), 1 << column_bits), 1, 1),
        _THREADS,
        {"gradient": gradient_params(problem, splits), "splits": splits, "column_bits": column_bits},
        shared_bytes=4 * _THREADS,
    )
    return Plan((step, summing), workspace_bytes)
