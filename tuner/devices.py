"""This machine's devices. Describing them never starts CUDA, which would leave it unusable after a fork."""

import os
from functools import cache
from typing import Any

from solvers.child import Child
from solvers.cuda.driver import gpu_count, probe_device
from solvers.device import CPU, Device, named_device


@cache
def _driver() -> Any:
    """None without an NVIDIA driver, or without the CUDA extra."""
    try:
        from cuda.bindings import driver

        driver.cuDriverGetVersion()
    except (ImportError, OSError, RuntimeError):
        return None
    return driver


def _probed() -> list[Device]:
    return [probe_device(ordinal) for ordinal in range(gpu_count())]


def serve(parent: Any) -> None:
    parent.send(_probed())


@cache
def _probed_by_child(_visible_devices: str | None) -> list[Device]:
    with Child(__name__) as child:
        return child.connection.recv()


def visible_gpus() -> list[Device]:
    """In the order of their ordinals."""
    if not _driver():
        return []
    has_started = not _driver().cuDeviceGetCount()[0]  # it fails until someone has called cuInit
    return _probed() if has_started else _probed_by_child(os.environ.get("CUDA_VISIBLE_DEVICES"))


def device_at(ordinal: int | None) -> Device:
    return CPU if ordinal is None else visible_gpus()[ordinal]


def callers_ordinal() -> int | None:
    """The GPU that this thread has made current, or else the first, or else the CPU."""
    if not visible_gpus():
        return None
    status, handle = _driver().cuCtxGetDevice()
    return 0 if status else int(handle)


def ordinals_named(name: str | None) -> list[int | None]:
    """The devices to measure on: every GPU or else the CPU (None), one model's GPUs, or those numbered."""
    gpus: list[int | None] = list(range(len(visible_gpus())))
    if name is None:
        return gpus or [None]
    if name.lower() == CPU.name:
        return [None]
    numbers = [word.strip().removeprefix("cuda:") for word in name.split(",")]
    if all(number.isdecimal() for number in numbers):
        if missing := [number for number in map(int, numbers) if number not in gpus]:
            raise ValueError(f"there is no GPU {missing[0]}: {len(gpus)} visible")
        return list(dict.fromkeys(map(int, numbers)))
    present = [ordinal for ordinal in gpus if device_at(ordinal).name.lower() == name.lower()]
    present = present or [ordinal for ordinal in gpus if device_at(ordinal) == named_device(name)]
    if not present:
        raise ValueError(f"measuring needs the device itself, and no {named_device(name).name} is visible")
    return present
