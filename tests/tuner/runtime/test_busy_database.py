"""Calls on a database that another process is writing, or that holds very many problems."""

import sqlite3
import threading
from contextlib import closing
from dataclasses import replace

import pytest

import tuner
from perfdb import Database, Entry, Record
from solvers.device import CPU
from solvers.registry import all_solvers
from tuner import settings
from tuner.select import neighbours, records
from tuner.select.decide import Facts, decide
from tuner.select.stored import Stored

SMALL = tuner.Problem(n=9, c=4, k=8, input=(6, 6), filter=(1, 1))


def store(db, problem):
    """Makes `direct`, which no cost favours, the winner."""
    found = [
        Record(
            solver=name,
            solver_version=all_solvers()[name].version,
            config=all_solvers()[name].default_config(problem, CPU),
            time_us=time_us,
        )
        for name, time_us in {"direct": 1, "im2col-gemm": 900, "gemm-rewrite": 900}.items()
    ]
    Database(db).store(Entry(CPU.name, problem.key, tuple(found)))


def locked(db):
    holder = sqlite3.connect(db, check_same_thread=False)
    holder.execute("BEGIN EXCLUSIVE")
    return closing(holder)


def chosen():
    now = settings.current()
    decision = decide(SMALL, CPU, Facts(now, Stored(SMALL, CPU, now)))
    return decision.solution.solver == "direct", decision.max_calls > 0


def test_db_only_waits_for_a_lock(user_db):
    store(user_db, SMALL)
    with locked(user_db) as holder, tuner.options(find_mode="db-only"):
        release = threading.Timer(3 * records.READ_WAIT_S, holder.rollback)
        release.start()
        assert chosen() == (True, True)
        release.join()


def test_db_only_names_a_lock_that_outlasts_its_wait(user_db, monkeypatch):
    store(user_db, SMALL)
    monkeypatch.setattr(records, "LOCK_WAIT_S", 0.01)
    with (
        locked(user_db),
        tuner.options(find_mode="db-only"),
        pytest.raises(LookupError, match="stays locked"),
    ):
        chosen()


@pytest.mark.parametrize("stored", [SMALL, replace(SMALL, n=10)], ids=["record", "neighbour"])
def test_a_prediction_under_a_lock_gives_way(user_db, stored):
    store(user_db, stored)
    with locked(user_db):
        assert chosen() == chosen() == (False, False)
    assert chosen() == (True, True)


def test_the_nearest_problem_is_found_behind_many_that_sort_first(user_db):
    store(user_db, tuner.Problem(n=9, c=4, k=8, input=(7, 7), filter=(1, 1)))
    with closing(sqlite3.connect(user_db)) as connection, connection:
        far = ([SMALL.key.replace("-n9-", f"-n{n}-")] for n in range(10_000, 22_000))
        connection.executemany("INSERT INTO problems (device, key) VALUES ('cpu', ?)", far)
    ((_, nearest),) = neighbours.nearest(SMALL, CPU, [records.user_records(settings.current())], 1, None)
    assert "direct" in nearest.records
