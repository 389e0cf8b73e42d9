"""The text form: JSON Lines in byte order, a row a line, which diffs well and can be bisected."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from perfdb.entry import ROW_TYPES, Entry, checked_name, to_json

FORMAT_VERSION = 1
HEADER = to_json({"convtune": FORMAT_VERSION})
MAX_LINE_CHARACTERS = 1_000_000
_LABELS = {"records": "record", "searches": "search", "trials": "trial"}


def line_start(device: str, key: str) -> str:
    """How all of a problem's lines begin."""
    return to_json({"device": device, "key": key})[:-1] + ","


def entry_lines(entry: Entry) -> list[str]:
    start = line_start(entry.device, entry.key)
    return sorted(
        f'{start}"{label}":{to_json(vars(row))}}}'
        for table, label in _LABELS.items()
        for row in getattr(entry, table)
    )


def _parse_line(line: str) -> tuple[tuple[str, str], str, Any] | None:
    """The problem, the table and the row, or None for a header."""
    if len(line) > MAX_LINE_CHARACTERS:
        raise ValueError(f"longer than {MAX_LINE_CHARACTERS} characters")
    fields = json.loads(line)
    if not isinstance(fields, dict):
        raise ValueError("expected a JSON object")
    if "convtune" in fields:
        if fields["convtune"] != FORMAT_VERSION:
            raise ValueError(f"format {fields['convtune']!r:.20} needs a newer convtune")
        return None
    tables = [table for table, label in _LABELS.items() if label in fields]
    if len(tables) != 1 or not isinstance(fields[_LABELS[tables[0]]], dict):
        raise ValueError("expected one record, search or trial, as `convtune db export` writes them")
    problem = checked_name("device", fields.get("device")), checked_name("key", fields.get("key"))
    return problem, tables[0], ROW_TYPES[tables[0]](**fields[_LABELS[tables[0]]])


def _parse_lines(lines: Iterable[str]) -> Iterator[tuple[tuple[str, str], str, Any]]:
    for number, line in enumerate(lines, start=1):
        try:
            parsed = _parse_line(line) if line.strip() else None
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number}: not JSON ({error.msg}): {line.strip()!r:.60}") from error
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"line {number}: {error}") from error
        if parsed:
            yield parsed


def parse_entries(lines: Iterable[str]) -> Iterator[Entry]:
    """One entry for each run of lines about one problem. A bad line raises ValueError with its number."""
    for problem, run in itertools.groupby(_parse_lines(lines), key=lambda parsed: parsed[0]):
        rows: dict[str, Any] = {table: [] for table in ROW_TYPES}
        for _, table, row in run:
            rows[table].append(row)
        yield Entry(*problem, **rows)
