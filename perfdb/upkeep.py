"""Check, prune and summarise a database, and forget a problem."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from perfdb.connection import DatabaseError, connected
from perfdb.database import Database
from perfdb.entry import ROW_TYPES, Entry, Record, Search, Trial
from perfdb.runtime import ShippedRecords
from perfdb.snapshot import COLUMNS, Snapshot, parse_row

# What this program can never use again, and what another installation may still need.
STALE = ("outdated", "invalid", "damaged")
FOREIGN = ("unknown", "newer")
_PROBLEMS = "SELECT id, device, key FROM problems"
_IS_ORPHAN = "WHERE problem_id NOT IN (SELECT id FROM problems)"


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


def _orphans(snapshot: Snapshot) -> Counter[Finding]:
    tables = (
        table for table in snapshot.tables for _ in snapshot.select(f"SELECT 1 FROM {table} {_IS_ORPHAN}")
    )
    return Counter(Finding("damaged", f"{table}: its problem is missing") for table in tables)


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
            found += _orphans(snapshot)
            problems = list(snapshot.select(_PROBLEMS))
        for problem in problems:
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
    database.prepare()
    with database.reading() as snapshot:
        dropped, problems = _orphans(snapshot), list(snapshot.select(_PROBLEMS))
    for problem in problems:
        with database.writing() as transaction:
            entry, found = _sift(transaction, problem, installed, STALE + FOREIGN if foreign else STALE)
            if entry is None:
                transaction.connection.execute("DELETE FROM problems WHERE id = ?", problem[:1])
            elif found:
                transaction.put(entry)
        dropped += found
    if dropped:
        with connected(database.path, database.lock_wait_s) as connection:
            for table in ROW_TYPES:
                connection.execute(f"DELETE FROM {table} {_IS_ORPHAN}")
            connection.execute("VACUUM")
    return dropped


def forget(database: Database, device: str, key: str, solver: str | None = None) -> int:
    """Drop a problem's rows, or those of one solver. Returns how many went."""
    with database.writing() as transaction:
        stored = transaction.entry(device, key)
        kept = Entry(device, key) if solver is None else stored.without(lambda name, _: name == solver)
        transaction.put(kept)
    return len(stored) - len(kept)


def stats(database: Database | ShippedRecords, device: str, versions: Mapping[str, int]) -> dict[str, Any]:
    """`outcomes` counts the device's trials, and `wins` its problems by their best current solver."""
    counts, wins = dict.fromkeys(("problems", "complete", "records", "outdated_records"), 0), Counter[str]()
    for entry in database.entries(device, trials=False):
        records = entry.ranked_records
        counts["problems"] += 1
        counts["complete"] += entry.complete
        counts["records"] += len(records)
        counts["outdated_records"] += sum(row.solver_version < versions.get(row.solver, 0) for row in records)
        if winner := entry.winner(versions):
            wins[winner.solver] += 1
    outcomes = database.outcomes(device)
    return {"device": device, **counts, "trials": outcomes.total(), "outcomes": outcomes, "wins": wins}
