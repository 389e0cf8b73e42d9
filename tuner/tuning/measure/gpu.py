"""The rig on a GPU. It uses the driver alone, so a worker starts without importing an array library."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from cuda.bindings import driver

from solvers.cuda.compiler import KernelCache, nvrtc_version
from solvers.cuda.driver import CudaError, checked, driver_version, primary_context, probe_device
from solvers.cuda.executable import Executable
from solvers.plan import Kernel, Plan
from solvers.problem import Problem
from solvers.reference import reference_of
from solvers.reference.base import exact_buffer
from solvers.reference.tolerance import verdict
from tuner.tuning.measure import plans
from tuner.tuning.measure.rig import GUARD_BYTES, POISON, Inspection, Layout, Rig, Stopwatch

_EVENT_RESOLUTION_US = 0.032
_JUDGED = ("squared_error", "squared_exact", "bad_elements")


class Gpu:
    """The worker's one GPU, with its context current."""

    def __init__(self, ordinal: int, kernels: KernelCache) -> None:
        self.ordinal, self.device, self._kernels = ordinal, probe_device(ordinal), kernels
        checked(driver.cuCtxSetCurrent(primary_context(ordinal)))
        self.stream = checked(driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        self.start_event, self.end_event = (checked(driver.cuEventCreate(0)) for _ in range(2))
        self.free_bytes = checked(driver.cuMemGetInfo())[0]
        self.toolchain = "NVRTC {}, CUDA driver {}.{}".format(nvrtc_version(), *driver_version())

    def bind(self, plan: Plan, buffers: Sequence[str], scalars: Mapping[str, float]) -> Executable:
        return Executable(plan, buffers, self.ordinal, self._kernels, scalars)

    def run(self, executable: Executable, addresses: Mapping[str, int]) -> None:
        executable(executable.in_order(addresses), int(self.stream))

    def rig(self, problem: Problem, sets: int) -> "GpuRig":
        return GpuRig(problem, self, sets)

    def rig_kernels(self, problem: Problem) -> list[Kernel]:
        layout, device = Layout(problem), self.device
        fill = plans.fill_plan(problem, device, layout, problem.inputs, 1)
        inspect = plans.inspect_plan(problem, device, layout)
        needed = reference_of(problem).gpu_plan(), fill, inspect, plans.PAUSE
        return [kernel for plan in needed for kernel in plan.kernels]

    def allocate(self, size_bytes: int) -> int:
        try:
            return int(checked(driver.cuMemAlloc(size_bytes)))
        except CudaError as error:
            if str(error) == "CUDA_ERROR_OUT_OF_MEMORY":
                raise MemoryError(f"the GPU has no room for {size_bytes:,} more bytes") from None
            raise

    def poison(self, address: int, size_bytes: int) -> None:
        checked(driver.cuMemsetD8Async(address, POISON, size_bytes, self.stream))

    def elapsed_us(self) -> float:
        """Wait for the stream, and give the time between the two events."""
        checked(driver.cuStreamSynchronize(self.stream))
        elapsed_ms = checked(driver.cuEventElapsedTime(self.start_event, self.end_event))
        return max(1e3 * elapsed_ms, _EVENT_RESOLUTION_US)

    def is_sound(self) -> bool:
        """A kernel's fault spoils the context for good."""
        return not driver.cuCtxSynchronize()[0]


class _GraphStopwatch(Stopwatch):
    """A graph of back-to-back calls that holds its own events. Of several calls, the first only warms up."""

    def __init__(
        self, gpu: Gpu, pause: Executable, run: Executable, calls: Sequence[tuple[int, ...]]
    ) -> None:
        self._gpu, self._pause, self._timed_calls = gpu, pause, max(1, len(calls) - 1)
        stream, in_graph = int(gpu.stream), int(driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        checked(driver.cuStreamBeginCapture(gpu.stream, relaxed))
        try:
            if len(calls) > 1:
                run(calls[0], stream)
            checked(driver.cuEventRecordWithFlags(gpu.start_event, gpu.stream, in_graph))
            for addresses in calls[-self._timed_calls :]:
                run(addresses, stream)
            checked(driver.cuEventRecordWithFlags(gpu.end_event, gpu.stream, in_graph))
        finally:
            captured = driver.cuStreamEndCapture(gpu.stream)
        graph = checked(captured)
        self._graph: Any = checked(driver.cuGraphInstantiate(graph, 0))
        checked(driver.cuGraphDestroy(graph))
        checked(driver.cuGraphUpload(self._graph, gpu.stream))

    def start(self) -> Self:
        self._pause((), int(self._gpu.stream))
        checked(driver.cuGraphLaunch(self._graph, self._gpu.stream))
        return self

    def time_us(self) -> float:
        return self._gpu.elapsed_us() / self._timed_calls

    def close(self) -> None:
        driver.cuGraphExecDestroy(self._graph)


class GpuRig(Rig):
    """Calls are checked on the first set of buffers, and timed on a ring of all of them."""

    def __init__(self, problem: Problem, gpu: Gpu, sets: int) -> None:
        self._problem, self._gpu, self.sets = problem, gpu, sets
        self._layout, self._reference = Layout(problem), reference_of(problem)
        blocks = plans.inspect_blocks(problem, gpu.device)
        self._findings = np.empty((len(problem.written), blocks), plans.FINDINGS)
        self._memory = self._workspace_memory = self._workspace_bytes = self._next_set = 0
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._set_up()
            on_failure.pop_all()

    def _set_up(self) -> None:
        problem, gpu, layout = self._problem, self._gpu, self._layout
        sets_bytes = self.sets * layout.size_bytes
        self._memory = gpu.allocate(sets_bytes + layout.exact_bytes + self._findings.nbytes)
        self._exact_address = self._memory + sets_bytes
        self._findings_address = self._exact_address + layout.exact_bytes
        self._reserve_workspace((exact_plan := self._reference.gpu_plan()).workspace_bytes)
        gpu.poison(self._memory, sets_bytes)
        read, addresses = (*problem.inputs, *problem.updated), self._addresses(0)
        gpu.run(self.bind(plans.fill_plan(problem, gpu.device, layout, read, self.sets)), addresses)
        exact = {
            exact_buffer(name): self._exact_address + at for name, at in layout.exact_offsets_bytes.items()
        }
        gpu.run(gpu.bind(exact_plan, (*read, *exact, "workspace"), problem.scalars), addresses | exact)
        self._restore = self.bind(plans.fill_plan(problem, gpu.device, layout, problem.updated, 1))
        self._inspect = gpu.bind(plans.inspect_plan(problem, gpu.device, layout), plans.INSPECT_BUFFERS, {})
        self._pause = gpu.bind(plans.PAUSE, (), {})
        self._inputs_checksum = self._find(0)["inputs_checksum"].sum()

    def _reserve_workspace(self, size_bytes: int) -> None:
        if size_bytes > self._workspace_bytes or not self._workspace_memory:
            wanted_bytes = max(size_bytes, min(2 * size_bytes, 2**27))  # so that it seldom moves
            memory = self._gpu.allocate(wanted_bytes + 2 * GUARD_BYTES)
            if self._workspace_memory:
                checked(driver.cuMemFree(self._workspace_memory))
            self._workspace_memory, self._workspace_bytes = memory, wanted_bytes

    def _addresses(self, index: int) -> dict[str, int]:
        base, offsets = self._memory + index * self._layout.size_bytes, self._layout.offsets_bytes
        addresses = {name: base + offset_bytes for name, offset_bytes in offsets.items()}
        return addresses | {"workspace": self._workspace_memory + GUARD_BYTES}

    def _find(self, workspace_bytes: int) -> np.ndarray:
        workspace, findings = self._workspace_memory + GUARD_BYTES, self._findings
        addresses = self._memory, self._exact_address, self._findings_address, workspace
        self._inspect((*addresses, workspace + workspace_bytes), int(self._gpu.stream))
        checked(driver.cuStreamSynchronize(self._gpu.stream))
        checked(driver.cuMemcpyDtoH(findings.ctypes.data, self._findings_address, findings.nbytes))
        return findings

    def bind(self, plan: Plan) -> Executable:
        self._reserve_workspace(plan.workspace_bytes)
        return self._gpu.bind(plan, self._problem.buffers, self._problem.scalars)

    def inspect(self, run: Executable) -> Inspection:
        gpu, layout, addresses = self._gpu, self._layout, self._addresses(0)
        gpu.poison(self._memory + layout.inputs_bytes, layout.size_bytes - layout.inputs_bytes)
        gpu.poison(self._workspace_memory, run.workspace_bytes + 2 * GUARD_BYTES)
        gpu.run(self._restore, addresses)
        checked(driver.cuEventRecord(gpu.start_event, gpu.stream))
        gpu.run(run, addresses)
        checked(driver.cuEventRecord(gpu.end_event, gpu.stream))
        found = self._find(run.workspace_bytes)
        comparisons = {
            name: self._reference.tolerance(name).judge(*(row[field].sum().item() for field in _JUDGED))
            for name, row in zip(self._problem.written, found, strict=True)
        }
        return Inspection(
            verdict(comparisons),
            bool(found["bad_guard_bytes"].any() or found["inputs_checksum"].sum() != self._inputs_checksum),
            found["result_checksum"].sum().item(),
            gpu.elapsed_us(),
        )

    def stopwatch(self, run: Executable, calls: int) -> Stopwatch:
        # Short runs take turns along the ring. None starts on the first set, which checking has warmed.
        first = self._next_set if 0 < self._next_set < self.sets - calls else 1
        self._next_set = first + calls + 1
        ring = [self._addresses((first + call) % self.sets) for call in range(calls + (calls > 1))]
        return _GraphStopwatch(self._gpu, self._pause, run, [*map(run.in_order, ring)])

    def close(self) -> None:
        for address in filter(None, (self._memory, self._workspace_memory)):
            driver.cuMemFree(address)
