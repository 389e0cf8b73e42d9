"""`convtune db`: upkeep of the database."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from perfdb import Database, Entry, Record, ShippedRecords, exchange, upkeep
from solvers.device import named_device
from solvers.problem import Problem
from solvers.registry import all_solvers
from tuner import settings
from tuner.cli.common import DbOption, JsonOption, ShippedOption, StoredDeviceOption, option, takes_workload
from tuner.cli.output import (
    EXIT_BAD_INPUT,
    check_name,
    fail,
    print_json,
    print_lines,
    print_table,
    say,
    write_whole,
)
from tuner.reports.tables import aligned
from tuner.select.defaults import completed
from tuner.select.records import SHIPPED
from tuner.workloads import Workload

db = typer.Typer(
    help="Summarise, check, merge, export or prune the database, or forget rows.", rich_markup_mode=None
)

_ADVICE = {
    "corrupt": "the file is left as it is: restore a copy, or tune into a new one",
    "damaged": "`convtune db prune` drops them",
    "invalid": "the solver refuses these configs; `convtune db prune` drops them",
    "outdated": "tune again, then `convtune db prune` drops them",
    "newer": "upgrade the solver, or drop them with `convtune db prune --unknown`",
    "unknown": "install what knows them, or drop them with `convtune db prune --unknown`",
}


def existing_database(advice: str = "") -> Database:
    database = Database(settings.current().db)
    if not database.path.exists():
        raise FileNotFoundError(f"there is no database at {database.path}: `convtune tune` makes one{advice}")
    return database


def shown_records(given_db: Path | None, shipped: bool) -> Database | ShippedRecords:
    """Someone who has no database yet is shown what ships, and told so."""
    if not (shipped or given_db or settings.current().db.exists()):
        say(f"note: there is no database at {settings.current().db} yet, so these are the shipped records")
        return SHIPPED
    return SHIPPED if shipped else existing_database()


def solver_versions() -> dict[str, int]:
    return {name: solver.version for name, solver in all_solvers().items()}


def stored_device_name(database: Database | ShippedRecords, name: str) -> str:
    """The name that a device's records are stored under, given that or a short name."""
    stored = database.devices()
    try:
        name = named_device(name).name
    except ValueError:
        name = next((device for device in stored if device.lower() == name.lower()), name)
    if name not in stored:
        raise ValueError(f"{database.path} has nothing for {name!r}, only for: {', '.join(stored) or 'none'}")
    return name


def _key_fault(key: str) -> str | None:
    """Why no call of this version would ever ask for the key."""
    try:
        proper = Problem.from_key(key).key
    except ValueError as error:
        return str(error)
    return None if proper == key else f"that problem's key is {proper}"


def _installed() -> upkeep.Installed:
    return upkeep.Installed(solver_versions(), _accepts, lambda key: not _key_fault(key))


def _accepts(entry: Entry, record: Record) -> bool:
    try:
        problem, device = Problem.from_key(entry.key), named_device(entry.device)
    except ValueError:
        return True  # a later version's key, or a GPU that only its own machine can describe
    solver, config = all_solvers()[record.solver], completed(record).config
    return bool(solver.is_applicable(problem, device) and solver.accepts(problem, device, config))


def _print_findings(findings: Counter[upkeep.Finding], as_json: bool) -> None:
    rows = [{**finding._asdict(), "rows": count} for finding, count in sorted(findings.items())]
    print_table(rows, as_json)


@db.command()
def stats(db: DbOption = None, shipped: ShippedOption = False, as_json: JsonOption = False) -> None:
    """Count each device's problems, records, trials and wins."""
    database = shown_records(db, shipped)
    if not as_json:
        size = f"{database.path.stat().st_size >> 10:,} KiB"
        print_lines([f"{database.path}: {'the shipped records' if database is SHIPPED else size}"])
    for device in database.devices():
        counts = upkeep.stats(database, device, solver_versions())
        if as_json:
            print_json(counts)
            continue
        trials = {f"  {outcome}": count for outcome, count in counts.pop("outcomes").most_common()}
        wins = {f"won by {solver}": count for solver, count in counts.pop("wins").most_common()}
        _, *rows = (counts | trials | wins).items()
        print_lines(["", *aligned([{device: name, "count": count} for name, count in rows])])


