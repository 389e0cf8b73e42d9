"""The tables. Released migrations never change, and later ones only add to what is there."""

import itertools
import sqlite3
from pathlib import Path

from perfdb.connection import DatabaseError

APPLICATION_ID = int.from_bytes(b"CVTN")
# Rows are clustered by problem, so a lookup reads a few pages however many trials are stored.
MIGRATIONS = (
    (
        """CREATE TABLE problems (
            id INTEGER PRIMARY KEY,
            device TEXT NOT NULL,
            key TEXT NOT NULL,
            UNIQUE (device, key)
        )""",
        """CREATE TABLE records (
            problem_id INTEGER NOT NULL REFERENCES problems (id),
            solver TEXT NOT NULL,
            solver_version INTEGER NOT NULL,
            config TEXT NOT NULL,
            workspace_bytes INTEGER NOT NULL,
            toolchain TEXT NOT NULL,
            time_us REAL NOT NULL,
            PRIMARY KEY (problem_id, solver, solver_version, config)
        ) WITHOUT ROWID""",
        """CREATE TABLE trials (
            problem_id INTEGER NOT NULL REFERENCES problems (id),
            solver TEXT NOT NULL,
            solver_version INTEGER NOT NULL,
            config TEXT NOT NULL,
            workspace_bytes INTEGER NOT NULL,
            toolchain TEXT NOT NULL,
            outcome TEXT NOT NULL,
            time_us REAL,
            error REAL,
            detail TEXT NOT NULL,
            ordinal INTEGER NOT NULL,
            PRIMARY KEY (problem_id, solver, solver_version, config)
        ) WITHOUT ROWID""",
        """CREATE TABLE searches (
            problem_id INTEGER NOT NULL REFERENCES problems (id),
            solvers TEXT NOT NULL,
            complete INTEGER NOT NULL,
            trial_budget INTEGER,
            time_limit_s REAL,
            workspace_limit_bytes INTEGER,
            default_us REAL,
            torch_us REAL,
            toolchain TEXT NOT NULL
        )""",
        "CREATE INDEX searches_by_problem ON searches (problem_id)",
    ),
)
SCHEMA_VERSION = len(MIGRATIONS)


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


def migrate(connection: sqlite3.Connection, path: Path) -> None:
    """Bring the tables up to date, inside the caller's write transaction."""
    if missing := MIGRATIONS[stored_version(connection, path) :]:
        for statement in itertools.chain(*missing):
            connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
