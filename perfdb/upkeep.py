"""Check, prune and summarise a database."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from perfdb.connection import DatabaseError, connected
from perfdb.database import Database
from perfdb.entry import ROW_TYPES, Entry, Record, Search, Trial
from perfdb.snapshot import COLUMNS, Snapshot, parse_row

# What this program can never use again, and what another installation may still need.
STALE = ("outdated", "invalid", "damaged")
FOREIGN = ("unknown", "newer")


class Finding(NamedTuple):
    kind: str  # "corrupt", or one of STALE or FOREIGN
    subject: str  # a solver's name, a key, or the fault


@dataclass(frozen=True)
class Installed:
    """Today's solvers, as plain values."""

    versions: Mapping[str, int]
    accepts: Callable[[Entry, Record], bool]
    knows_key: Callable[[str], bool] = bool

    def finding(self, solver: str, version: int) -> Finding | None:
        if solver not in self.versions:
            return Finding("unknown", solver)
        if version != self.versions[solver]:
            return Finding("outdated" if version < self.versions[solver] else "newer", solver)
        return None


def _problems(database: Database) -> list[tuple[Any, ...]]:
    with database.reading() as snapshot:
        return list(snapshot.select("SELECT id, device, key FROM problems"))


def _readable_rows(snapshot: Snapshot, table: str, problem_id: int, found: Counter[Finding]) -> Iterator[Any]:
    columns = ", ".join(COLUMNS[table])
    for values in snapshot.select(f"SELECT {columns} FROM {table} WHERE problem_id = ?", problem_id):
        try:
            yield parse_row(table, values)
        except ValueError as error:
            found[Finding("damaged", f"{table}: {error}")] += 1


def _sift(
    snapshot: Snapshot, problem: tuple[Any, ...], installed: Installed, kinds: Collection[str]
) -> tuple[Entry | None, Counter[Finding]]:
    """A problem's entry without its rows of these kinds, and a count of those. None if it has no name."""
    problem_id, device, key = problem
    found: Counter[Finding] = Counter()
    try:
        blank = Entry(device, key)
    except ValueError as error:
        return None, Counter([Finding("damaged", f"problems: {error}")])

    def passes(finding: Finding | None) -> bool:
        if finding is None or finding.kind not in kinds:
            return True
        found[finding] += 1
        return False

    if not installed.knows_key(key) and not passes(Finding("unknown", key)):
        return blank, found

    def is_kept(row: Record | Search | Trial) -> bool:
        if not isinstance(row, Record) or installed.finding(row.solver, row.solver_version):
            return True
        return installed.accepts(blank, row) or passes(Finding("invalid", row.solver))

    rows: dict[str, Any] = {
        table: tuple(filter(is_kept, _readable_rows(snapshot, table, problem_id, found)))
        for table in snapshot.tables
    }
    entry = replace(blank, **rows).without(lambda name, version: not passes(installed.finding(name, version)))
    return entry, found


def check(database: Database, installed: Installed) -> Counter[Finding]:
    """All that is wrong with the file, with the number of rows that each finding touches."""
    found: Counter[Finding] = Counter()
    try:
        with database.reading() as snapshot:
            if damage := snapshot.damage("integrity_check"):
                return Counter([Finding("corrupt", damage)])
            for table in snapshot.tables:
                for _ in snapshot.select(f"PRAGMA foreign_key_check({table})"):
                    found[Finding("damaged", f"{table}: its problem is missing")] += 1
        for problem in _problems(database):
            with database.reading() as snapshot:
                found += _sift(snapshot, problem, installed, STALE + FOREIGN)[1]
    except DatabaseError as error:
        # SQLITE_ERROR is what a missing table or column gives.
        if error.sqlite_code not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            raise
        found[Finding("corrupt", error.cause)] += 1
    return found


def prune(database: Database, installed: Installed, foreign: bool = False) -> Counter[Finding]:
    """Drop the stale rows, and the foreign ones if asked. Returns what was dropped."""
    problems = _problems(database)
    database.prepare()
    dropped: Counter[Finding] = Counter()
    for problem in problems:
        with database.writing() as transaction:
            entry, found = _sift(transaction, problem, installed, STALE + FOREIGN if foreign else STALE)
            if entry is None:
                transaction.connection.execute("DELETE FROM problems WHERE id = ?", problem[:1])
            elif found:
                transaction.put(entry)
        dropped += found
    with database.writing() as transaction:
        for table in ROW_TYPES:
            orphans = transaction.connection.execute(
                f"DELETE FROM {table} WHERE problem_id NOT IN (SELECT id FROM problems)"
            )
            dropped += Counter({Finding("damaged", f"{table}: its problem is missing"): orphans.rowcount})
    if dropped:
        with connected(database.path, database.lock_wait_s) as connection:
            connection.execute("VACUUM")
    return dropped


@dataclass
class DeviceStats:
    problems: int = 0
    complete: int = 0
    records: int = 0
    outdated_records: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)  # trials by outcome
    wins: Counter[str] = field(default_factory=Counter)  # problems by their fastest current solver


def stats(database: Database, versions: Mapping[str, int]) -> dict[str, DeviceStats]:
    """A summary for each device."""
    by_device: dict[str, DeviceStats] = {}
    for entry in database.entries(trials=False):
        summary = by_device.setdefault(entry.device, DeviceStats())
        summary.problems += 1
        summary.complete += entry.complete
        summary.records += len(entry.ranked_records)
        summary.outdated_records += sum(
            record.solver_version < versions.get(record.solver, 0) for record in entry.ranked_records
        )
        if winner := entry.winner(versions):
            summary.wins[winner.solver] += 1
    with database.reading() as snapshot:
        for device, outcome, count in snapshot.select(
            "SELECT device, outcome, count(*) FROM trials JOIN problems ON id = problem_id GROUP BY 1, 2"
        ):
            by_device.setdefault(device, DeviceStats()).outcomes[str(outcome)] = count
    return dict(sorted(by_device.items()))
