"""Plain descriptions of the devices that solvers plan for."""

from dataclasses import dataclass
from functools import cache

SM_REGISTERS = 65536
RESERVED_SHARED_BYTES = 1024  # that the driver keeps for each block


@dataclass(frozen=True)
class Device:
    """One model of processor. Records are stored under its `name`.

    The two rates only scale the solvers' rough costs.
    """

    name: str
    compute_capability: int  # 90 for sm_90, and 0 for the CPU
    sm_count: int
    shared_bytes: int  # the most that one block can have
    bytes_per_us: float
    tensor_flops_per_us: float  # dense, in 16 bits

    @property
    def is_gpu(self) -> bool:
        return self.compute_capability > 0

    @property
    def architecture(self) -> str:
        """The compiler's target. wgmma only exists in Hopper's `a` target."""
        return "sm_90a" if self.compute_capability == 90 else f"sm_{self.compute_capability}"


def fitting_blocks(device: Device, registers: int, shared_bytes: int) -> int:
    """How many blocks, each with so many registers and bytes, an SM has room for."""
    by_shared_memory = (device.shared_bytes + RESERVED_SHARED_BYTES) // (shared_bytes + RESERVED_SHARED_BYTES)
    return min(by_shared_memory, SM_REGISTERS // registers)


CPU = Device("cpu", 0, 1, 0, 1e4, 5e4)
NAMED_DEVICES = {
    "cpu": CPU,
    "h100": Device("NVIDIA H100 80GB HBM3", 90, 132, 227 * 1024, 3.0e6, 8.0e8),
    "a100": Device("NVIDIA A100-SXM4-80GB", 80, 108, 163 * 1024, 1.8e6, 2.8e8),
    "rtx4090": Device("NVIDIA GeForce RTX 4090", 89, 128, 99 * 1024, 0.9e6, 1.6e8),
    "rtx5090": Device("NVIDIA GeForce RTX 5090", 120, 170, 99 * 1024, 1.6e6, 2.1e8),
    "v100": Device("Tesla V100-SXM2-16GB", 70, 80, 96 * 1024, 0.8e6, 1.1e8),
    "t4": Device("Tesla T4", 75, 40, 64 * 1024, 0.28e6, 0.5e8),
    "a10": Device("NVIDIA A10", 86, 72, 99 * 1024, 0.54e6, 1.1e8),
    "a10g": Device("NVIDIA A10G", 86, 80, 99 * 1024, 0.54e6, 0.65e8),
    "rtx3090": Device("NVIDIA GeForce RTX 3090", 86, 82, 99 * 1024, 0.84e6, 0.7e8),
    "l4": Device("NVIDIA L4", 89, 58, 99 * 1024, 0.27e6, 1.0e8),
    "l40s": Device("NVIDIA L40S", 89, 142, 99 * 1024, 0.78e6, 3.0e8),
    "h200": Device("NVIDIA H200", 90, 132, 227 * 1024, 4.3e6, 8.0e8),
    "b200": Device("NVIDIA B200", 100, 148, 227 * 1024, 7.0e6, 1.8e9),
}


@cache
def siblings(device: Device) -> list[Device]:
    """The other models with the same chip, such as the H100 for an H200. They differ in their memory."""
    chip = device.compute_capability, device.sm_count
    others = (other for other in NAMED_DEVICES.values() if other.name != device.name)
    return [other for other in others if (other.compute_capability, other.sm_count) == chip]


def named_device(name: str) -> Device:
    """The device with this short name or model name, however it is spaced or capitalised."""

    def plain(text: str) -> str:
        return "".join(filter(str.isalnum, text.lower()))

    for short_name, device in NAMED_DEVICES.items():
        if plain(name) in (short_name, plain(device.name)):
            return device
    raise ValueError(f"unknown device {name!r}: choose from {', '.join(NAMED_DEVICES)}")
