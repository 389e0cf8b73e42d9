import os
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

import tuner
from perfdb import Database
from solvers.device import named_device
from tuner import settings
from tuner.runtime import adaptive
from tuner.runtime.offload import Offload
from tuner.runtime.proposals import STAGES, propose

CALL = SimpleNamespace(
    problem=tuner.Problem.parse("fwd-fp16-NHWC-n8-c48-k80-g1-i20x20-f3x3-p1x1-s1x1-d1x1"),
    device=named_device("a100"),
)


@pytest.fixture
def offload():
    offload = Offload()
    yield offload
    offload.close()


def test_a_child_proposes_and_stores_what_this_process_would(offload, user_db):
    here, timed = Offload(), []
    here.cancel()
    for stage in range(len(STAGES)):
        found, expected = (propose(side, stage, timed, CALL, settings.current()) for side in (offload, here))
        assert found == expected and len(found) > bool(timed)
        timed += [replace(solution, time_us=10.0) for solution in found[bool(timed) :]]
    trials = [timed[0].as_trial(10.0)]
    offload(adaptive._store, settings.current(), CALL.device.name, CALL.problem.key, trials, 12.0)
    ((record,),) = [entry.job_records for entry in Database(user_db).entries()]
    assert (record.config, record.torch_us) == (timed[0].config, 12.0)
    assert offload(os.getpid) != os.getpid() == here(os.getpid)


def test_what_a_child_cannot_do_is_done_here(offload):
    assert offload(lambda: 7) == 7 and offload.has_failed
    with pytest.raises(ValueError, match="invalid literal"):
        Offload()(int, "seven")


def _sleep_in_a_child(parent_pid):
    time.sleep(600 * (os.getpid() != parent_pid))
    return os.getpid()


def test_cancelling_does_not_wait_for_the_child(offload):
    threading.Timer(0.5, offload.cancel).start()
    assert offload(_sleep_in_a_child, os.getpid()) == os.getpid()
