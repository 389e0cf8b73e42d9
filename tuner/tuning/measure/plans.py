"""The GPU rig's own kernels, as plans."""

from pathlib import Path

import numpy as np

from solvers.device import Device
from solvers.dtypes import TYPES
from solvers.plan import Kernel, Launch, Plan, Pointer, ceil_div, element_constants
from solvers.problem import Problem
from solvers.reference import Tolerance
from solvers.reference.arrays import value_limit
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


def fill_plan(problem: Problem, device: Device, layout: Layout, sets: int) -> Plan:
    """Run it with the first set's addresses."""
    kernel = Kernel.of(_FOLDER / "fill.cu", dtype=0, dtype_count=len(TYPES))
    launches = []
    for seed, name in enumerate(problem.inputs, 1):
        params = {
            "operand": Pointer(name),
            "elements": problem.elements(name),
            "set_bytes": layout.size_bytes,
            "seed": seed,
            "dtype": TYPES[problem.operand_dtype(name)].code,
            "limit": value_limit(problem, name),
        }
        blocks = min(ceil_div(problem.elements(name), _FILL_THREADS), ceil_div(16 * device.sm_count, sets))
        launches.append(Launch(kernel, (blocks, sets, 1), _FILL_THREADS, params))
    return Plan(tuple(launches))


def inspect_blocks(problem: Problem, device: Device) -> int:
    return min(ceil_div(problem.total_bytes, 16 * _INSPECT_THREADS), 4 * device.sm_count)


def inspect_plan(problem: Problem, device: Device, layout: Layout) -> Plan:
    """Its buffers are: x the set, w the reference, y the findings, bias and residual the workspace's ends."""
    tolerance, start = Tolerance.of(problem), layout.offsets_bytes[problem.result]
    params = {
        "result": Pointer("x", start),
        "exact": Pointer("w"),
        "inputs": Pointer("x"),
        "guards": [
            Pointer("x", start - GUARD_BYTES),
            Pointer("x", start + problem.size_bytes(problem.result)),
            Pointer("bias", -GUARD_BYTES),
            Pointer("residual"),
        ],
        "findings": Pointer("y"),
        "elements": problem.elements(problem.result),
        "input_words": layout.inputs_bytes // 8,
        "guard_bytes": GUARD_BYTES,
        "poison": POISON,
        **{name: getattr(tolerance, name) for name in _ELEMENT_LIMITS},
    }
    kernel = Kernel.of(_FOLDER / "inspect.cu", **element_constants(problem))
    grid = (inspect_blocks(problem, device), 1, 1)
    return Plan((Launch(kernel, grid, _INSPECT_THREADS, params, _INSPECT_THREADS * FINDINGS.itemsize),))
