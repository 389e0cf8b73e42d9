"""Describes this machine's GPUs without starting CUDA here, which would leave it unusable after a fork."""

import io
import os
import pickle
import subprocess
import sys
from functools import cache

from solvers.answers import skip_to_answers
from solvers.cuda.driver import gpu_count, probe_device
from solvers.device import Device
from tuner.tuning.measure.supervisor import child_environment

_PROBE = """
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
    command, environment = [sys.executable, "-P", "-c", _PROBE], os.environ | child_environment()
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


def current_ordinal() -> int:
    """The GPU that this thread has made current, or else the first."""
    if not _has_started():
        return 0
    from cuda.bindings import driver

    status, handle = driver.cuCtxGetDevice()
    return 0 if status else int(handle)
