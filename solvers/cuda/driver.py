"""The GPUs of this machine, through the CUDA driver."""

import contextlib
from collections.abc import Iterator
from functools import cache
from typing import Any

from solvers.device import NAMED_DEVICES, Device


class CudaError(RuntimeError):
    """A call of the driver or of cuBLASLt failed. For the driver, its text is the CUresult's name."""


def checked(result: tuple[Any, ...], error: type[Exception] = CudaError) -> Any:
    """What a cuda-bindings call returned beside its status."""
    if result[0]:
        raise error(result[0].name)
    return result[1] if len(result) == 2 else result[1:]


@cache
def gpu_count() -> int:
    """How many GPUs are visible: none without the driver or the CUDA extra."""
    try:
        from cuda.bindings import driver

        checked(driver.cuInit(0))
        return checked(driver.cuDeviceGetCount())
    except (ImportError, OSError, RuntimeError):
        return 0


@cache
def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver runs, such as (12, 8)."""
    from cuda.bindings import driver

    version = checked(driver.cuDriverGetVersion())
    return version // 1000, version % 1000 // 10


def allows_early_launch(ordinal: int) -> bool:
    """Whether a kernel may start before its predecessor ends. Graphs record that from CUDA 12.3 on."""
    return probe_device(ordinal).compute_capability >= 90 and driver_version() >= (12, 3)


@cache
def probe_device(ordinal: int) -> Device:
    """Describe a visible GPU. This creates no context."""
    if not 0 <= ordinal < gpu_count():
        raise RuntimeError(
            f"GPU {ordinal} is not available ({gpu_count()} visible):"
            " convtune needs an NVIDIA driver, and its cuda12 or cuda13 extra"
        )
    from cuda.bindings import driver

    handle = checked(driver.cuDeviceGet(ordinal))

    def attribute(name: str) -> int:
        code = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return checked(driver.cuDeviceGetAttribute(code, handle))

    name = checked(driver.cuDeviceGetName(256, handle)).split(b"\0")[0].decode()
    sm_count = attribute("MULTIPROCESSOR_COUNT")
    for device in NAMED_DEVICES.values():
        if (device.name, device.sm_count) == (name, sm_count):
            return device
    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    gpus = [device for device in NAMED_DEVICES.values() if device.is_gpu]
    sibling = min(gpus, key=lambda device: abs(device.compute_capability - capability))
    pin_bytes_per_us = attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 4000
    return Device(
        name,
        capability,
        sm_count,
        attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        0.9 * pin_bytes_per_us or sibling.bytes_per_us,
        sibling.tensor_flops_per_us * sm_count / sibling.sm_count,
    )


@cache
def primary_context(ordinal: int) -> Any:
    """The context that CuPy and PyTorch use too."""
    from cuda.bindings import driver

    probe_device(ordinal)
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(ordinal))))


@contextlib.contextmanager
def current_gpu(ordinal: int) -> Iterator[None]:
    from cuda.bindings import driver

    checked(driver.cuCtxPushCurrent(primary_context(ordinal)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()
