"""Searches outlive forks, signals from outside, and the loss of their workers."""

import os
import signal
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path

import pytest

from solvers.device import CPU
from solvers.direct.solver import Direct
from solvers.plan import HostCall, Plan
from tests.tuner.planted import SMALL
from tests.tuner.tuning.sweep.test_sweep import ROOT, has_ended
from tuner.tuning.measure import ListJob
from tuner.tuning.measure.job import Candidate
from tuner.tuning.measure.supervisor import borrowed_worker
from tuner.tuning.search.request import Effort
from tuner.tuning.sweep import Backlog, cluster

FORK_IN_A_SEARCH = """
import dataclasses, os, signal, sys, threading, time
import tuner
from solvers import registry
from tests.tuner.planted import SMALL, HangsOnOneImage
registry.all_solvers()["direct"] = HangsOnOneImage()
threading.Thread(target=tuner.tune, args=[dataclasses.replace(SMALL, n=1)], daemon=True).start()
input()
if not os.fork():
    signal.alarm(60)
    print(tuner.tune(SMALL, trials=2)[0].status, flush=True)
    input()
os._exit(0)
"""
FORK_IN_A_TRANSACTION = """
import os, sys, threading, time
from perfdb import Database
database, is_writing = Database(sys.argv[1], lock_wait_s=3), threading.Event()
def write():
    with database.writing():
        is_writing.set()
        time.sleep(0.3)
threading.Thread(target=write).start()
is_writing.wait()
if not os.fork():
    database.prepare()
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_child_forked_in_a_search_tunes_and_does_not_keep_its_parents_worker():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-W", "ignore", "-c", FORK_IN_A_SEARCH]
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as parent:
        worker = next(int(line.split()[-1]) for line in parent.stderr if line.startswith("hanging"))
        print(file=parent.stdin, flush=True)
        assert parent.stdout.readline() == "tuned\n"
        assert has_ended(worker)


def test_a_child_forked_in_a_transaction_can_write(user_db):
    subprocess.run([sys.executable, "-c", FORK_IN_A_TRANSACTION, user_db], cwd=ROOT, check=True)


class SignalledOnce(Direct):
    def __init__(self, number, marker):
        self._number, self._marker = number, marker

    def _signal(self, arrays):
        if not Path(self._marker).exists():
            Path(self._marker).touch()
            os.kill(os.getpid(), self._number)

    def plan(self, problem, device, config):
        return Plan((HostCall(self._signal), *super().plan(problem, device, config).steps))


@pytest.mark.parametrize(
    ("name", "outcome"),
    [("SIGTERM", "ok"), ("SIGINT", "ok"), ("SIGUSR1", "ok"), ("SIGSTOP", "ok"), ("SIGABRT", "fault")],
)
def test_only_a_signal_that_code_brings_on_itself_is_held_against_it(tmp_path, name, outcome):
    solver = SignalledOnce(signal.Signals[name], tmp_path / "signalled")
    candidates = [Candidate(solver, solver.default_config(SMALL, CPU))]
    with borrowed_worker(None, tmp_path) as worker:
        (job,) = worker.run([ListJob(problem=SMALL, candidates=candidates, timed=False, hang_timeout_s=2)])
    assert [trial.outcome for trial in job.in_order()] == [outcome]


class Client:
    """A cluster whose workers tell their device at once, and never finish a job."""

    def __init__(self):
        self.workers, self.jobs = {"first": 1}, []

    def nthreads(self, callback_timeout):
        return self.workers

    def submit(self, function, *arguments, **options):
        future = Future()
        if function is cluster._identify:
            future.set_result(CPU)
        else:
            self.jobs.append(arguments[0])
        return future


@pytest.fixture
def deserted(monkeypatch):
    """A sweep whose only worker was lost in the middle of a job, and a function that lets time pass."""
    monkeypatch.setattr(cluster, "_POLL_S", 0)
    client, backlog = Client(), Backlog([SMALL], Effort())
    backlog.database.prepare()
    dispatcher = cluster._Dispatcher(client, backlog, None)

    def carry_on():
        assert not [finished for _ in range(3) for finished in dispatcher.turn()]

    carry_on()
    client.workers = {}
    carry_on()
    return client, carry_on


def test_a_worker_that_comes_back_at_its_address_gets_the_lost_job(deserted):
    client, carry_on = deserted
    client.workers = {"first": 1}
    carry_on()
    lost, again = client.jobs
    assert again == lost


def test_a_sweep_ends_when_no_worker_comes_back(deserted, monkeypatch):
    monkeypatch.setattr(cluster, "ORPHAN_WAIT_S", 0)
    with pytest.raises(RuntimeError, match="no worker is left for cpu"):
        deserted[1]()
