"""The tables. Released migrations never change, and later ones only add to what is there."""

import itertools
import sqlite3
from pathlib import Path

from perfdb.connection import DatabaseError

APPLICATION_ID = int.from_bytes(b"CVTN")


def _after(text: str, mark: str) -> str:
    return f"substr({text}, instr({text}, '{mark}') + {len(mark)})"


def _first_word(text: str) -> str:
    return f"substr({text}, 1, instr({text} || '-', '-') - 1)"


def _part(letter: str) -> str:
    """The digits after a letter among the key's sizes, such as 3x3 for -f3x3, or else NULL."""
    return f"CASE WHEN sizes GLOB '*-{letter}[0-9]*' THEN {_first_word(_after('sizes', f'-{letter}'))} END"


# It uses no JSON, regular expression or window function, which older clients lack. Beside min(), SQLite takes
# a group's other columns from the row with the minimum. As a number, a text such as 14x14 is its first one.
_WINNERS = f"""CREATE VIEW winners AS
WITH candidates AS (
    SELECT problem_id, solver, solver_version, config, workspace_bytes, time_us, NULL AS measured_at,
        (SELECT min(torch_us) FROM searches WHERE problem_id = records.problem_id) AS torch_us
    FROM records
    UNION ALL
    SELECT problem_id, solver, solver_version, config, workspace_bytes, time_us, measured_at, torch_us
    FROM job_records
    WHERE NOT EXISTS (
        SELECT 1 FROM searches JOIN records USING (problem_id)
        WHERE problem_id = job_records.problem_id AND complete
    )
), best AS (
    SELECT problem_id, solver, config, workspace_bytes, min(time_us) AS time_us, torch_us, measured_at
    FROM candidates
    WHERE NOT EXISTS (
        SELECT 1 FROM records
        WHERE problem_id = candidates.problem_id AND solver = candidates.solver
            AND solver_version > candidates.solver_version
    )
    GROUP BY problem_id
), named AS (
    SELECT *, substr(key, instr(key, '-n')) AS sizes,
        CASE WHEN key GLOB 'fwd-*' OR key GLOB 'bwd-*' THEN 'conv-' || key ELSE key END AS full_key
    FROM best JOIN problems ON id = problem_id
), directed AS (
    SELECT *, {_first_word("full_key")} AS operation, {_part("i")} AS input,
        CASE WHEN key GLOB 'bwd-data-*' THEN 'bwd-data' WHEN key GLOB 'bwd-weights-*' THEN 'bwd-weights'
            ELSE {_first_word(_after("full_key", "-"))} END AS direction
    FROM named
), typed AS (
    SELECT *, substr(full_key, length(operation || direction) + 3) AS from_dtype,
        CASE WHEN input GLOB '*x*x*' THEN input WHEN input GLOB '*x*' THEN '1x' || input END AS axes
    FROM directed
), split AS (
    SELECT *, {_after("from_dtype", "-")} AS from_layout, {_after("axes", "x")} AS plane FROM typed
)
SELECT device, key, solver, config, time_us, torch_us, workspace_bytes, measured_at, operation, direction,
    {_first_word("from_dtype")} AS dtype,
    {_first_word("from_layout")} AS layout,
    CASE WHEN operation = 'norm' THEN {_first_word(_after("from_layout", "-"))} END AS kind,
    CAST({_part("n")} AS INTEGER) AS n,
    CAST({_part("c")} AS INTEGER) AS c,
    CAST({_part("k")} AS INTEGER) AS k,
    CAST({_part("g")} AS INTEGER) AS "groups",
    CAST(axes AS INTEGER) AS depth,
    CAST(plane AS INTEGER) AS height,
    CAST({_after("plane", "x")} AS INTEGER) AS width,
    CAST(coalesce(axes * plane * {_after("plane", "x")}, input) AS INTEGER) AS pixels,
    {_part("f")} AS "filter",
    {_part("p")} AS pad,
    {_part("s")} AS stride,
    {_part("d")} AS dilation
FROM split"""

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
    (
        """CREATE TABLE job_records (
            problem_id INTEGER NOT NULL REFERENCES problems (id),
            solver TEXT NOT NULL,
            solver_version INTEGER NOT NULL,
            config TEXT NOT NULL,
            workspace_bytes INTEGER NOT NULL,
            toolchain TEXT NOT NULL,
            time_us REAL NOT NULL,
            torch_us REAL,
            measured_at REAL NOT NULL,
            PRIMARY KEY (problem_id, solver, solver_version, config)
        ) WITHOUT ROWID""",
        _WINNERS,
    ),
)
SCHEMA_VERSION = len(MIGRATIONS)
# The tables of an entry's rows, in each version of the schema.
ROW_TABLES = ((), ("records", "searches", "trials"), ("records", "searches", "trials", "job_records"))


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
