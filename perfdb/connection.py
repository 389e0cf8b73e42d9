"""Opens a database file safely, whatever it holds and whenever the program forks."""

import os
import sqlite3
import stat
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

MAX_FORK_DELAY_S = 5.0  # far longer than one problem's transaction

_changed = threading.Condition()
_users: list[int] = []  # a thread's id for each of its open connections


class DatabaseError(OSError):
    """A database cannot be used. The message names the file and the cause."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"database {path}: {cause}")
        self.path, self.cause = path, cause

    def __reduce__(self) -> tuple[Any, ...]:
        return DatabaseError, (self.path, self.cause)

    @property
    def sqlite_code(self) -> int:
        return getattr(self.__cause__, "sqlite_errorcode", 0) & 0xFF


@contextmanager
def holding_off_forks() -> Iterator[None]:
    """SQLite notes in memory which locks the process holds on a file. A child that inherits such a note from
    another thread would find the file locked for as long as it lives."""
    with _changed:
        _users.append(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _users.remove(threading.get_ident())
            _changed.notify_all()


def _wait_for_other_threads() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_users) <= {threading.get_ident()}, MAX_FORK_DELAY_S)


def _forget_other_threads() -> None:
    _users[:] = [thread for thread in _users if thread == threading.get_ident()]
    _changed.release()


os.register_at_fork(
    before=_wait_for_other_threads, after_in_parent=_changed.release, after_in_child=_forget_other_threads
)


def _deny_stored_code(_action: int, _a: Any, _b: Any, _database: Any, trigger_or_view: str | None) -> int:
    return sqlite3.SQLITE_DENY if trigger_or_view else sqlite3.SQLITE_OK


def connect(path: Path, lock_wait_s: float, create: bool = False, **options: Any) -> sqlite3.Connection:
    try:
        if create:
            path.parent.mkdir(parents=True, exist_ok=True)
        status = None if create and not path.exists() else path.stat()
    except OSError as error:
        raise DatabaseError(path, str(error)) from error
    if status and not stat.S_ISREG(status.st_mode):
        raise DatabaseError(path, "not a regular file")
    if status and status.st_size == 1:  # SQLite would take it for empty, and overwrite it
        raise DatabaseError(path, "file is not a database")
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
