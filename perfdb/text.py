"""The text form: JSON Lines in byte order, a row a line, which diffs well and can be bisected."""

import io
import itertools
import json
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from perfdb.entry import ROW_TYPES, Entry, checked, to_json

FORMAT_VERSION = 1
HEADER = to_json({"convtune": FORMAT_VERSION})
MAX_LINE_CHARACTERS = 1_000_000
_LABELS = {"records": "record", "searches": "search", "trials": "trial", "job_records": "record"}
Parsed = TypeVar("Parsed")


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


def text_lines(file: io.BufferedReader) -> Iterator[str]:
    text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)))
    try:
        yield from iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), "")
    except UnicodeError:
        raise ValueError("it is not UTF-8 or UTF-16 text: if it is compressed, unpack it first") from None


def parse_objects(lines: Iterable[str], parse: Callable[[dict[str, Any]], Parsed]) -> Iterator[Parsed]:
    """Give each line's JSON object to `parse`. A bad line raises ValueError with its number."""
    for number, line in enumerate(lines, start=1):
        try:
            if len(line) > MAX_LINE_CHARACTERS:
                raise ValueError(f"longer than {MAX_LINE_CHARACTERS} characters")
            if line.strip():
                yield parse(_json_object(line))
        except (ValueError, TypeError) as error:
            raise ValueError(f"line {number}: {error}") from error


def _json_object(line: str) -> dict[str, Any]:
    try:
        return {**json.loads(line)}
    except (ValueError, TypeError, RecursionError):
        raise ValueError(f"not JSON Lines, one object a line as `jq -c` writes: {line!r:.60}") from None


def _parse_row(fields: dict[str, Any]) -> tuple[tuple[str, str], str, Any] | None:
    """The problem, the table and the row, or None for a header."""
    if "convtune" in fields:
        if fields["convtune"] != FORMAT_VERSION:
            raise ValueError(f"format {fields['convtune']!r:.20} is not 1: it may need a newer convtune")
        return None
    tables = [table for table in ("records", "searches", "trials") if _LABELS[table] in fields]
    if len(tables) != 1 or not isinstance(values := fields[_LABELS[tables[0]]], dict):
        raise ValueError("expected one record, search or trial, as `convtune db export` writes them")
    problem = checked("device", fields.get("device")), checked("key", fields.get("key"))
    table = "job_records" if "record" in fields and "measured_at" in values else tables[0]
    return problem, table, ROW_TYPES[table](**values)


def parse_entries(lines: Iterable[str]) -> Iterator[Entry]:
    """One entry for each run of lines about one problem."""
    parsed = filter(None, parse_objects(lines, _parse_row))
    for problem, run in itertools.groupby(parsed, key=operator.itemgetter(0)):
        rows: dict[str, Any] = {table: [] for table in ROW_TYPES}
        for _, table, row in run:
            rows[table].append(row)
        yield Entry(*problem, **rows)
