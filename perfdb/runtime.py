"""Records for a running job. Nothing here raises: an unusable file costs one warning."""

import bisect
import itertools
import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from perfdb.database import Database
from perfdb.entry import Entry, to_json
from perfdb.snapshot import DatabaseError, Snapshot, reading
from perfdb.text import line_start, parse_entries

SHIPPED_FOLDER = Path(__file__).parent / "shipped"
READ_WAIT_S = 0.1  # long enough for another process to commit one problem
WRITE_WAIT_S = 2.0
RETRY_AFTER_S = 10.0  # a locked file is left alone this long, so that every new shape does not wait again

Answer = TypeVar("Answer")
_warned: set[Path] = set()


def _warn_once(error: DatabaseError) -> None:
    # Logged, because `python -W error` would turn a Python warning into the end of the job.
    if error.path not in _warned:
        _warned.add(error.path)
        logging.getLogger("convtune").warning("convtune carries on without %s", error)


class UserRecords:
    """The user's database. A lookup never creates or changes the file."""

    def __init__(
        self, path: str | os.PathLike[str], warn_if_missing: bool = True, read_wait_s: float = READ_WAIT_S
    ) -> None:
        self.path, self._warn_if_missing = Path(path), warn_if_missing
        self._read_after_s = self._write_after_s = 0.0
        self._read_wait_s, self._is_prepared = read_wait_s, False

    def devices(self) -> list[str]:
        return self._ask(Snapshot.devices, [])

    def keys(self, device: str, prefix: str = "", limit: int | None = None) -> list[str]:
        """The keys that are stored for a device, sorted."""
        return self._ask(lambda snapshot: snapshot.keys(device, prefix, limit), [])

    def lookup(self, device: str, key: str, trials: bool = False) -> Entry:
        """A problem's records and searches. The entry is empty on a miss."""
        return self._ask(lambda snapshot: snapshot.entry(device, key, trials), Entry(device, key))

    def store(self, entry: Entry) -> bool:
        """Store a search that a call started, if that is possible."""
        if time.monotonic() < self._write_after_s:
            return False
        database = Database(self.path, WRITE_WAIT_S)
        try:
            if not self._is_prepared:
                database.prepare()
                self._is_prepared = True
            database.store(entry)
        except DatabaseError as error:
            self._write_after_s = time.monotonic() + RETRY_AFTER_S
            _warn_once(error)
            return False
        return True

    def _ask(self, question: Callable[[Snapshot], Answer], otherwise: Answer) -> Answer:
        if time.monotonic() < self._read_after_s or not (self._warn_if_missing or os.path.exists(self.path)):
            return otherwise
        try:
            with reading(self.path, self._read_wait_s) as snapshot:
                return question(snapshot)
        except DatabaseError as error:
            if error.is_lock:
                self._read_after_s = time.monotonic() + RETRY_AFTER_S
            _warn_once(error)
            return otherwise


class ShippedRecords:
    """The exported files in a folder. Their lines are sorted, so only the ones asked for are parsed."""

    def __init__(self, folder: Path = SHIPPED_FOLDER) -> None:
        self.path = folder

    def devices(self) -> list[str]:
        return sorted(self._lines)

    def keys(self, device: str, prefix: str = "", limit: int | None = None) -> list[str]:
        """The keys that are stored for a device, sorted."""
        start = line_start(device, "").removesuffix('",')
        lines = self._starting_with(device, start + to_json(prefix)[1:-1])
        keys = dict.fromkeys(line[len(start) : line.find('"', len(start))] for line in lines)
        return list(keys)[:limit]

    def lookup(self, device: str, key: str) -> Entry:
        """A problem's records and searches. The entry is empty on a miss."""
        try:
            return next(
                parse_entries(self._starting_with(device, line_start(device, key))), Entry(device, key)
            )
        except ValueError as error:
            _warn_once(DatabaseError(self.path, f"a damaged record for {key} ({error})"))
            return Entry(device, key)

    def _starting_with(self, device: str, start: str) -> Iterator[str]:
        lines = self._lines.get(device, [])
        rest = map(lines.__getitem__, range(bisect.bisect_left(lines, start), len(lines)))
        return itertools.takewhile(lambda line: line.startswith(start), rest)

    @cached_property
    def _lines(self) -> dict[str, list[str]]:
        by_device = {}
        for path in self.path.glob("*.jsonl"):
            try:
                _header, *lines = path.read_text(encoding="ascii").split("\n")[:-1]
                by_device[json.loads(lines[0])["device"]] = lines
            except (OSError, ValueError, LookupError) as error:
                _warn_once(DatabaseError(path, str(error)))
        return by_device
