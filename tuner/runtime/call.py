"""One call: its checked arguments, and then those bound to a solution."""

import ctypes
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from solvers.buffers import BUFFERS, OPERANDS
from solvers.caching import cached_property
from solvers.cuda.driver import probe_device
from solvers.cuda.native import structs
from solvers.cuda.program import Program, PythonStep, is_capturing
from solvers.device import CPU
from solvers.dtypes import TYPES
from solvers.norm import NORM_BUFFERS, with_norm
from solvers.plan import HostCall, Plan
from solvers.reference import dense_array
from tuner.runtime.arguments import Function, Options, make_request
from tuner.runtime.layout import dense_strides
from tuner.runtime.libraries import describe
from tuner.select.choice import Solution
from tuner.settings import Settings

# By the names of their buffers, or "out". The function's two come first, and absent ones are left out.
Arrays = Mapping[str, Any]

_WORKSPACE = BUFFERS.index("workspace")


@cache
def context_at(ordinal: int | None) -> Any:
    """None for the CPU, which needs no CUDA bindings."""
    if ordinal is None:
        return None
    from solvers.cuda.context import context_of

    return context_of(ordinal)


class Site:
    """A call whose arguments have been checked, before anything is chosen for it. It keeps no array."""

    def __init__(
        self, function: Function, arrays: Arrays, options: Options, channels_last: bool | None = None
    ) -> None:
        self.library, self.operands = describe(arrays, function.names)
        self.request = make_request(function, self.operands, options, channels_last)
        self.problem = self.request.problem
        self.ordinal = next(iter(self.operands.values())).ordinal
        self.device = CPU if self.ordinal is None else probe_device(self.ordinal)
        self.stream = self.library.stream_getter(self.ordinal)
        self.context = context_at(self.ordinal)

    def is_capturing(self) -> bool:
        return self.ordinal is not None and is_capturing(self.context.driver, self.stream())

    def allocator(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self.library.allocator(shape, self.request.channels_last, dtype, self.ordinal)

    def zeros(self, out: Any) -> Any:
        """An empty batch has an empty result, but its filter's gradient is zeros."""
        with self.library.scope(self.ordinal, "convtune"):
            empty = self.allocator(self.request.result_shape, self.problem.result_dtype)
            result = empty() if out is None else out
            result[...] = 0
        return result


def _host_step(site: Site, plan: Plan) -> PythonStep:
    problem, has_norm = site.problem, "mean" in site.operands
    names = [name for name in site.operands if name != "out"] + [problem.result]

    def view(name: str, address: int) -> np.ndarray:
        def memory(size_bytes: int) -> np.ndarray:
            return np.asarray((ctypes.c_uint8 * size_bytes).from_address(address))

        if name == "workspace":
            return memory(plan.workspace_bytes)
        if name in OPERANDS and not (has_norm and name in NORM_BUFFERS):
            return dense_array(problem, name, memory(problem.size_bytes(name)))
        vector = site.operands[name]
        return memory(vector.shape[0] * vector.element_bytes).view(TYPES[vector.dtype].library_name)

    def run(addresses: tuple[int, ...], stream: int) -> None:
        used = [*names, "workspace"] if plan.workspace_bytes else names
        arrays = {name: view(name, addresses[BUFFERS.index(name)]) for name in used}
        for step in plan.steps:
            assert isinstance(step, HostCall), "a plan for a GPU cannot run on the CPU"
            step.run({**arrays, **site.request.scalars})

    return run


def load(site: Site, plan: Plan, settings: Settings) -> Program:
    if "mean" in site.operands:
        dtypes = {name: each.dtype for name, each in site.operands.items() if name in NORM_BUFFERS}
        plan = with_norm(plan, site.problem, dtypes)
    if site.ordinal is None:
        return Program([_host_step(site, plan)])
    from solvers.cuda.executable import Executable

    return Executable(plan, site.problem.buffers, site.ordinal, settings.kernels, site.request.scalars)


class BoundCall:
    """All that does not depend on addresses, worked out once. pytorch.c's `replay` is the twin of a call."""

    def __init__(self, site: Site, solution: Solution, settings: Settings) -> None:
        self.site, self.workspace_bytes = site, solution.workspace_bytes
        self.label = f"convtune::{solution.solver}"
        self.program = load(site, solution.plan, settings)
        # (name, buffer number, whether it needs a dense copy)
        self._inputs = [
            (name, BUFFERS.index(name), name in site.request.copied)
            for name in site.operands
            if name != "out"
        ]
        self._result = BUFFERS.index(site.problem.result)

    def as_data(self, argument_names: Sequence[str], dtype_codes: Mapping[str, int]) -> Any:
        """For the C library, whose arguments come in this order."""
        site, request = self.site, self.site.request

        def shape(sizes: tuple[int, ...], dtype: str) -> Any:
            return structs.Shape(
                len(sizes), dtype_codes[dtype], sizes, dense_strides(sizes, request.channels_last)
            )

        inputs = structs.array(
            structs.Input, [(argument_names.index(name), at) for name, at, _ in self._inputs]
        )
        for (name, _, is_copied), described in zip(self._inputs, inputs, strict=True):
            if is_copied:
                described.copy = shape(site.operands[name].shape, request.copied[name])
        return structs.Call(
            *(ctypes.pointer(self.program.data), inputs, self.label.encode()),
            *(len(inputs), self._result, _WORKSPACE),
            shape(request.result_shape, site.problem.result_dtype),
            shape((self.workspace_bytes,), "uint8") if self.workspace_bytes else structs.Shape(),
        )

    @cached_property
    def _allocators(self) -> dict[str, Any]:
        site = self.site
        copied = site.request.copied.items()
        allocators = {name: site.allocator(site.operands[name].shape, dtype) for name, dtype in copied}
        if self.workspace_bytes:
            allocators["workspace"] = site.allocator((self.workspace_bytes,), "uint8")
        return allocators | {"result": site.allocator(site.request.result_shape, site.problem.result_dtype)}

    def _can_write(self, out: Any, addresses: Sequence[int]) -> bool:
        """Whether kernels can write straight into `out`: it is dense, and overlaps nothing that they read."""
        operands = self.site.operands
        start = self.site.library.address(out)
        end = start + operands["out"].size_bytes
        return "out" not in self.site.request.copied and all(
            end <= addresses[at] or addresses[at] + operands[name].size_bytes <= start
            for name, at, is_copied in self._inputs
            if not is_copied
        )

    def __call__(self, arrays: Arrays) -> Any:
        library, allocators, out = self.site.library, self._allocators, arrays.get("out")
        addresses, scratch = [0] * len(BUFFERS), []
        with library.scope(self.site.ordinal, self.label):
            for name, at, is_copied in self._inputs:
                if is_copied:
                    scratch.append(allocators[name]())
                    library.copy(scratch[-1], arrays[name])
                addresses[at] = library.address(scratch[-1] if is_copied else arrays[name])
            result = out if out is not None and self._can_write(out, addresses) else allocators["result"]()
            addresses[self._result] = library.address(result)
            if self.workspace_bytes:
                scratch.append(allocators["workspace"]())
                addresses[_WORKSPACE] = library.address(scratch[-1])
            self.program(tuple(addresses), self.site.stream())
            if out is not None:
                if result is not out:
                    library.copy(out, result)
                    scratch.append(result)
                library.mark_written(out)
                result = out
            if scratch:
                library.hold(result, scratch)
        return result
