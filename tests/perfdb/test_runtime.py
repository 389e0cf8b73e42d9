import os
import random
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from perfdb import Database, DatabaseError, ShippedRecords, UserRecords, runtime
from perfdb.exchange import export_lines, read_source
from perfdb.text import HEADER, entry_lines
from tests.perfdb.rows import KEY, searched, times, trial


@pytest.fixture
def path(tmp_path):
    Database(tmp_path / "tuned.db").store(searched(trial()))
    return tmp_path / "tuned.db"


def run_sql(sql):
    def spoil(path):
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(sql)

    return spoil


SPOILERS = {
    "not a database": lambda path: path.write_text("my notes\n" * 100),
    "file is not": lambda path: path.write_text("\n"),
    "malformed": lambda path: path.write_bytes(path.read_bytes()[:9000]),
    "newer convtune": run_sql("PRAGMA user_version = 99"),
    "not a convtune database": run_sql("PRAGMA application_id = 0; PRAGMA user_version = 0"),
    "damaged row": run_sql("""UPDATE records SET config = '{"tile": "1); evil("}'"""),
    "no such table": run_sql("DROP TABLE records"),
}


@pytest.mark.parametrize("cause", SPOILERS)
def test_an_unusable_file_costs_one_warning_and_is_left_alone(path, cause, caplog):
    SPOILERS[cause](path)
    before = path.read_bytes()
    for records in (UserRecords(path), UserRecords(path)):
        assert not records.lookup("cpu", KEY)
        assert not records.store(searched(trial()))
        assert not records.store_job_result("cpu", KEY, [trial()], 5)
        records.keys("cpu")
    (warning,) = caplog.messages
    assert cause in warning and str(path) in warning
    assert path.read_bytes() == before


def test_no_damage_to_the_bytes_makes_a_lookup_raise(path):
    sound, rng, survived = path.read_bytes(), random.Random(0), set()
    used = [offset for offset, byte in enumerate(sound) if byte]
    for _ in range(300):
        damaged = bytearray(sound)
        for offset in rng.sample(used, 2):
            damaged[offset] = rng.randrange(256)
        path.write_bytes(damaged)
        records = UserRecords(path)
        assert all(isinstance(name, str) for name in records.keys("cpu") + records.devices())
        survived.add(bool(records.lookup("cpu", KEY, trials=True)))
    assert survived == {False, True}


def test_a_missing_file_is_not_created_and_is_used_once_it_exists(tmp_path, caplog):
    records = UserRecords(tmp_path / "later.db")
    assert (bool(records.lookup("cpu", KEY)), records.devices()) == (False, [])
    assert (list(tmp_path.iterdir()), caplog.messages) == ([], [])
    assert records.store(searched(trial()))
    assert times(records.lookup("cpu", KEY)) == [10]


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_a_path_that_is_no_file_is_refused(tmp_path, caplog, make):
    make(tmp_path / "odd")
    assert not UserRecords(tmp_path / "odd").lookup("cpu", KEY)
    assert "not a regular file" in caplog.text
    with pytest.raises(DatabaseError, match="not a regular file"):
        Database(tmp_path / "odd").prepare()


