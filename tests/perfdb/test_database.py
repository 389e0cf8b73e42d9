import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from perfdb import Database, DatabaseError, UserRecords
from perfdb.exchange import export_lines, read_source
from tests.perfdb.rows import KEY, searched, times, trial

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def database(tmp_path):
    return Database(tmp_path / "new folder" / "what?#100%.db")


def test_an_entry_comes_back_as_stored_and_only_for_its_device(database):
    entry = searched(trial(), trial("x'); DROP TABLE trials;--", outcome="fault", detail="é\0"), torch_us=2)
    database.store(entry)
    assert database.read("cpu", KEY) == entry
    assert not database.read("gpu", KEY)
    assert [path.name for path in database.path.parent.iterdir()] == ["what?#100%.db"]


@pytest.mark.parametrize("afresh", [False, True])
def test_a_narrowed_search_never_displaces_a_better_record(database, afresh):
    database.store(searched(trial(time_us=5, workspace_bytes=64)))
    narrowed = searched(trial(time_us=8, workspace_bytes=64), trial(tile=2, time_us=9), complete=False)
    database.store(narrowed, afresh)
    assert times(database.read("cpu", KEY)) == [5, 9]


def test_a_narrowed_search_serves_calls_but_is_not_complete(database):
    database.store(searched(trial(), complete=False))
    entry = UserRecords(database.path).lookup("cpu", KEY)
    assert (times(entry), entry.complete) == ([10], False)


def test_a_later_race_overrules_the_times_of_an_earlier_one(database):
    database.store(searched(trial("a", time_us=10), trial_budget=4))
    entry = database.store(searched(trial("a", time_us=12), trial("b", time_us=11), trial_budget=8))
    assert [record.solver for record in entry.records] == ["b", "a"]
    assert sorted(search.trial_budget for search in entry.searches) == [4, 8]


@pytest.mark.parametrize("complete", [False, True])
def test_only_starting_afresh_forgives_a_hang(database, complete):
    database.store(searched(trial(outcome="hang")))
    assert times(database.store(searched(trial(), complete=complete))) == []
    assert times(database.store(searched(trial(), complete=complete), afresh=True)) == [10]


def test_starting_afresh_replaces_one_problem(database):
    for key in (KEY, "other"):
        database.store(searched(trial(time_us=1), key=key))
    fresh = searched(trial(tile=2, time_us=7))
    database.store(fresh, afresh=True)
    assert (database.read("cpu", KEY), times(database.read("cpu", "other"))) == (fresh, [1])


def test_starting_afresh_keeps_what_it_could_not_measure_again(database):
    others = trial("plug-in", time_us=1), trial(version=2, time_us=2), trial("library", time_us=3)
    database.store(searched(*others, torch_us=5))
    database.store(searched(trial(time_us=4)))
    fresh = searched(trial(tile=2, time_us=7), trial("library", outcome="compile-error"))
    entry = database.store(fresh, afresh=True)
    assert (times(entry), entry.torch_us) == ([1, 2, 3, 7], 5)


@pytest.mark.parametrize("afresh", [False, True])
def test_pytorchs_time_stays_until_it_is_measured_again(database, afresh):
    database.store(searched(trial(), torch_us=5))
    assert database.store(searched(trial()), afresh).torch_us == 5
    assert database.store(searched(trial(), torch_us=6), afresh).torch_us == 6


def test_an_interrupted_write_stores_nothing(database):
    database.prepare()
    with pytest.raises(KeyboardInterrupt), database.writing() as transaction:
        transaction.put(searched(trial()))
        raise KeyboardInterrupt
    assert list(database.entries()) == []


def test_a_trigger_in_a_file_from_elsewhere_is_not_run(database):
    database.store(searched(trial()))
    with closing(sqlite3.connect(database.path)) as connection:
        connection.execute(
            "CREATE TRIGGER t AFTER INSERT ON trials BEGIN UPDATE records SET time_us = 1; END"
        )
    with pytest.raises(DatabaseError, match="not authorized"):
        database.store(searched(trial(), key="other"))
    assert times(database.read("cpu", KEY)) == [10]


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("*.db")), ids=lambda path: path.name)
def test_files_of_every_released_version_still_open(fixture, tmp_path):
    database = Database(shutil.copy(fixture, tmp_path))
    (expected,) = (entry for entry in read_source(fixture.with_suffix(".jsonl")) if entry.device == "cpu")
    assert times(expected) == [20.5, 31.25]
    assert UserRecords(database.path).lookup("cpu", KEY, trials=True) == expected
    assert database.path.read_bytes() == fixture.read_bytes()
    assert list(export_lines(database)) == fixture.with_suffix(".jsonl").read_text().splitlines()
    database.store(searched(trial(), device="new"))
    with closing(sqlite3.connect(database.path)) as connection:
        assert connection.execute("SELECT time_us FROM winners WHERE device = 'cpu'").fetchall() == [(20.5,)]
    assert list(database.entries())[:-1] == list(read_source(fixture.with_suffix(".jsonl")))
    assert len(list(export_lines(database, "new"))) == 4


def test_the_newest_fixture_has_todays_tables(database):
    def tables(path):
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as connection:
            query = "SELECT sql FROM sqlite_master WHERE tbl_name != '_sqlite_migrations' ORDER BY name"
            return connection.execute(query).fetchall()

    database.prepare()
    assert tables(database.path) == tables(max(FIXTURES.glob("*.db")))
