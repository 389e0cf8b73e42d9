import subprocess
import sys
from types import SimpleNamespace

import pytest

import tuner
from solvers import child
from solvers.device import named_device
from tuner import devices

KEY = "fwd-fp16-NHWC-n1-c8-k8-g1-i8x8-f3x3-p1x1-s1x1-d1x1"
FIND_THEN_FORK = f"""
import os, sys, tuner
from cuda.bindings import driver
assert tuner.find({KEY!r})[0].device.is_gpu and tuner.find({KEY!r}, 0)
if not os.fork():
    os._exit(int(driver.cuInit(0)[0]))
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_child_describes_the_gpus_while_cuda_has_not_started(monkeypatch, noisy_start):
    planted = """
from solvers import device
from solvers.cuda import driver
driver.gpu_count, driver.probe_device = lambda: 1, lambda _: device.named_device("a100")
"""
    unstarted = SimpleNamespace(cuDeviceGetCount=lambda: (3, None), cuCtxGetDevice=lambda: (3, None))
    monkeypatch.setattr(child, "_START", planted + child._START)
    monkeypatch.setattr(devices, "_driver", lambda: unstarted)
    monkeypatch.setattr(devices, "_probed_by_child", devices._probed_by_child.__wrapped__)
    assert tuner.find(KEY)[0].device == named_device("a100")


@pytest.mark.gpu
def test_a_process_that_called_find_can_fork_and_use_cuda():
    subprocess.run([sys.executable, "-c", FIND_THEN_FORK], check=True, timeout=60)
