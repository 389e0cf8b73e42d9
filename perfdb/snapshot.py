"""Reads of a database file."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from perfdb.connection import DatabaseError, connected
from perfdb.entry import ROW_TYPES, Entry, Record, Search, Trial
from perfdb.schema import ROW_TABLES, stored_version

COLUMNS = {table: tuple(field.name for field in fields(row_type)) for table, row_type in ROW_TYPES.items()}
JSON_COLUMNS = ("config", "solvers")
LOCK_WAIT_S = 30.0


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
        # A reader cannot migrate the file, so it goes without the tables of later schemas.
        self.tables = ROW_TABLES[stored_version(connection, path)]

    def select(self, sql: str, *parameters: Any) -> Iterator[tuple[Any, ...]]:
        """All rows are fetched at once, since a cursor that an error leaves open would keep its lock."""
        return iter(self.connection.execute(sql, parameters).fetchall() if self.tables else ())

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
            for table in (name for name in self.tables if trials or name != "trials"):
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
