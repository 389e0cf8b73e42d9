"""The rig on the CPU."""

import time
import zlib
from collections.abc import Callable

import numpy as np

from solvers.plan import HostCall, Plan
from solvers.problem import Problem
from solvers.reference import Tolerance, convolve, dense_array, random_operands
from tuner.tuning.measure.rig import GUARD_BYTES, POISON, Inspection, Layout, Rig, Stopwatch


def elapsed_us(call: Callable[[], object]) -> float:
    start_ns = time.perf_counter_ns()
    call()
    return max(time.perf_counter_ns() - start_ns, 1) / 1e3


class _Run:
    def __init__(self, plan: Plan, arrays: dict[str, np.ndarray]) -> None:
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
        self._problem, layout = problem, Layout(problem)
        memory = np.full(layout.size_bytes, POISON, np.uint8)
        self._arrays = {
            name: dense_array(problem, name, memory[at:]) for name, at in layout.offsets_bytes.items()
        }
        for name, values in random_operands(problem).items():
            self._arrays[name][...] = values
        self._exact = convolve(problem, self._arrays)
        self._inputs = memory[: layout.inputs_bytes]
        self._inputs_checksum = zlib.crc32(self._inputs.data)
        start = layout.offsets_bytes[problem.result] - GUARD_BYTES
        self._fenced_result = memory[start : start + problem.size_bytes(problem.result) + 2 * GUARD_BYTES]

    def bind(self, plan: Plan) -> _Run:
        return _Run(plan, self._arrays)

    def inspect(self, run: _Run) -> Inspection:
        fenced = (self._fenced_result, run.fenced_workspace)
        for buffer in fenced:
            buffer.fill(POISON)
        time_us = elapsed_us(run)
        guards = np.concatenate([end for each in fenced for end in (each[:GUARD_BYTES], each[-GUARD_BYTES:])])
        return Inspection(
            Tolerance.of(self._problem).compare(self._arrays[self._problem.result], self._exact),
            bool((guards != POISON).any()) or zlib.crc32(self._inputs.data) != self._inputs_checksum,
            zlib.crc32(self._fenced_result.data),
            time_us,
        )

    def stopwatch(self, run: _Run, calls: int) -> Stopwatch:
        return _CpuStopwatch(run, calls)
