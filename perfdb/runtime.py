"""Records for a running job. Nothing here raises: an unusable file costs one warning."""

import json
import logging
import mmap
import os
import re
import sqlite3
import threading
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from perfdb.connection import DatabaseError, connect, holding_off_forks
from perfdb.database import Database
from perfdb.entry import UNSAFE_OUTCOMES, Entry, JobRecord, Trial, to_json
from perfdb.schema import stored_version
from perfdb.snapshot import Snapshot, reading
from perfdb.text import line_start, parse_entries

SHIPPED_FOLDER = Path(__file__).parent / "shipped"
READ_WAIT_S = 0.1  # long enough for another process to commit one problem
WRITE_WAIT_S = 2.0
JOB_WRITE_WAIT_S = 1.0  # a fork, or the end of the program, may have to wait for it
MAX_HELD_UP = 256  # few enough for one short transaction
RETRY_AFTER_S = 10.0  # after waiting for a lock in vain, nobody waits again for this long

Answer = TypeVar("Answer")
log = logging.getLogger("convtune")


class Timing(NamedTuple):
    """As much of a record as a prediction needs."""

    solver: str
    config: Mapping[str, int]
    time_us: float


def _warn_once(error: DatabaseError) -> None:
    # Logged, because `python -W error` would turn a Python warning into the end of the job.
    # As text: a handler that keeps the record would keep the error's frames, and their tensors.
    log.warning("convtune carries on without %s", str(error), extra={"topic": error.path})


_nothing = lru_cache(maxsize=16)(Entry)  # one miss asks about its key several times


class _Reader:
    """A connection that stays open, since opening one and parsing the schema costs most of a lookup."""

    def __init__(self, path: Path, *_owner_and_file_state: int) -> None:
        self._path, self._connection = path, connect(path, lock_wait_s=0, check_same_thread=False)
        # In WAL mode an idle connection holds a lock, which would keep a writer from ending that mode.
        is_wal = self._connection.execute("PRAGMA journal_mode").fetchone() == ("wal",)
        if is_wal or not stored_version(self._connection, path):
            raise DatabaseError(path, "cannot be kept open")

    def ask(
        self, question: Callable[[Snapshot], Answer], problem: tuple[str, ...], otherwise: Answer
    ) -> Answer:
        sql = "SELECT 1 FROM problems WHERE device = ? AND key = ?"
        if problem and not self._connection.execute(sql, problem).fetchall():  # the quick way to a miss
            return otherwise
        with self._connection:  # which ends the transaction
            self._connection.execute("BEGIN")
            return question(Snapshot(self._connection, self._path))

    def __del__(self) -> None:
        if connection := vars(self).get("_connection"):
            connection.close()


_reader = lru_cache(maxsize=8)(_Reader)


class UserRecords:
    """The user's database. A lookup never creates or changes the file.

    `unanswered` counts the reads that gave nothing because the file was locked. Whatever was worked out
    while it rose must not be remembered.
    """

    def __init__(self, path: str | os.PathLike[str], read_wait_s: float = READ_WAIT_S) -> None:
        self.path = Path(path)
        self._wait_after_s = self._write_after_s = 0.0
        self._read_wait_s, self._is_prepared, self.unanswered = read_wait_s, False, 0
        self._held_up: list[Entry] = []
        self._keys_in_state = lru_cache(1024)(lambda device, prefix, *_state: set(self.keys(device, prefix)))

    def devices(self) -> list[str]:
        return self._ask(Snapshot.devices, [])

    def keys(self, device: str, prefix: str = "", limit: int | None = None) -> list[str]:
        """The keys that are stored for a device, sorted."""
        return self._ask(lambda snapshot: snapshot.keys(device, prefix, limit), [])

    def lookup(self, device: str, key: str, trials: bool = False) -> Entry:
        """A problem's records and searches. The entry is empty on a miss."""
        entry = self._ask(lambda snapshot: snapshot.entry(device, key, trials), None, device, key)
        return entry or _nothing(device, key)

    def has_records(self, device: str, key: str) -> bool:
        """A layer's keys are listed once for each state of the file, so a new size costs no query.

        It can overlook a write that came within the resolution of the file's time stamp.
        """
        try:
            file = os.stat(self.path)
        except OSError:
            return False
        layer = key.partition("-i")[0]  # all that comes before the input's sizes
        keys = self._keys_in_state(device, layer, file.st_ino, file.st_ctime_ns, self.unanswered)
        return key in keys and bool(self.lookup(device, key).ranked_records)

    def timings(self, device: str, key: str) -> list[Timing]:
        """A problem's records, fastest first."""
        entry = self.lookup(device, key)
        return [Timing(row.solver, row.config, row.time_us) for row in entry.records or entry.job_records]

    def store(self, entry: Entry) -> bool:
        """Store a search that a call started, if that is possible."""
        if time.monotonic() < self._write_after_s:
            return False
        database = Database(self.path, WRITE_WAIT_S)
        try:
            if not self._is_prepared:
                database.prepare()
                self._is_prepared = True
            database.store(entry)
        except DatabaseError as error:
            self._write_after_s = time.monotonic() + RETRY_AFTER_S
            _warn_once(error)
            return False
        return True

    def store_job_result(
        self, device: str, key: str, trials: Sequence[Trial], torch_us: float | None
    ) -> bool:
        """Store what a job measured. The timed trials replace the problem's earlier job records, and the
        unsafe ones are barred for good. What a lock holds up is stored with the next result."""
        entries = []
        try:
            timed = (trial.as_record() for trial in trials if trial.outcome == "ok" and trial.time_us)
            now = round(time.time(), 3)
            records = tuple(JobRecord(**vars(record), torch_us=torch_us, measured_at=now) for record in timed)
            unsafe = tuple(trial for trial in trials if trial.outcome in UNSAFE_OUTCOMES)
            fresh = Entry(device, key, trials=unsafe, job_records=records)
            entries, self._held_up = [*self._held_up, fresh], []
            with Database(self.path, JOB_WRITE_WAIT_S).writing() as transaction:
                for entry in entries:
                    transaction.put(transaction.entry(entry.device, entry.key).updated(entry))
        except (DatabaseError, ValueError) as error:
            if isinstance(error, DatabaseError) and error.sqlite_code == sqlite3.SQLITE_BUSY:
                self._held_up += entries[-MAX_HELD_UP:]
            log.info("what this job measured is not stored: %s", str(error))  # read-only is no mistake
            return False
        return True

    def _ask(self, question: Callable[[Snapshot], Answer], otherwise: Answer, *problem: str) -> Answer:
        """`problem` is the device and the key that the question is about, if it is about one."""
        try:
            file = os.stat(self.path)
            with holding_off_forks():
                reader = _reader(self.path, os.getpid(), threading.get_ident(), file.st_ino, file.st_ctime_ns)
                return reader.ask(question, problem, otherwise)
        except FileNotFoundError:  # as on a first run
            return otherwise
        except (OSError, sqlite3.Error, UnicodeDecodeError):
            pass  # a connection of its own waits the trouble out, or reports it
        wait_s = self._read_wait_s if time.monotonic() >= self._wait_after_s else 0
        try:
            with reading(self.path, wait_s) as snapshot:
                return question(snapshot)
        except DatabaseError as error:
            if error.sqlite_code == sqlite3.SQLITE_BUSY:
                self.unanswered += 1
                if wait_s:
                    self._wait_after_s = time.monotonic() + RETRY_AFTER_S
            _warn_once(error)
            return otherwise


