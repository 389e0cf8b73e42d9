"""What running jobs measure: how it ranks, how it is replaced, and how it is shared."""

import sqlite3
from contextlib import closing

import pytest

from perfdb import Database, UserRecords, runtime
from perfdb.exchange import export_lines, merge
from tests.perfdb.rows import KEY, searched, trial


def ranked(path):
    """The times in order. The view must agree on the first."""
    times_us = [record.time_us for record in UserRecords(path).lookup("cpu", KEY).ranked_records]
    with closing(sqlite3.connect(path)) as connection:
        assert [us for (us,) in connection.execute("SELECT time_us FROM winners")] == times_us[:1]
    return times_us


def measure(path, *trials, torch_us=20):
    return UserRecords(path).store_job_result("cpu", KEY, trials, torch_us)


@pytest.mark.parametrize(("complete", "order_us"), [(True, [9, 3]), (False, [3, 9])])
def test_they_rank_below_a_complete_search(user_db, complete, order_us):
    assert measure(user_db, trial(time_us=3))
    Database(user_db).store(searched(trial(time_us=9), complete=complete))
    assert ranked(user_db) == order_us


def test_a_newer_measurement_replaces_a_faster_one_even_from_the_future(user_db, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(runtime.time, "time", lambda: 9e9)
        measure(user_db, trial(tile=1, time_us=3), trial(tile=2, time_us=4))
    measure(user_db, trial(tile=2, time_us=8), torch_us=7)
    (record,) = UserRecords(user_db).lookup("cpu", KEY).job_records
    assert (ranked(user_db), record.torch_us) == ([8], 7)


def test_a_config_that_disagreed_never_serves_again(user_db):
    Database(user_db).store(searched(trial(tile=1, time_us=1), complete=False))
    measure(user_db, trial(tile=1, time_us=2), trial(tile=2, time_us=5))
    measure(user_db, trial(tile=1, outcome="wrong"))
    assert ranked(user_db) == [5]
    measure(user_db, trial(tile=1, time_us=2))
    assert ranked(user_db) == []


@pytest.mark.parametrize("records_only", [False, True])
def test_the_newest_survives_a_merge_of_exports_in_any_order(tmp_path, monkeypatch, records_only):
    exports = [tmp_path / "old.jsonl", tmp_path / "new.jsonl"]
    for number, export in enumerate(exports, start=1):
        monkeypatch.setattr(runtime.time, "time", lambda number=number: number)
        measure(path := export.with_suffix(".db"), trial(tile=number, time_us=number))
        export.write_text("\n".join(export_lines(Database(path), records_only=records_only)))
    for step in (1, -1):
        merge(merged := Database(tmp_path / f"merged{step}.db"), exports[::step])
        assert list(merged.entries()) == list(Database(path).entries())


def test_what_a_lock_holds_up_goes_with_the_next_result(user_db, monkeypatch, caplog):
    monkeypatch.setattr(runtime, "JOB_WRITE_WAIT_S", 0.01)
    records = UserRecords(user_db)
    with Database(user_db).writing():
        assert not records.store_job_result("cpu", KEY, [trial(outcome="wrong")], None)
    assert records.store_job_result("cpu", "next", [trial()], None)
    assert Database(user_db).read("cpu", KEY).trials and not caplog.messages


def test_an_impossible_value_is_not_stored_and_raises_nothing(user_db):
    assert not measure(user_db, trial(), torch_us=float("nan"))
