"""The rig on the CPU."""

import time
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from solvers.plan import HostCall, Plan
from solvers.problem import Problem
from solvers.reference import dense_array, random_operands, reference_of
from solvers.reference.tolerance import verdict
from tuner.tuning.measure.rig import GUARD_BYTES, POISON, Inspection, Layout, Rig, Stopwatch


def elapsed_us(call: Callable[[], object]) -> float:
    start_ns = time.perf_counter_ns()
    call()
    return max(time.perf_counter_ns() - start_ns, 1) / 1e3


class _Run:
    def __init__(self, plan: Plan, arrays: dict[str, Any]) -> None:
        self.fenced_workspace = np.empty(plan.workspace_bytes + 2 * GUARD_BYTES, np.uint8)
        self._arrays = arrays | {"workspace": self.fenced_workspace[GUARD_BYTES:-GUARD_BYTES]}
        self._steps = plan.steps

    def __call__(self) -> None:
        for step in self._steps:
            assert isinstance(step, HostCall), "a plan for a GPU cannot run on the CPU"
            step.run(self._arrays)


class _CpuStopwatch(Stopwatch):
    def __init__(self, run: _Run, calls: int) -> None:
        self._run, self._calls = run, calls

    def time_us(self) -> float:
        return min(elapsed_us(self._run) for _ in range(self._calls))  # other processes only add time


class CpuRig(Rig):
    def __init__(self, problem: Problem) -> None:
        self._reference, layout = reference_of(problem), Layout(problem)
        memory = np.full(layout.size_bytes, POISON, np.uint8)
        offsets_bytes = layout.offsets_bytes
        self._arrays = {name: dense_array(problem, name, memory[at:]) for name, at in offsets_bytes.items()}
        for name, values in random_operands(problem).items():
            self._arrays[name][...] = values
        self._exact = self._reference.exact(self._arrays)
        self._initial = {name: self._arrays[name].copy() for name in problem.updated}
        self._inputs, self._written = np.split(memory, [layout.inputs_bytes])
        self._inputs_checksum = zlib.crc32(self._inputs.data)
        self._guards = [
            memory[start : start + GUARD_BYTES]
            for name in problem.written
            for start in offsets_bytes[name] + np.array([-GUARD_BYTES, problem.size_bytes(name)])
        ]

    def bind(self, plan: Plan) -> _Run:
        return _Run(plan, {**self._reference.problem.scalars, **self._arrays})

    def inspect(self, run: _Run) -> Inspection:
        self._written.fill(POISON)
        run.fenced_workspace.fill(POISON)
        for name, values in self._initial.items():
            self._arrays[name][...] = values
        time_us = elapsed_us(run)
        guards = (*self._guards, run.fenced_workspace[:GUARD_BYTES], run.fenced_workspace[-GUARD_BYTES:])
        comparisons = {
            name: self._reference.tolerance(name).compare(self._arrays[name], self._exact[name])
            for name in self._reference.problem.written
        }
        spoiled_guards = bool((np.concatenate(guards) != POISON).any())
        wrote_elsewhere = spoiled_guards or zlib.crc32(self._inputs.data) != self._inputs_checksum
        return Inspection(verdict(comparisons), wrote_elsewhere, zlib.crc32(self._written.data), time_us)

    def stopwatch(self, run: _Run, calls: int) -> Stopwatch:
        return _CpuStopwatch(run, calls)
