"""The tables. Released migrations never change, and later ones only add to what is there."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import sqlite_utils

APPLICATION_ID = int.from_bytes(b"CVTN")
# Rows are clustered by problem, so a lookup reads a few pages however many trials are stored.
MIGRATIONS = {
    "first_schema": (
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
}
SCHEMA_VERSION = len(MIGRATIONS)


def migrate(db: "sqlite_utils.Database") -> None:
    """Bring the tables up to date, inside the caller's write transaction."""
    from sqlite_utils import Migrations  # slow to import, and a lookup does not need it

    migrations = Migrations("convtune")
    for name, statements in MIGRATIONS.items():

        @migrations(name=name)
        def run(db: "sqlite_utils.Database", statements: tuple[str, ...] = statements) -> None:
            for statement in statements:
                db.execute(statement)

    migrations.apply(db)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
