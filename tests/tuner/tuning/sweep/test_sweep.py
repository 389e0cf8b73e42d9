import asyncio
import dataclasses
import importlib
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from perfdb import Database
from solvers.device import CPU
from tests.tuner.planted import SMALL, LosesOneMachine, Planted, plant
from tuner.tuning.search.request import Effort
from tuner.tuning.sweep import sweep
from tuner.tuning.sweep.cluster import DaskWorkers
from tuner.tuning.sweep.local import LocalWorkers

ROOT = Path(__file__).parents[4]
PROBLEMS = [dataclasses.replace(SMALL, n=n) for n in range(6, 0, -1)]
# The first problem is tuned as usual, and the second one hangs.
HANGING_SWEEP = """
import signal, sys
from solvers import registry
from tests.tuner.planted import HangsOnOneImage
from tuner.cli import main
registry.all_solvers()["direct"] = HangsOnOneImage()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored
sys.exit(main(sys.argv[1:]))
"""


def keys(tunings):
    return sorted(tuning.problem.key for tuning in tunings)


def has_ended(pid):
    for _ in range(200):
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
        if not state or state.startswith("Z"):
            return True
        time.sleep(0.05)
    return False


@pytest.mark.parametrize(("interrupt", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_sweep_leaves_no_process_and_resumes(interrupt, status, convtune):
    arguments = ["tune", PROBLEMS[0].key, PROBLEMS[-1].key, "--device", "cpu", "--json"]
    command = [sys.executable, "-c", HANGING_SWEEP, *arguments]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as tuning:
        printed, worker = json.loads(tuning.stdout.readline()), int(tuning.stderr.readline().split()[-1])
        tuning.send_signal(interrupt)
        assert (tuning.wait(), has_ended(worker)) == (status, True)
        assert "Traceback" not in tuning.stderr.read()
    resumed, rest = convtune(*arguments).rows
    assert (resumed["status"], resumed["time_us"], rest["status"]) == ("cached", printed["time_us"], "tuned")


def test_two_workers_share_the_problems(user_db):
    tunings = list(sweep(PROBLEMS + PROBLEMS, Effort(), LocalWorkers([None, None])))
    assert keys(tunings) == sorted(entry.key for entry in Database(user_db).entries() if entry.records)
    assert [tuning.status for tuning in tunings] == ["tuned"] * len(PROBLEMS)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        scheduler_port=0,
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        local_directory=tmp_path_factory.mktemp("dask"),
    ) as started:
        yield started


def test_a_lost_workers_problem_goes_to_another(cluster, convtune, user_db, tmp_path, monkeypatch, caplog):
    plant(monkeypatch, LosesOneMachine(tmp_path / "lost"))
    command = ("tune", *PROBLEMS, "--scheduler", cluster.scheduler_address, "--device", "cpu", "--json")
    result = convtune(*command)
    assert "leaving out the worker" in caplog.text
    assert (result.status, [row["status"] for row in result.rows]) == (0, ["tuned"] * len(PROBLEMS))
    assert sum(bool(entry.records) for entry in Database(user_db).entries()) == len(PROBLEMS)
    assert [row["status"] for row in convtune(*command).rows] == ["cached"] * len(PROBLEMS)


class Uninstalled(Planted):
    def __reduce__(self):
        return importlib.import_module, ("absent_plug_in",)


def test_a_worker_without_the_plug_in_says_so_and_lives(cluster, convtune, monkeypatch, caplog):
    plant(monkeypatch, Uninstalled("right"))
    monkeypatch.setattr("tuner.tuning.sweep.cluster.MAX_LOSSES", 1)
    result = convtune("tune", SMALL, "--scheduler", cluster.scheduler_address, "--device", "cpu")
    assert (result.status, "No module named 'absent_plug_in'" in caplog.text) == (1, True)


def test_a_frozen_scheduler_ends_the_sweep(cluster, monkeypatch):
    monkeypatch.setattr("tuner.tuning.sweep.cluster._ANSWER_TIMEOUT_S", 0.1)
    monkeypatch.setitem(cluster.scheduler.handlers, "ncores", lambda workers: asyncio.sleep(2, {}))
    with pytest.raises(RuntimeError, match="scheduler has not answered"):
        list(sweep([SMALL], Effort(), DaskWorkers(cluster.scheduler_address)))


def test_a_cluster_without_the_device_says_so(cluster, convtune):
    result = convtune("tune", SMALL, "--scheduler", cluster.scheduler_address, "--device", "99")
    assert (result.status, "no worker of the cluster" in result.err) == (1, True)


@pytest.mark.parametrize("address", ["", "no port"])
def test_a_malformed_address_is_refused(address, convtune):
    pytest.importorskip("distributed")
    result = convtune("tune", SMALL, "--scheduler", address)
    assert (result.status, "--scheduler" in result.err) == (2, True)


def test_every_problem_is_tuned_for_each_model_in_the_cluster(cluster, user_db):
    rename = "from tuner.tuning.sweep import cluster; cluster.device_at = lambda _: other"
    with cluster.get_client() as client:
        client.wait_for_workers(2)
        other = dataclasses.replace(CPU, name="another model")
        client.run(lambda: exec(rename, {"other": other}), workers=list(client.nthreads())[:1])
    list(sweep(PROBLEMS[:2], Effort(), DaskWorkers(cluster.scheduler_address, "cpu")))
    found = {(entry.device, entry.key) for entry in Database(user_db).entries() if entry.records}
    assert found == {(name, each.key) for name in ("cpu", "another model") for each in PROBLEMS[:2]}