@db.command()
def check(db: DbOption = None, as_json: JsonOption = False) -> None:
    """Look for corruption, outdated records and unknown solvers. Any finding gives exit status 1."""
    database = existing_database()
    findings = upkeep.check(database, _installed())
    _print_findings(findings, as_json)
    for kind in sorted({finding.kind for finding in findings}):
        fail(f"{kind}: {_ADVICE[kind]}")
    if not (findings or as_json):
        print_lines([f"{database.path}: ok"])


@db.command()
def prune(
    db: DbOption = None,
    unknown: Annotated[
        bool, typer.Option("--unknown", help="Also drop the rows of unknown solvers, keys and versions.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Drop outdated, invalid and damaged rows."""
    dropped = upkeep.prune(existing_database(), _installed(), unknown)
    _print_findings(dropped, as_json)
    if not as_json:
        print_lines([f"dropped {dropped.total()} row(s)"])


@db.command()
@takes_workload
def forget(
    workload: Workload,
    solver: Annotated[str | None, option("NAME", "Only this solver's rows.")] = None,
    device: StoredDeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove the rows of these problems from the database, for every device unless one is named."""
    database = existing_database()
    rows: list[dict[str, Any]] = []
    for name in [stored_device_name(database, device)] if device else database.devices():
        with database.reading() as snapshot:
            stored = set(snapshot.keys(name))
        for key in (problem.key for problem in workload.problems if problem.key in stored):
            if count := upkeep.forget(database, name, key, solver):
                rows.append({"device": name, "key": key, "rows": count})
    print_table(rows, as_json)
    if solver is not None and solver not in all_solvers() and not rows:
        raise ValueError(f"no solver is called {solver!r}: choose from {', '.join(all_solvers())}")
    say(f"forgot {sum(row['rows'] for row in rows):,} row(s)")
    if shipped := sum(bool(SHIPPED.lookup(row["device"], row["key"])) for row in rows):
        say(f"note: {shipped:,} of these problems also have shipped records, which still serve")


@db.command()
def merge(
    sources: Annotated[
        list[Path],
        typer.Argument(metavar="SOURCE...", help="Databases or exports; - for an export on stdin."),
    ],
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Add other databases or exports to this one. Their order makes no difference."""
    database = Database(settings.current().db)
    faults: dict[str, str] = {}

    def is_wanted(entry: Entry) -> bool:
        if fault := _key_fault(entry.key):
            faults[entry.key] = fault
        return not fault

    paths = [Path("/dev/stdin") if str(source) == "-" else source for source in sources]
    counts = exchange.merge(database, paths, is_wanted)
    if as_json:
        print_json(counts._asdict())
    else:
        print_lines([f"{database.path}: {counts.read} problem(s) read, {counts.changed} added or changed"])
    if faults:
        key, fault = next(iter(faults.items()))
        fail(f"left out {len(faults)} unreadable key(s), such as {key}: {fault}", EXIT_BAD_INPUT)


@db.command()
def export(
    db: DbOption = None,
    output: Annotated[Path | None, option("FILE", "Write here, and not to stdout.", "--output", "-o")] = None,
    device: StoredDeviceOption = None,
    shipped: ShippedOption = False,
    records_only: Annotated[
        bool, typer.Option("--records-only", help="Only what a call needs, without the trials.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Write sorted JSON Lines, with or without --json, that diff well and that `merge` reads back."""
    # Never unasked, or a backup could hold the shipped records in place of the user's.
    database = SHIPPED if shipped else existing_database(", and --shipped exports the shipped records")
    lines = exchange.export_lines(database, device and stored_device_name(database, device), records_only)
    if output is None or str(output) == "-":
        print_lines(lines)
    else:
        check_name(output, "JSON Lines", ("application/json",))
        write_whole(output, lines)
