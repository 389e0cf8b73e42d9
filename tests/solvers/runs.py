"""Runs every solver that applies on given operands: on the CPU, in the emulator, or on a real GPU."""

import numpy as np
import pytest

from solvers import registry
from solvers.cuda.driver import probe_device
from solvers.device import CPU
from solvers.norm import with_norm
from solvers.reference import dense_array
from tests.emulator import H100
from tuner import settings
from tuner.contract.emulator.plans import emulate

RUNNERS = ["cpu", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)]


def run_on_gpu(plan, problem, device, operands):
    """As `emulate`."""
    import cupy

    from solvers.cuda.executable import Executable

    sizes_bytes = {name: problem.size_bytes(name) for name in problem.results} | {
        "workspace": plan.workspace_bytes
    }
    buffers = {name: cupy.full(size_bytes, 0xFF, np.uint8) for name, size_bytes in sizes_bytes.items()}
    for name in operands.keys() - problem.scalars.keys():
        array = operands[name]
        if array.ndim > 1:
            array = dense_array(problem, name)
            array[...] = operands[name]
        buffers[name] = cupy.asarray(array.ravel("K").view(np.uint8))
    scalars = {name: operands.get(name, default) for name, default in problem.scalars.items()}
    run = Executable(plan, problem.buffers, 0, settings.current().kernels, scalars)
    run(run.in_order({name: buffer.data.ptr for name, buffer in buffers.items()}), 0)
    return {name: dense_array(problem, name, buffers[name].get()) for name in problem.written}


def device_and_run(runner):
    if runner == "gpu":
        return probe_device(0), run_on_gpu
    return {"cpu": CPU, "emulator": H100}[runner], emulate


def results(runner, problem, operands, norm_dtypes=None, **parameters):
    """Each solver's name and result, from its default config with those of these parameters that it has."""
    device, run = device_and_run(runner)
    for solver in registry.applicable(problem, device):
        config = {
            name: parameters.get(name, value)
            for name, value in solver.default_config(problem, device).items()
        }
        plan = solver.plan(problem, device, config)
        if norm_dtypes:
            plan, plain = with_norm(plan, problem, norm_dtypes), plan
            assert plan.kernels == plain.kernels
        yield solver.name, run(plan, problem, device, operands)[problem.result]
