"""Runs one launch on host buffers, after the checks that the driver would make."""

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from solvers.cuda.params import pack_params
from solvers.device import Device
from solvers.plan import Launch, Pointer, ceil_div
from tuner.contract.emulator import tensor_maps
from tuner.contract.emulator.build import HostKernel, host_kernel, runtime

POISON = 0xFF
_GAP_BYTES = 4096
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_PARAMS_BYTES = 32764
_REGISTERS_PER_QUARTER_SM = 16384


class EmulatorFault(AssertionError):
    """A launch did what a GPU would refuse, or leaves undefined."""


class Buffer:
    """Poisoned bytes with no more than the given alignment, and a record of which of them were written."""

    def __init__(self, name: str, size_bytes: int, alignment_bytes: int, writable: bool) -> None:
        storage = np.full(size_bytes + 2 * _GAP_BYTES, POISON, np.uint8)
        start = _GAP_BYTES - (storage.ctypes.data + alignment_bytes) % (2 * alignment_bytes)
        self.name = name.encode()
        self.bytes = storage[start : start + size_bytes]
        self.address = storage.ctypes.data + start
        self.written = np.zeros(size_bytes, bool) if writable else None

    def region(self) -> tuple[int, ...]:
        """`struct Region`."""
        written = 0 if self.written is None else self.written.ctypes.data
        return np.frombuffer(self.name, np.uint8).ctypes.data, self.address, self.bytes.size, written


def _broken_rules(launch: Launch, kernel: HostKernel, packed: Any, device: Device) -> list[str]:
    grid, threads, cluster = launch.grid, launch.threads, launch.cluster_blocks
    is_grid_valid = all(1 <= blocks <= limit for blocks, limit in zip(grid, _MAX_GRID, strict=True))
    shared_bytes, params_bytes, packed_bytes = launch.shared_bytes, kernel.params_bytes, len(packed.data)
    max_cluster, needs_sm_90 = min(8, 4096 // max(threads, 1)), cluster != 1 or packed.tensor_maps
    rules = {
        f"grid {grid} is empty or too large": is_grid_valid,
        f"{threads} threads are beyond the launch bounds": 1 <= threads <= kernel.max_threads <= 1024,
        f"{shared_bytes} bytes of shared memory do not fit": shared_bytes <= device.shared_bytes,
        f"clusters of {cluster} do not divide grid {grid}": grid[0] % cluster == 0,
        "a cluster has at most 8 blocks, and is emulated up to 4096 threads": cluster <= max_cluster,
        "clusters and tensor maps need sm_90": device.compute_capability >= 90 or not needs_sm_90,
        "tensor maps must be __grid_constant__": "__grid_constant__" in kernel.text or not packed.tensor_maps,
        f"Params has {params_bytes} bytes, and {packed_bytes} were packed": params_bytes == packed_bytes,
        f"Params has more than {_MAX_PARAMS_BYTES} bytes": params_bytes <= _MAX_PARAMS_BYTES,
    }
    return [rule for rule, kept in rules.items() if not kept]


def _registers_per_thread(kernel: HostKernel) -> int:
    """What the compiler grants a kernel that uses setmaxnreg: all that its launch bounds allow."""
    warps = ceil_div(ceil_div(kernel.max_threads, 32) * kernel.blocks_per_sm, 4)
    return min(256, _REGISTERS_PER_QUARTER_SM // (32 * warps) // 8 * 8)


def run_launch(
    launch: Launch, buffers: Mapping[str, Buffer], device: Device, seed: int, scalars: Mapping[str, float]
) -> None:
    kernel, packed = host_kernel(launch.kernel, device.compute_capability), pack_params(launch, scalars)

    def refuse_if(complaint: str) -> None:
        if complaint:
            raise EmulatorFault(f"{complaint}\n{launch.kernel.name} {dict(launch.kernel.constants)}")

    def address_of(pointer: Pointer) -> int:
        return (buffers[pointer.buffer].address if pointer.buffer in buffers else 0) + pointer.offset_bytes

    refuse_if("; ".join(_broken_rules(launch, kernel, packed, device)))
    params = Buffer("params", len(packed.data), 64, writable=False)
    params.bytes[:] = packed.data
    for offset, pointer in packed.pointers:
        struct.pack_into("<Q", params.bytes.data, offset, address_of(pointer))
    encoded_maps = []
    for offset, tensor_map in packed.tensor_maps:
        for rule in tensor_maps.broken_rules(tensor_map, address_of(tensor_map.pointer)):
            refuse_if(f"the driver requires that {rule}: {tensor_map}")
        encoded_maps.append(tensor_maps.encode(tensor_map, address_of(tensor_map.pointer)))
        struct.pack_into("<Q", params.bytes.data, offset, encoded_maps[-1].ctypes.data)

    regions = np.array([buffer.region() for buffer in buffers.values()], np.int64)
    addresses = (kernel.entry, params.address, regions.ctypes.data)
    shape = (*launch.grid, launch.threads, launch.cluster_blocks, launch.shared_bytes)
    fields = (*addresses, params.bytes.size, len(regions), *shape, _registers_per_thread(kernel), seed)
    refuse_if(kernel.with_lines(runtime().run_launch(np.array(fields, np.int64).ctypes).decode()))
