"""Each solver of the registry, with the devices on which it accepts anything."""

from dataclasses import replace
from random import Random

import pytest

from solvers import registry
from solvers.device import CPU, NAMED_DEVICES
from solvers.reference.base import REFERENCES
from tests.emulator import A100, H100

RTX5090 = replace(NAMED_DEVICES["rtx5090"], sm_count=5)
GPUS = (H100, A100, RTX5090)
_PROBES = [kind.random_problem(Random(seed)) for kind in REFERENCES.values() for seed in range(1000)]


def targets(*devices):
    return [
        pytest.param(solver, device, id=f"{solver.name}-{device.architecture if device.is_gpu else CPU.name}")
        for solver in registry.select()
        for device in devices
        if any(solver.is_applicable(problem, device) for problem in _PROBES)
    ]


def untargeted():
    """The solvers that the contract tests would pass over."""
    return set(registry.select()) - {target.values[0] for target in targets(CPU, *GPUS)}
