"""A plan made ready on one GPU, so that a run only fills in addresses and launches."""

import ctypes
import struct
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from cuda.bindings import driver

from solvers.cuda import pool
from solvers.cuda.compiler import KernelCache
from solvers.cuda.context import Context, context_of
from solvers.cuda.native import declarations, structs
from solvers.cuda.params import pack_params
from solvers.cuda.program import Program, entered, params_storage
from solvers.plan import Launch, LibraryCall, Plan, Pointer

_PATCH = struct.Struct("4q")  # a structs.Patch, packed much faster than ctypes does it


@cache
def _attributes(is_early: bool, cluster_blocks: int) -> Any:
    names, attributes = driver.CUlaunchAttributeID, []
    if is_early:
        attributes.append((int(names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION), (1, 0, 0)))
    if cluster_blocks > 1:
        attributes.append((int(names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION), (cluster_blocks, 1, 1)))
    return declarations.array(structs.LaunchAttribute, attributes)


def _patch(at_bytes: int, pointer: Pointer, buffers: Sequence[str], kind: int) -> bytes:
    return _PATCH.pack(at_bytes, buffers.index(pointer.buffer), pointer.offset_bytes, kind)


def _bind(
    launch: Launch,
    buffers: Sequence[str],
    context: Context,
    kernels: KernelCache,
    scalars: Mapping[str, float],
) -> Any:
    packed = pack_params(launch, scalars)
    size_bytes = len(packed.data)
    storage, params = params_storage(size_bytes)
    ctypes.memmove(params, bytes(packed.data), size_bytes)
    patches = [
        _patch(at_bytes, pointer, buffers, structs.POINTER_PATCH) for at_bytes, pointer in packed.pointers
    ]
    for at_bytes, name in packed.scalar_places:
        if name in buffers:
            patches.append(_patch(at_bytes, Pointer(name), buffers, structs.FLOAT_PATCH))
    for at_bytes, tensor_map in packed.tensor_maps:
        context.encode(tensor_map, params + at_bytes)
        patches.append(_patch(at_bytes, tensor_map.pointer, buffers, structs.TENSOR_MAP_PATCH))
    attributes = _attributes(context.allows_early_launch, launch.cluster_blocks)
    config = (launch.grid, (launch.threads, 1, 1), launch.shared_bytes, None, attributes, len(attributes))
    function = context.function(launch.kernel, kernels)
    patch_array = (structs.Patch * len(patches)).from_buffer_copy(b"".join(patches))
    step = structs.Launch(function, config, params, patch_array, size_bytes, len(patches))
    step.owner = storage
    return step


class Executable(Program):
    """A scalar that is named among the `buffers` is given anew with each run."""

    def __init__(
        self,
        plan: Plan,
        buffers: Sequence[str],
        ordinal: int,
        kernels: KernelCache,
        scalars: Mapping[str, float],
    ) -> None:
        self.buffers, self.workspace_bytes = buffers, plan.workspace_bytes
        context, steps = context_of(ordinal), []
        pool.compile_now(context.uncompiled(plan, kernels), kernels, context.device.architecture)
        with entered(context.driver):
            for step in plan.steps:
                if isinstance(step, Launch):
                    steps.append(_bind(step, buffers, context, kernels, scalars))
                else:
                    assert isinstance(step, LibraryCall), "a plan for the CPU cannot run on a GPU"
                    with context.loading():
                        steps.append(step.bind())
        super().__init__(steps, context.driver)

    def in_order(self, addresses: Mapping[str, int]) -> tuple[int, ...]:
        """What a run is given, with 0 for the buffers that are absent."""
        return tuple(addresses.get(name, 0) for name in self.buffers)
