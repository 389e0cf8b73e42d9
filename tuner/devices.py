"""This machine's devices. Describing them never starts CUDA, which would leave it unusable after a fork."""

import io
import os
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

from solvers.answers import skip_to_answers
from solvers.cuda.driver import gpu_count, probe_device
from solvers.device import CPU, Device, named_device

_PROBE = """
import sys
sys.path[:] = sys.argv[1:]
import pickle
from solvers.answers import take_stdout
from solvers.cuda.driver import gpu_count, probe_device
with take_stdout() as answers:
    pickle.dump([probe_device(ordinal) for ordinal in range(gpu_count())], answers)
"""


@cache
def _has_driver() -> bool:
    try:
        from cuda.bindings import driver

        driver.cuDriverGetVersion()
    except (ImportError, OSError, RuntimeError):
        return False
    return True


def _has_started() -> bool:
    from cuda.bindings import driver

    return not driver.cuDeviceGetCount()[0]  # it fails until someone has called cuInit


@cache
def _probed_by_child(_visible_devices: str | None) -> list[Device]:
    command = [sys.executable, "-c", _PROBE, str(Path(__file__).parents[1]), *map(str, sys.path)]
    environment = os.environ | {"CONVTUNE_RUN": ""}
    output = io.BytesIO(subprocess.check_output(command, stdin=subprocess.DEVNULL, env=environment))
    skip_to_answers(output)
    return pickle.load(output)


def visible_gpus() -> list[Device]:
    """In the order of their ordinals."""
    if not _has_driver():
        return []
    if _has_started():
        return [probe_device(ordinal) for ordinal in range(gpu_count())]
    return _probed_by_child(os.environ.get("CUDA_VISIBLE_DEVICES"))


def device_at(ordinal: int | None) -> Device:
    return CPU if ordinal is None else visible_gpus()[ordinal]


def callers_ordinal() -> int | None:
    """The GPU that this thread has made current, or else the first, or else the CPU."""
    if not (visible_gpus() and _has_started()):
        return 0 if visible_gpus() else None
    from cuda.bindings import driver

    status, handle = driver.cuCtxGetDevice()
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