def _first_line_from(text: mmap.mmap, start: bytes) -> int:
    """The offset of the first line after the header that does not sort before `start`."""

    def next_line(offset: int) -> bytes:
        begin = text.find(b"\n", offset) + 1
        return text[begin : begin + len(start)] or start

    return text.find(b"\n", bisect_left(range(len(text) - 1), start, key=next_line)) + 1


def _mapped_files(folder: Path) -> dict[str, mmap.mmap]:
    """By device. Reading them would cost a program's first call 7 ms."""
    by_device = {}
    for path in folder.glob("*.jsonl"):
        try:
            with path.open("rb") as file:
                text = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            _header, first = text.readline(), text.readline()
            by_device[json.loads(first)["device"]] = text
        except (OSError, ValueError, LookupError) as error:
            _warn_once(DatabaseError(path, str(error)))
    return by_device


class ShippedRecords:
    """The exported files in a folder. Their lines are sorted, so only the ones asked for are ever read."""

    unanswered = 0

    def __init__(self, folder: Path = SHIPPED_FOLDER) -> None:
        self.path, self._files = folder, cache(partial(_mapped_files, folder))

    def devices(self) -> list[str]:
        return sorted(self._files())

    def keys(self, device: str, prefix: str = "", limit: int | None = None) -> list[str]:
        """The keys that are stored for a device, sorted."""
        start = line_start(device, "").removesuffix('",') + to_json(prefix)[1:-1]
        keys = re.findall(rb'","key":"([^"]*)', self._lines_starting(device, start))
        return [key.decode("latin-1") for key in dict.fromkeys(keys)][:limit]

    def lookup(self, device: str, key: str) -> Entry:
        """A problem's records and searches. The entry is empty on a miss."""
        try:
            if lines := self._lines_starting(device, line_start(device, key)):
                return next(parse_entries(lines.decode().splitlines()))
        except ValueError as error:
            _warn_once(DatabaseError(self.path, f"a damaged record for {key} ({error})"))
        return _nothing(device, key)

    def timings(self, device: str, key: str) -> list[Timing]:
        """A problem's records, fastest first. They skip validation, which is most of what a lookup costs."""
        lines = self._lines_starting(device, line_start(device, key) + '"record"')
        try:
            rows = (line["record"] for line in json.loads(b"[%b]" % b",".join(lines.splitlines())))
            timings = [Timing(row["solver"], row["config"], row["time_us"]) for row in rows]
        except (ValueError, LookupError):
            return []  # `lookup` warns of it
        return sorted(timings, key=lambda timing: timing.time_us)

    def entries(self, device: str | None = None, trials: bool = True) -> Iterator[Entry]:
        """As a `Database` gives them."""
        for name in sorted(self.devices(), key=to_json) if device is None else [device]:
            yield from (self.lookup(name, key) for key in self.keys(name))

    def outcomes(self, device: str) -> Counter[str]:
        return Counter()  # trials do not ship

    def _lines_starting(self, device: str, start: str) -> bytes:
        if not (text := self._files().get(device)):
            return b""
        wanted = start.encode()
        begin = end = _first_line_from(text, wanted)
        while text[end : end + len(wanted)] == wanted:
            end = text.find(b"\n", end) + 1 or len(text)
        return text[begin:end]
