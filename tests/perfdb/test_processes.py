"""Real processes that share a file, and real kills."""

import itertools
import os
import random
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from perfdb import Database, UserRecords
from perfdb.upkeep import Installed, check
from tests.perfdb.rows import searched, times, trial

INSTALLED = Installed({"gemm": 1}, lambda entry, record: True)
TRIALS = tuple(trial(tile=tile, time_us=tile, ordinal=tile) for tile in range(1, 31))


def in_child(work):
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    finally:
        os._exit(1)


def in_fresh_process(scenario, path):
    """Forking is quick, but only safe away from the test run's threads."""
    program = f"import tests.perfdb.test_processes as t; t.{scenario.__name__}({str(path)!r})"
    return subprocess.check_output([sys.executable, "-c", program], text=True).split()


def race(path):
    gate, opener = os.pipe()

    def write(writer):
        os.read(gate, 1)
        database = Database(path)
        database.prepare()
        for number in range(5):
            database.store(searched(*TRIALS, key=f"{writer}-{number}"))
            database.store(searched(trial(tile=writer * 5 + number), key="shared"))

    children = [in_child(lambda writer=writer: write(writer)) for writer in range(16)]
    os.write(opener, bytes(16))
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 16


def kill_writers(path):
    rng = random.Random(0)
    for attempt in range(50):
        printed, printer = os.pipe()

        def write(attempt=attempt, printer=printer):
            for number in itertools.count():
                entry = Database(path).store(searched(*TRIALS, key=f"{attempt}-{number}"))
                os.write(printer, f"{entry.key}\n".encode())

        pid = in_child(write)
        os.close(printer)
        if attempt >= 10:  # the first kills may land while the file is being made
            select.select([printed], [], [])
        time.sleep(rng.uniform(0, 0.015))
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        with open(printed) as keys:
            print(keys.read(), flush=True)


def ranks(path):
    def measure(rank):
        records = UserRecords(path)
        for number in range(10):
            records.store_job_result("gpu", f"{rank}-{number}", TRIALS[:2], 5)
        while not records.store_job_result("gpu", "shared", [trial(tile=rank)], 5):
            pass

    children = [in_child(lambda rank=rank: measure(rank)) for rank in range(8)]
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 8


def kill_jobs(path):
    rng, records = random.Random(0), UserRecords(path)

    def measure(printer):
        while True:
            if records.store_job_result("gpu", "measured", TRIALS, 5):
                os.write(printer, b".")

    for attempt in range(30):
        printed, printer = os.pipe()
        pid = in_child(lambda printer=printer: measure(printer))
        os.close(printer)
        if attempt >= 20:  # the first kills may land while the file is being migrated
            assert select.select([printed], [], [], 60)[0] and os.read(printed, 1), "nothing was stored"
        time.sleep(rng.uniform(0, 0.03))
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(printed)
        print(len(records.lookup("gpu", "measured").job_records), flush=True)


def die_in_a_write(path):
    def write():
        with Database(path).writing() as transaction:
            transaction.connection.execute("PRAGMA cache_size = 1")  # so that the file itself is changed
            for number in range(50):
                transaction.put(searched(*TRIALS, key=str(number)))
            os.kill(os.getpid(), signal.SIGKILL)

    os.waitpid(in_child(write), 0)


def test_sixteen_processes_lose_nothing_in_one_new_file(tmp_path):
    database = Database(tmp_path / "new.db")
    in_fresh_process(race, database.path)
    stored = {entry.key: len(entry.trials) for entry in database.entries()}
    assert stored == {"shared": 80} | {
        f"{writer}-{number}": 30 for writer in range(16) for number in range(5)
    }
    assert len(database.read("cpu", "shared").records) == 80


def test_fifty_kills_leave_every_printed_result_and_no_half_of_one(tmp_path):
    database = Database(tmp_path / "killed.db")
    printed = in_fresh_process(kill_writers, database.path)
    assert not check(database, INSTALLED)
    stored = {entry.key: entry for entry in database.entries()}
    assert len(printed) >= 40 and set(printed) <= stored.keys()
    assert all(entry == searched(*TRIALS, key=key) for key, entry in stored.items())


def test_a_lookup_after_a_kill_sees_the_last_finished_write(tmp_path, caplog):
    database = Database(tmp_path / "killed.db")
    database.store(searched(trial(time_us=77), key="0"))
    before = database.path.read_bytes()
    in_fresh_process(die_in_a_write, database.path)
    assert database.path.read_bytes() != before
    assert times(UserRecords(database.path).lookup("cpu", "0")) == [77]
    assert not caplog.messages


def test_eight_ranks_store_their_measurements_in_one_new_file(tmp_path):
    in_fresh_process(ranks, path := tmp_path / "new.db")
    stored = {entry.key: len(entry.job_records) for entry in Database(path).entries()}
    assert stored == {"shared": 1} | {f"{rank}-{number}": 2 for rank in range(8) for number in range(10)}


def test_a_job_that_is_killed_while_it_migrates_or_stores_loses_nothing(tmp_path):
    database = Database(shutil.copy(Path(__file__).parent / "fixtures/schema-001.db", tmp_path))
    before = list(database.entries())
    counts = in_fresh_process(kill_jobs, database.path)
    assert set(counts) <= {"0", "30"} and counts == sorted(counts) and counts[20] == "30"
    assert list(database.entries())[:-1] == before
