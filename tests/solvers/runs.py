"""Runs every solver that applies on given operands: on the CPU, in the emulator, or on a real GPU."""

import numpy as np
import pytest

from solvers import registry
from solvers.buffers import SCALARS
from solvers.cuda.driver import probe_device
from solvers.device import CPU
from solvers.norm import with_norm
from solvers.reference import dense_array
from tests.emulator import H100, run_plan
from tuner import settings

RUNNERS = ["cpu", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)]


def _run_on_gpu(plan, problem, device, operands):
    import cupy

    from solvers.cuda.executable import Executable

    sizes_bytes = {problem.result: problem.size_bytes(problem.result), "workspace": plan.workspace_bytes}
    buffers = {name: cupy.full(size_bytes, 0xFF, np.uint8) for name, size_bytes in sizes_bytes.items()}
    for name in operands.keys() - SCALARS.keys():
        array = operands[name]
        if array.ndim > 1:
            array = dense_array(problem, name)
            array[...] = operands[name]
        buffers[name] = cupy.asarray(array.ravel("K").view(np.uint8))
    scalars = {name: operands.get(name, default) for name, default in SCALARS.items()}
    run = Executable(plan, problem.buffers, 0, settings.current().kernels, scalars)
    run(run.in_order({name: buffer.data.ptr for name, buffer in buffers.items()}), 0)
    return dense_array(problem, problem.result, buffers[problem.result].get())


def results(runner, problem, operands, norm_dtypes=None, **parameters):
    """Each solver's name and result, from its default config with those of these parameters that it has."""
    device = probe_device(0) if runner == "gpu" else {"cpu": CPU, "emulator": H100}[runner]
    for solver in registry.applicable(problem, device):
        config = {
            name: parameters.get(name, value)
            for name, value in solver.default_config(problem, device).items()
        }
        plan = solver.plan(problem, device, config)
        if norm_dtypes:
            plan, plain = with_norm(plan, problem, norm_dtypes), plan
            assert plan.kernels == plain.kernels
        yield solver.name, (_run_on_gpu if runner == "gpu" else run_plan)(plan, problem, device, operands)
