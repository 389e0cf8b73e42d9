"""Reads of a database file. They use plain sqlite3, which a program's first call can afford to import."""

import json
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from perfdb.entry import ROW_TYPES, Entry, Record, Search, Trial
from perfdb.forks import holding_off_forks
from perfdb.schema import APPLICATION_ID, SCHEMA_VERSION

COLUMNS = {table: tuple(field.name for field in fields(row_type)) for table, row_type in ROW_TYPES.items()}
JSON_COLUMNS = ("config", "solvers")
LOCK_WAIT_S = 30.0


class DatabaseError(OSError):
    """A database cannot be used. The message names the file and the cause."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"database {path}: {cause}")
        self.path, self.cause = path, cause

    def __reduce__(self) -> tuple[Any, ...]:
        return DatabaseError, (self.path, self.cause)

    @property
    def is_lock(self) -> bool:
        return self._sqlite_code == sqlite3.SQLITE_BUSY

    @property
    def is_corruption(self) -> bool:
        """SQLITE_ERROR is what a missing table or column gives."""
        return self._sqlite_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)

    @property
    def _sqlite_code(self) -> int:
        return getattr(self.__cause__, "sqlite_errorcode", 0) & 0xFF


def _deny_stored_code(_action: int, _a: Any, _b: Any, _database: Any, trigger_or_view: str | None) -> int:
    return sqlite3.SQLITE_DENY if trigger_or_view else sqlite3.SQLITE_OK


def _check_file(path: Path, may_be_missing: bool) -> None:
    try:
        status = path.stat()
    except OSError as error:
        if may_be_missing and isinstance(error, FileNotFoundError):
            return
        raise DatabaseError(path, error.strerror or str(error)) from error
    if not stat.S_ISREG(status.st_mode):
        raise DatabaseError(path, "not a regular file")
    if status.st_size == 1:  # SQLite would take it for empty, and overwrite it
        raise DatabaseError(path, "file is not a database")


def connect(path: Path, lock_wait_s: float, create: bool = False, **options: Any) -> sqlite3.Connection:
    _check_file(path, create)
    # Not mode=ro, which could not roll back a killed writer's journal. rw still opens a read-only file.
    uri = f"{path.absolute().as_uri()}?mode={'rwc' if create else 'rw'}"
    connection = sqlite3.connect(uri, uri=True, timeout=lock_wait_s, isolation_level=None, **options)
    connection.set_authorizer(_deny_stored_code)
    return connection


@contextmanager
def connected(path: Path, lock_wait_s: float, create: bool = False) -> Iterator[sqlite3.Connection]:
    """A short-lived connection, so that no transaction is ever shared by threads."""
    try:
        with holding_off_forks(), closing(connect(path, lock_wait_s, create)) as connection:
            yield connection
    except (sqlite3.Error, UnicodeDecodeError) as error:  # the latter when SQLite quotes a garbled schema
        raise DatabaseError(path, str(error)) from error


def stored_version(connection: sqlite3.Connection, path: Path) -> int:
    """The schema's version, 0 for an empty file. Another program's file or a newer one is refused."""
    (application_id,) = connection.execute("PRAGMA application_id").fetchone()
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > SCHEMA_VERSION and application_id == APPLICATION_ID:
        raise DatabaseError(
            path, f"written by a newer convtune (schema {version}; this has {SCHEMA_VERSION})"
        )
    if application_id == APPLICATION_ID and version > 0:
        return version
    if application_id or version or connection.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise DatabaseError(path, "an SQLite file, but not a convtune database")
    return 0


def parse_row(table: str, values: tuple[Any, ...]) -> Record | Search | Trial:
    """The row with these `COLUMNS`. Raises ValueError if they do not make one."""
    named = dict(zip(COLUMNS[table], values, strict=True))
    try:
        named.update({column: json.loads(named[column]) for column in JSON_COLUMNS if column in named})
    except (TypeError, RecursionError) as error:
        raise ValueError(f"unreadable JSON: {error}") from error
    return ROW_TYPES[table](**named)


class Snapshot:
    """A database as it stands during one transaction."""

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self.connection, self.path = connection, path
        self._is_empty = stored_version(connection, path) == 0

    def select(self, sql: str, *parameters: Any) -> Iterator[tuple[Any, ...]]:
        return iter(()) if self._is_empty else self.connection.execute(sql, parameters)

    def devices(self) -> list[str]:
        rows = self.select("SELECT DISTINCT device FROM problems ORDER BY device")
        return [device for (device,) in rows if isinstance(device, str)]

    def keys(self, device: str, prefix: str = "", limit: int | None = None) -> list[str]:
        rows = self.select(
            "SELECT key FROM problems WHERE device = ? AND key >= ? AND key < ? ORDER BY key LIMIT ?",
            *(device, prefix, prefix + "\U0010ffff", -1 if limit is None else limit),
        )
        return [key for (key,) in rows if isinstance(key, str)]

    def entry(self, device: str, key: str, trials: bool = True) -> Entry:
        """What is stored for a problem, which may be nothing."""
        rows: dict[str, Any] = {}
        try:
            for table in ROW_TYPES if trials else ("records", "searches"):
                stored = self.select(
                    f"SELECT {', '.join(COLUMNS[table])} FROM {table}"
                    " WHERE problem_id = (SELECT id FROM problems WHERE device = ? AND key = ?)",
                    *(device, key),
                )
                rows[table] = tuple(parse_row(table, values) for values in stored)
            return Entry(device, key, **rows)
        except ValueError as error:
            cause = f"a damaged row for {key!r:.200} ({error}); `convtune db prune` drops it"
            raise DatabaseError(self.path, cause) from error

    def damage(self, check: str = "quick_check") -> str | None:
        """The first fault that SQLite finds in the file's pages."""
        (message,) = self.connection.execute(f"PRAGMA {check}(1)").fetchone()
        return None if message == "ok" else message.splitlines()[-1]


@contextmanager
def reading(path: Path, lock_wait_s: float = LOCK_WAIT_S) -> Iterator[Snapshot]:
    with connected(path, lock_wait_s) as connection:
        connection.execute("PRAGMA query_only = ON")
        connection.execute("BEGIN")
        yield Snapshot(connection, path)
