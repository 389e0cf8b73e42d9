"""Records in and out: merge databases and exports, and write an export."""

import io
import itertools
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from perfdb.connection import DatabaseError
from perfdb.database import Database
from perfdb.entry import Entry, best_records
from perfdb.runtime import ShippedRecords
from perfdb.text import HEADER, entry_lines, parse_entries, text_lines

# A merge lets go of the write lock this often, so that jobs and sweeps using the file carry on.
ROWS_PER_TRANSACTION = 2000
_SQLITE_MAGIC = b"SQLite format 3\0"


class MergeCounts(NamedTuple):
    read: int
    changed: int


@contextmanager
def naming_failures(place: object) -> Iterator[None]:
    """A write that fails, as on a full disk, does not say where it went."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(place)
        raise


def export_lines(
    database: Database | ShippedRecords, device: str | None = None, records_only: bool = False
) -> Iterator[str]:
    yield HEADER
    for entry in database.entries(device, trials=not records_only):
        yield from entry_lines(replace(entry, records=best_records(entry.records)) if records_only else entry)


def is_sqlite(file: io.BufferedReader | io.BufferedRandom) -> bool:
    return file.peek(len(_SQLITE_MAGIC)).startswith(_SQLITE_MAGIC)


def read_source(path: Path) -> Iterator[Entry]:
    """The entries of a database or an export. Raises ValueError if any of it cannot be read."""
    try:
        with naming_failures(path), path.open("rb") as file:
            if not file.peek(1):
                raise ValueError("the file is empty")
            yield from Database(path).entries() if is_sqlite(file) else parse_entries(text_lines(file))
    except DatabaseError as error:
        raise ValueError(str(error)) from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch, rows = [], 0
    for entry in entries:
        batch.append(entry)
        rows += len(entry)
        if rows >= ROWS_PER_TRANSACTION:
            yield batch
            batch, rows = [], 0
    yield batch


def merge(database: Database, sources: Iterable[Path], wanted: Callable[[Entry], bool] = bool) -> MergeCounts:
    """Add all that the sources know. They are read to the end first, so a bad one changes nothing."""
    read, changed = set(), set()
    with naming_failures(tempfile.gettempdir()), tempfile.TemporaryFile() as staged:
        for batch in _batches(filter(wanted, itertools.chain.from_iterable(map(read_source, sources)))):
            pickle.dump(batch, staged)
        end = staged.tell()
        staged.seek(0)
        database.prepare()
        while staged.tell() < end:
            batch = pickle.load(staged)
            with database.writing() as transaction:
                for entry in batch:
                    read.add((entry.device, entry.key))
                    stored = transaction.entry(entry.device, entry.key)
                    merged = stored.merged(entry) if stored else entry
                    if merged != stored:
                        transaction.put(merged)
                        changed.add((entry.device, entry.key))
    return MergeCounts(len(read), len(changed))
