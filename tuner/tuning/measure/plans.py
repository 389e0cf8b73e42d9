"""The GPU rig's own kernels, as plans."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from solvers.device import Device
from solvers.dtypes import TYPES
from solvers.plan import Kernel, Launch, Plan, Pointer, ceil_div
from solvers.problem import Problem
from solvers.reference import reference_of
from tuner.tuning.measure.rig import GUARD_BYTES, POISON, Layout

_FOLDER = Path(__file__).parent
_FILL_THREADS = 256
_INSPECT_THREADS = 512
_ELEMENT_LIMITS = ("relative", "absolute", "relative_half_step", "least_half_step")
# `struct Findings` of inspect.cu
FINDINGS = np.dtype(
    [(name, "f8") for name in ("squared_error", "squared_exact")]
    + [(name, "u8") for name in ("bad_elements", "bad_guard_bytes", "result_checksum", "inputs_checksum")]
)
PAUSE = Plan((Launch(Kernel.of(_FOLDER / "pause.cu"), (1, 1, 1), 32, {"cycles": 100_000}),))
# Of `inspect_plan`: a set of operands, the exact results, its own output, and the workspace's two ends.
INSPECT_BUFFERS = ("set", "exact", "findings", "workspace", "workspace_end")


def fill_plan(problem: Problem, device: Device, layout: Layout, names: Collection[str], sets: int) -> Plan:
    """Gives these operands their test values, the same each time. Run it with the first set's addresses."""
    kernel = Kernel.of(_FOLDER / "fill.cu", dtype=0, dtype_count=len(TYPES))
    launches = []
    for name in names:
        low, high = reference_of(problem).value_range(name)
        params = {
            "operand": Pointer(name),
            "elements": problem.elements(name),
            "set_bytes": layout.size_bytes,
            "seed": 1 + problem.operands.index(name),
            "dtype": TYPES[problem.operand_dtype(name)].code,
            "centre": (low + high) / 2,
            "radius": (high - low) / 2,
        }
        blocks = min(ceil_div(problem.elements(name), _FILL_THREADS), ceil_div(16 * device.sm_count, sets))
        launches.append(Launch(kernel, (blocks, sets, 1), _FILL_THREADS, params))
    return Plan(tuple(launches))


def inspect_blocks(problem: Problem, device: Device) -> int:
    return min(ceil_div(problem.total_bytes, 16 * _INSPECT_THREADS), 4 * device.sm_count)


def inspect_plan(problem: Problem, device: Device, layout: Layout) -> Plan:
    """A launch for each written operand, which leaves a row of `inspect_blocks` findings."""
    launches, blocks = [], inspect_blocks(problem, device)
    for row, name in enumerate(problem.written):
        tolerance, start = reference_of(problem).tolerance(name), layout.offsets_bytes[name]
        params = {
            "result": Pointer("set", start),
            "exact": Pointer("exact", layout.exact_offsets_bytes[name]),
            "inputs": Pointer("set"),
            "guards": [
                Pointer("set", start - GUARD_BYTES),
                Pointer("set", start + problem.size_bytes(name)),
                Pointer("workspace", -GUARD_BYTES),
                Pointer("workspace_end"),
            ],
            "findings": Pointer("findings", row * blocks * FINDINGS.itemsize),
            "elements": problem.elements(name),
            "input_words": 0 if row else layout.inputs_bytes // 8,
            "guard_bytes": GUARD_BYTES,
            "poison": POISON,
            **{limit: getattr(tolerance, limit) for limit in _ELEMENT_LIMITS},
        }
        kernel = Kernel.of(_FOLDER / "inspect.cu", dtype=0, out_dtype=TYPES[problem.operand_dtype(name)].code)
        shared_bytes = _INSPECT_THREADS * FINDINGS.itemsize
        launches.append(Launch(kernel, (blocks, 1, 1), _INSPECT_THREADS, params, shared_bytes))
    return Plan(tuple(launches))
