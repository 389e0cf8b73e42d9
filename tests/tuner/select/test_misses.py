"""The misses are a workload that lasts, with devices and counts."""

import subprocess
import sys
from dataclasses import replace

import pytest

from solvers.device import CPU, named_device
from tuner import Problem
from tuner.select import misses

SMALL, OTHER, THIRD = (
    Problem.from_key(f"fwd-fp32-NCHW-n{n}-c3-k5-g1-i7x7-f3x3-p0x0-s1x1-d1x1") for n in (1, 2, 3)
)
H100 = named_device("h100")
PROGRAM = """
import multiprocessing, os, sys, numpy as np, tuner

def convolve(n, calls):
    for _ in range(calls):
        tuner.conv_forward(np.ones((n, 3, 7, 7), np.float32), np.ones((5, 3, 3, 3), np.float32))

convolve(1, 3)
if not os.fork():
    convolve(1, 2)
    sys.exit()
os.wait()
multiprocessing.get_context("fork").Process(target=convolve, args=[2, 4]).start()
convolve(3, 1)
"""


def listed(convtune, *options):
    return {row["key"]: row["count"] for row in convtune("problems", "--misses", "--json", *options).rows}


def test_each_call_of_ranks_and_their_forks_is_counted_once(convtune, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    ranks = [subprocess.Popen([sys.executable, "-c", PROGRAM]) for _ in range(2)]
    assert [rank.wait(60) for rank in ranks] == [0, 0]
    assert listed(convtune, "--device", "cpu") == {SMALL.key: 10, OTHER.key: 8, THIRD.key: 2}


def test_tuning_keeps_them_so_a_short_search_can_go_on(convtune, user_db):
    misses.note(SMALL, CPU, user_db)
    tune = ("tune", "--misses", "--device", "cpu", "--json")
    assert convtune(*tune, "--trials", 1).rows[0]["trials"] == 1
    assert convtune(*tune, "--trials", 2).rows[0]["status"] == "tuned"
    assert convtune("find", "--misses", "--device", "cpu", "--json").rows[0]["source"] == "user"


@pytest.mark.parametrize("command", ["tune", "bench", "find", "solvers", "problems"])
def test_a_gpus_misses_are_neither_used_nor_lost_on_the_cpu(convtune, user_db, command):
    misses.note(SMALL, H100, user_db)
    result = convtune(command, "--misses", "--device", "cpu")
    assert result.status == 0 and SMALL.key not in result.out and H100.name in result.err
    assert listed(convtune, "--device", "h100") == {SMALL.key: 1}


def test_any_model_can_be_named(convtune, user_db):
    misses.note(SMALL, replace(H100, name="Quadro RTX 6000/8000"), user_db)
    assert listed(convtune, "--device", "quadro rtx 6000/8000") == {SMALL.key: 1}


def test_those_that_a_release_noted_count_for_every_device(convtune, user_db):
    misses.folder(user_db).mkdir()
    for name in (SMALL.key, "notes.txt"):
        (misses.folder(user_db) / name).touch()
    assert listed(convtune, "--device", "h100") == listed(convtune, "--device", "cpu") == {SMALL.key: 1}


def test_they_are_found_beside_a_database_under_a_tilde(convtune, user_db, monkeypatch):
    monkeypatch.setenv("HOME", str(user_db.parent))
    misses.note(SMALL, CPU, user_db.with_name("other.db"))
    assert listed(convtune, "--db=~/other.db", "--device", "cpu") == {SMALL.key: 1}


def test_a_folder_that_cannot_be_written_costs_nothing(user_db, caplog):
    misses.folder(user_db).touch()
    misses.note(SMALL, CPU, user_db)
    assert misses.read(user_db) == {} and not caplog.messages