def test_a_locked_file_is_waited_for_once_and_used_as_soon_as_it_is_free(path, caplog, monkeypatch):
    records, waits_s, reading = UserRecords(path), [], runtime.reading
    monkeypatch.setattr(runtime, "reading", lambda path, s: waits_s.append(s) or reading(path, s))
    with closing(sqlite3.connect(path)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        assert not records.lookup("cpu", KEY) and not records.lookup("cpu", KEY)
    assert times(records.lookup("cpu", KEY)) == [10]
    assert (waits_s, records.unanswered) == ([runtime.READ_WAIT_S, 0], 2)
    assert len(caplog.messages) == 1 and "locked" in caplog.text


def test_a_lookup_leaves_no_lock_even_after_a_damaged_row(path):
    records = UserRecords(path)
    for spoil in (lambda path: None, SPOILERS["damaged row"]):
        spoil(path)
        records.lookup("cpu", KEY, trials=True), records.keys("cpu")
        with closing(sqlite3.connect(path, timeout=0)) as writer:
            writer.execute("BEGIN EXCLUSIVE")


def test_a_miss_does_not_outlive_a_write_or_a_replaced_file(path, tmp_path):
    records = UserRecords(path)
    assert not records.lookup("cpu", "a") and not records.lookup("cpu", "b")
    Database(path).store(searched(trial(), key="a"))
    assert records.lookup("cpu", "a") and not records.lookup("cpu", "b")
    Database(tmp_path / "other.db").store(searched(trial(), key="b"))
    (tmp_path / "other.db").replace(path)
    assert records.lookup("cpu", "b") and not records.lookup("cpu", "a")


@pytest.mark.parametrize("read_only", ["file", "folder"])
def test_a_read_only_database_of_a_release_serves_lookups_and_refuses_to_store(path, read_only):
    shutil.copy(Path(__file__).parent / "fixtures/schema-001.db", path)
    program = f"""
import os, perfdb
if os.getuid() == 0:  # root ignores permissions
    os.chroot(".")
    os.setuid(65534)
records = perfdb.UserRecords("tuned.db")
print(records.store_job_result("cpu", "a", [], 1), len(records.lookup("cpu", {KEY!r}).ranked_records))
perfdb.Database("tuned.db").prepare()
"""
    path.chmod(0o444 if read_only == "file" else 0o666)
    path.parent.chmod(0o777 if read_only == "file" else 0o555)
    environment = {**os.environ, "PYTHONPATH": str(runtime.SHIPPED_FOLDER.parents[1])}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=path.parent, env=environment, capture_output=True, text=True
    )
    path.parent.chmod(0o700)
    assert done.stdout == "False 2\n" and "carries on" not in done.stderr
    assert "DatabaseError: database tuned.db: attempt to write a readonly database" in done.stderr


def test_threads_share_one_reader(path):
    records = UserRecords(path)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: times(records.lookup("cpu", KEY)), range(64))) == [[10]] * 64


def test_a_lookup_imports_nothing_heavy(path):
    program = f"""
import sys, perfdb
assert perfdb.UserRecords({str(path)!r}).lookup("cpu", {KEY!r})
print(sorted(sys.modules.keys() & {{"numpy", "solvers", "tuner"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_shipped_records_answer_as_the_database_that_they_came_from(tmp_path, line_end):
    database, keys = Database(tmp_path / "source.db"), ["a", "a-bias", "a1", "b"]
    for device in ("H100", "H100 PCIe"):
        for number, key in enumerate(keys, start=len(device)):
            database.store(searched(trial(time_us=number), trial("b"), key=key, device=device, torch_us=3))
        lines = export_lines(database, device, records_only=True)
        (tmp_path / f"{device}.jsonl").write_text("".join(line + line_end for line in lines), newline="")
    shipped, user = ShippedRecords(tmp_path), UserRecords(database.path)
    assert shipped.devices() == user.devices() == ["H100", "H100 PCIe"]
    for device in (*user.devices(), "absent"):
        for key in (*keys, "a-", "c"):
            assert shipped.lookup(device, key) == user.lookup(device, key)
            assert shipped.keys(device, key, limit=2) == user.keys(device, key, limit=2)
    assert shipped.keys("H100") == keys


def test_a_damaged_shipped_file_costs_one_warning(tmp_path, caplog):
    (tmp_path / "gpu.jsonl").write_bytes(b"\xff")
    assert ShippedRecords(tmp_path).devices() == []
    assert len(caplog.messages) == 1


def test_the_files_that_ship_are_exports_of_one_device_each():
    for file in runtime.SHIPPED_FOLDER.glob("*.jsonl"):
        entries = list(read_source(file))
        assert len({entry.device for entry in entries}) == 1
        assert not any(entry.trials for entry in entries)
        assert file.read_text().splitlines() == [
            HEADER,
            *sorted(line for entry in entries for line in entry_lines(entry)),
        ]
