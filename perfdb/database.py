"""A database for tuning and upkeep: it waits for locks, and raises `DatabaseError` when it cannot go on."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from perfdb.connection import DatabaseError, connected
from perfdb.entry import ROW_TYPES, Entry, to_json
from perfdb.schema import migrate
from perfdb.snapshot import COLUMNS, LOCK_WAIT_S, Snapshot, reading


def _stored(value: object) -> object:
    return to_json(value) if isinstance(value, dict) else value


class Transaction(Snapshot):
    """Holds the write lock. All of its changes are stored, or none."""

    def put(self, entry: Entry) -> None:
        """Make this the whole of what is stored for its problem."""
        problem = (entry.device, entry.key)
        self.connection.execute("INSERT OR IGNORE INTO problems (device, key) VALUES (?, ?)", problem)
        (problem_id,) = next(self.select("SELECT id FROM problems WHERE device = ? AND key = ?", *problem))
        for table in ROW_TYPES:
            self.connection.execute(f"DELETE FROM {table} WHERE problem_id = ?", [problem_id])
            columns, rows = COLUMNS[table], map(vars, getattr(entry, table))
            self.connection.executemany(
                f"INSERT INTO {table} (problem_id, {', '.join(columns)}) VALUES (?{', ?' * len(columns)})",
                ([problem_id, *(_stored(row[name]) for name in columns)] for row in rows),
            )
        if not entry:
            self.connection.execute("DELETE FROM problems WHERE id = ?", [problem_id])


class Database:
    """One SQLite file. It keeps nothing open, so threads and processes may share it freely."""

    def __init__(self, path: str | os.PathLike[str], lock_wait_s: float = LOCK_WAIT_S) -> None:
        self.path, self.lock_wait_s = Path(path), lock_wait_s

    @contextmanager
    def writing(self) -> Iterator[Transaction]:
        """Create or migrate the file as needed, and hold its write lock."""
        with connected(self.path, self.lock_wait_s, create=True) as connection:
            # A deferred transaction that reads first would fail at once on a busy file, without waiting.
            connection.execute("BEGIN IMMEDIATE")
            migrate(connection, self.path)
            yield Transaction(connection, self.path)
            connection.commit()

    def reading(self) -> AbstractContextManager[Snapshot]:
        return reading(self.path, self.lock_wait_s)

    def prepare(self) -> None:
        """Create the file if it is missing, and prove that it is sound and can be written."""
        if os.path.exists(self.path):
            with self.reading() as snapshot:
                if damage := snapshot.damage():
                    raise DatabaseError(self.path, f"corrupt: {damage}")
                is_wal = snapshot.connection.execute("PRAGMA journal_mode").fetchone() == ("wal",)
            if is_wal:
                self._leave_wal_mode()
        with self.writing() as transaction:
            transaction.connection.commit()
            # Only a real write shows that the tables are there and that a journal can be made.
            transaction.connection.execute("BEGIN IMMEDIATE")
            transaction.put(Entry("probe", "probe"))
            transaction.connection.rollback()

    def _leave_wal_mode(self) -> None:
        """Another program may have turned it on. It stays in the file, and fails on network file systems."""
        try:
            with connected(self.path, lock_wait_s=0) as connection:
                connection.execute("PRAGMA journal_mode = DELETE")
        except DatabaseError as error:
            logging.getLogger("convtune").warning(
                "%s, so it stays in WAL mode, which is unsafe on a network file system", error
            )

    def read(self, device: str, key: str, trials: bool = True) -> Entry:
        """What is stored for a problem, which may be nothing."""
        with self.reading() as snapshot:
            return snapshot.entry(device, key, trials)

    def devices(self) -> list[str]:
        with self.reading() as snapshot:
            return snapshot.devices()

    def outcomes(self, device: str) -> Counter[str]:
        sql = "SELECT outcome, count(*) FROM trials, problems WHERE id = problem_id AND device = ? GROUP BY 1"
        with self.reading() as snapshot:
            return Counter({str(outcome): count for outcome, count in snapshot.select(sql, device)})

    def entries(self, device: str | None = None, trials: bool = True) -> Iterator[Entry]:
        """Every problem, sorted as in a text file. No lock is held between two of them."""
        with self.reading() as snapshot:
            devices = snapshot.devices() if device is None else [device]
            problems = [(device, key) for device in devices for key in snapshot.keys(device)]
        for problem in sorted(problems, key=to_json):
            yield self.read(*problem, trials)

    def store(self, entry: Entry, afresh: bool = False) -> Entry:
        """Add results atomically, as `Entry.updated` does, and return all that is known of the problem."""
        with self.writing() as transaction:
            transaction.put(entry := transaction.entry(entry.device, entry.key).updated(entry, afresh))
        return entry
