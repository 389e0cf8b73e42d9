"""One call of any operation: its checked arguments, and then those bound to a solution."""

import ctypes
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from solvers.cuda.compiler import KernelCache
from solvers.cuda.driver import probe_device
from solvers.cuda.program import Program, PythonStep, is_capturing
from solvers.device import CPU
from solvers.dtypes import TYPES
from solvers.plan import HostCall, Kernel, Plan
from solvers.problem import Problem
from solvers.reference import dense_array
from tuner.runtime.layout import Operand
from tuner.runtime.libraries import Library
from tuner.select.choice import Solution
from tuner.settings import Settings

Arrays = Mapping[str, Any]  # by the names of their buffers, or "out". Absent ones are left out


class Dense(NamedTuple):
    """An array that a call allocates."""

    shape: tuple[int, ...]
    channels_last: bool
    dtype: str


@cache
def context_at(ordinal: int | None) -> Any:
    """None for the CPU, which needs no CUDA bindings."""
    if ordinal is None:
        return None
    from solvers.cuda.context import context_of

    return context_of(ordinal)


@dataclass
class _Compiled:
    loaded: Mapping[Kernel, int]
    cache: KernelCache
    architecture: str

    def __contains__(self, kernel: Any) -> bool:
        return kernel in self.loaded or self.cache.contains(kernel, self.architecture)


@dataclass(eq=False)
class Call:
    """A call whose arguments have been checked, before anything is chosen for it. It keeps no array."""

    problem: Problem
    library: Library
    operands: Mapping[str, Operand]
    results: Mapping[str, Dense]  # one that is no buffer of the problem's is only allocated
    copied: Mapping[str, Dense]  # the operands that kernels cannot use in place
    scalars: Mapping[str, float] = field(default_factory=dict)
    adapt: Callable[[Plan], Plan] | None = None  # for operands that the problem does not know of
    is_deterministic: bool = False  # whether the caller has asked for the same bits from every call
    is_companion: bool = False  # as in `Facts`

    def __post_init__(self) -> None:
        self.ordinal = next(iter(self.operands.values())).ordinal
        self.device = CPU if self.ordinal is None else probe_device(self.ordinal)
        self.stream = self.library.stream_getter(self.ordinal)
        self.context = context_at(self.ordinal)

    @property
    def buffers(self) -> tuple[str, ...]:
        """A norm's momentum can change with every call, so it is passed as an address is."""
        return (*self.problem.buffers, "momentum") if self.problem.updated else self.problem.buffers

    @property
    def is_empty(self) -> bool:
        """The problem then has a batch of one."""
        return 0 in next(iter(self.operands.values())).shape

    def is_capturing(self) -> bool:
        return self.ordinal is not None and is_capturing(self.context.driver, self.stream())

    def compiled_kernels(self, settings: Settings) -> _Compiled | None:
        return self.context and _Compiled(self.context.functions, settings.kernels, self.device.architecture)

    def allocator(self, array: Dense) -> Callable[[], Any]:
        return self.library.allocator(*array, self.ordinal)


def _host_step(call: Call, plan: Plan) -> PythonStep:
    problem = call.problem
    names = [name for name in (*call.operands, *problem.results) if name != "out"]

    def view(name: str, address: int) -> np.ndarray:
        def memory(size_bytes: int) -> np.ndarray:
            return np.asarray((ctypes.c_uint8 * size_bytes).from_address(address))

        if name == "workspace":
            return memory(plan.workspace_bytes)
        if call.adapt and name in call.operands and len((vector := call.operands[name]).shape) == 1:
            return memory(vector.size_bytes).view(TYPES[vector.dtype].library_name)
        return dense_array(problem, name, memory(problem.size_bytes(name)))

    def run(addresses: tuple[int, ...], stream: int) -> None:
        used = [*names, "workspace"] if plan.workspace_bytes else names
        arrays = {name: view(name, addresses[problem.buffers.index(name)]) for name in used}
        scalars = dict(call.scalars)
        if "momentum" in call.buffers:
            (scalars["momentum"],) = struct.unpack("f", struct.pack("I", addresses[len(problem.buffers)]))
        for step in plan.steps:
            assert isinstance(step, HostCall), "a plan for a GPU cannot run on the CPU"
            step.run({**arrays, **scalars})

    return run


def load(call: Call, plan: Plan, settings: Settings) -> Program:
    plan = call.adapt(plan) if call.adapt else plan
    if call.ordinal is None:
        return Program([_host_step(call, plan)])
    from solvers.cuda.executable import Executable

    scalars = {**call.problem.scalars, **call.scalars}
    return Executable(plan, call.buffers, call.ordinal, settings.kernels, scalars)


class BoundCall:
    """All that does not depend on addresses, worked out once. pytorch.c's `replay` is the twin of a call."""

    def __init__(self, call: Call, solution: Solution, settings: Settings) -> None:
        self.call, self.workspace_bytes = call, solution.workspace_bytes
        # Not the solution itself: the plans of many sizes would keep Python's garbage collector busy.
        self.solver, self.identity = solution.solver, solution.identity
        self._kept: dict[str, Callable[[], Any]] | None = None
        self.label = f"convtune::{solution.solver}"
        self.program = load(call, solution.plan, settings)
        self.inputs = [name for name in call.operands if name != "out"]
        self.allocated = {name: call.copied[name] for name in self.inputs if name in call.copied}
        self.allocated |= call.results
        if self.workspace_bytes:
            self.allocated["workspace"] = Dense((self.workspace_bytes,), False, "uint8")

    def _allocators(self) -> dict[str, Callable[[], Any]]:
        """They are kept from the second call on, since C makes that one if it can."""
        allocators = self._kept or {
            name: self.call.allocator(array) for name, array in self.allocated.items()
        }
        self._kept = {} if self._kept is None else allocators
        return allocators

    def _can_write(self, arrays: Arrays) -> bool:
        """Whether kernels can write straight into `out`: it is dense, and overlaps nothing that they read."""
        address, operands = self.call.library.address, self.call.operands
        start = address(arrays["out"])
        end = start + operands["out"].size_bytes
        return "out" not in self.call.copied and all(
            end <= address(arrays[name]) or address(arrays[name]) + operands[name].size_bytes <= start
            for name in self.inputs
            if name not in self.call.copied
        )

    def __call__(self, arrays: Arrays, momentum: float = 0.0) -> Arrays:
        """Gives the results by name, among other arrays. A result that is among `arrays` is written there."""
        call, library, main = self.call, self.call.library, self.call.problem.result
        updated = call.problem.updated
        with library.scope(call.ordinal, self.label):
            used = dict(arrays)
            for name in updated:
                library.will_write(arrays[name])
            if "out" in arrays:
                library.will_write(arrays["out"])
                if self._can_write(arrays):
                    used[main] = arrays["out"]
            made: list[Any] = []
            for name, allocate in self._allocators().items():
                if name not in used or name in call.copied:
                    made.append(allocate())
                    if name in arrays:
                        library.copy(made[-1], arrays[name])
                    used[name] = made[-1]
            addresses = [library.address(used[name]) if name in used else 0 for name in call.problem.buffers]
            if updated:
                addresses += struct.unpack("I", struct.pack("f", momentum))
            self.program(tuple(addresses), call.stream())
            if "out" in arrays:
                if used[main] is not arrays["out"]:
                    library.copy(arrays["out"], used[main])
                library.mark_written(arrays["out"])
                used[main] = arrays["out"]
            if scratch := [array for array in made if array is not used[main]]:
                library.hold(used[main], scratch)
        return used
