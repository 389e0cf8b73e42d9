"""A solver whose configs go wrong in each way that a real one can. The worker imports it too."""

import contextlib
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

from solvers import registry
from solvers.direct.solver import Direct
from solvers.plan import HostCall, Kernel, Launch, Plan, Pointer
from solvers.problem import Problem
from solvers.solver import APPLICABLE, Solver

SMALL = Problem(n=2, c=8, k=8, input=(6, 6), filter=(3, 3), pad=(1, 1))
BEHAVIOURS = (
    *("right", "idle", "fault", "hang", "past-result", "past-workspace", "into-input"),
    *("no-plan", "no-memory", "one-unwritten", "reads-workspace", "unsteady", "wrong-later", "slow"),
)
WORKSPACE_BYTES = 100


def config(behaviour, copy=0):
    return {"behaviour": BEHAVIOURS.index(behaviour), "copy": copy}


def behaviour_of(config):
    return BEHAVIOURS[config["behaviour"]]


def _one_past(array):
    return np.lib.stride_tricks.as_strided(array.reshape(-1), (array.size + 1,))


def _on_cpu(behaviour, convolve, calls, arrays):
    y = arrays["y"]
    calls.append(None)
    before = y.flat[3].copy()
    if behaviour != "idle":
        convolve(arrays)
    match behaviour:
        case "fault":
            os.kill(os.getpid(), signal.SIGSEGV)
        case "hang":
            print(f"hanging in {os.getpid()}", flush=True)
            time.sleep(3600)
        case "slow":
            time.sleep(0.02)
        case "no-memory":
            raise MemoryError
        case "past-result":
            _one_past(y)[-1] = 0
        case "past-workspace":
            _one_past(arrays["workspace"])[-1] = 0
        case "into-input":
            arrays["w"].flat[0] = 5
        case "one-unwritten":
            y.flat[3] = before
        case "reads-workspace":
            y += 0 * arrays["workspace"][:4].view(np.float32)
        case "unsteady" if len(calls) % 2:
            y.flat[0] = np.nextafter(y.flat[0], np.float32(9))
        case "wrong-later" if len(calls) > 1:
            y.flat[0] += 1


def _on_gpu(behaviour, problem, right_steps):
    def launch(target, hangs=False):
        kernel = Kernel.of(Path(__file__).with_suffix(".cu"))
        return Launch(kernel, (1, 1, 1), 32, {"target": target, "hangs": hangs})

    return {
        "right": right_steps,
        "idle": (launch(Pointer("workspace")),),
        "fault": (launch(None),),
        "hang": (launch(Pointer("workspace"), hangs=True),),
        "past-result": (*right_steps, launch(Pointer("y", problem.size_bytes("y")))),
        "past-workspace": (*right_steps, launch(Pointer("workspace", WORKSPACE_BYTES))),
        "into-input": (*right_steps, launch(Pointer("w", 3))),
    }[behaviour]


class Planted(Solver):
    """Its ranking is the order of `behaviours`, each of which comes in `copies` alike."""

    def __init__(self, *behaviours, copies=1, name="planted", version=1, cost_us=100):
        self.name, self.version, self._cost_us = name, version, cost_us
        self.parameters = {
            "behaviour": tuple(map(BEHAVIOURS.index, behaviours)),
            "copy": tuple(range(copies)),
        }

    def is_applicable(self, problem, device):
        return APPLICABLE

    def cost_us(self, problem, device, config):
        return self._cost_us + self.parameters["behaviour"].index(config["behaviour"]) + config["copy"] / 1000

    def plan(self, problem, device, config):
        behaviour, direct = behaviour_of(config), Direct()
        if behaviour == "no-plan":
            raise ValueError("no plan")
        steps = direct.plan(problem, device, direct.default_config(problem, device)).steps
        if device.is_gpu:
            return Plan(_on_gpu(behaviour, problem, steps), WORKSPACE_BYTES)
        needs_workspace = behaviour != "slow"
        return Plan(
            (HostCall(partial(_on_cpu, behaviour, steps[0].run, [])),), needs_workspace * WORKSPACE_BYTES
        )


def plant(monkeypatch, *solvers):
    """Make these the only solvers."""
    for name in list(registry.all_solvers()):
        monkeypatch.delitem(registry.all_solvers(), name)
    for solver in solvers:
        monkeypatch.setitem(registry.all_solvers(), solver.name, solver)


class HangsOnOneImage(Direct):
    def plan(self, problem, device, config):
        plan = super().plan(problem, device, config)
        return Plan((HostCall(partial(_on_cpu, "hang", plan.steps[0].run, [])),)) if problem.n == 1 else plan


class LosesOneMachine(Direct):
    """The first time that it plans, it kills the process that started its worker."""

    def __init__(self, marker):
        self._marker = marker

    def plan(self, problem, device, config):
        if "tuner.tuning.measure.worker" in sys.orig_argv:
            with contextlib.suppress(FileExistsError):
                self._marker.touch(exist_ok=False)
                os.kill(os.getppid(), signal.SIGKILL)
        return super().plan(problem, device, config)
