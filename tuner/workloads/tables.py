"""CSV with named columns, as a spreadsheet saves it."""

import csv
import re
from collections.abc import Iterable, Sequence
from functools import cache

from solvers.reading import Reading
from tuner.workloads.find_db import FIND_DB_KEY
from tuner.workloads.records import (
    describes_layer,
    describes_shape,
    field_names,
    holds_problem,
    names_key,
    read_record,
    unused_note,
)
from tuner.workloads.workload import Workload

_NAMES = re.compile(r"(?!#)(?:[^,;\t|\d]*+[,;\t|]){4}")


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])


def find_header(line: str) -> tuple[str, list[str]] | None:
    """The delimiter and the names, if this line heads a table of problems."""
    for delimiter in ",;\t|":
        if delimiter in line and len(line) < csv.field_size_limit():
            names = [name.strip() for name in _cells(line, delimiter)]
            if describes_shape(names) or any(map(names_key, names)):
                return delimiter, names
    return None


def is_surely_header(line: str) -> bool:
    """Quick enough to ask of each line in a log."""
    return bool(_NAMES.match(line)) and describes_layer(re.split("[,;\t|]", line))


def heads_table(header: tuple[str, list[str]], below: Sequence[str]) -> bool:
    """Prose with commas may look like a header. It is one if a row fits it, or no log follows."""
    delimiter, names = header

    def fits(line: str) -> bool:
        cells = _cells(line, delimiter)
        named = list(zip(names, cells, strict=False))
        has_key = any(names_key(name) and holds_problem(cell) for name, cell in named)
        has_sizes = describes_shape(name for name, cell in named if cell[:1].isdigit())
        return (has_key and len(cells) == len(names)) or has_sizes

    return any(map(fits, below)) or (describes_shape(names) and not any(map(looks_like_layer, below)))


def looks_like_layer(line: str) -> bool:
    return holds_problem(line) or bool(FIND_DB_KEY.search(line))


def read_table(
    workload: Workload, name: str, header_line: int, header: tuple[str, list[str]], lines: Iterable[str]
) -> None:
    """Read the rows below a header, to the end of the file."""
    delimiter, names = header
    try:
        fields = field_names(tuple(names))
    except ValueError as error:
        workload.reject(f"{name}:{header_line}", error)
        return
    workload.add(f"{name}:{header_line}", [], unused_note("columns", names))

    @cache
    def read(cells: tuple[str, ...]) -> tuple[Reading, int]:
        return read_record(filter(None, fields), cells)

    space_after_quote = re.compile(f'(?<=") +(?={re.escape(delimiter)}|$)')
    lines = (space_after_quote.sub("", line) for line in lines)
    # Strict, because an unclosed quote would otherwise swallow the rows below it.
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        place = f"{name}:{header_line + rows.line_num + 1}"
        try:
            row = [cell.strip() for cell in next(rows)]
            used = tuple(cell for cell, field in zip(row, fields, strict=False) if field)
            if not row or row == names:
                continue
            if _is_comment(row):
                if sum(map(str.isdigit, used)) >= 3 or any(map(looks_like_layer, row)):
                    workload.skipped["commented out"] += 1
                continue
            if describes_shape(row):
                workload.reject(
                    place, "another table begins here, and is not read: give it a file of its own"
                )
                return
            if not any(cell.strip("-:") for cell in used):
                if any(map(looks_like_layer, row)):
                    raise ValueError("this layer is in none of the columns that the table's header names")
                continue
            if any(row[len(names) :]) or any(fields[len(row) :]):
                raise ValueError(f"the row has {len(row)} cells, and the header {len(names)}")
            reading, count = read(used)
            workload.add(place, *reading, count)
        except StopIteration:
            return
        except (ValueError, csv.Error) as error:
            workload.reject(place, error)


def _is_comment(row: list[str]) -> bool:
    """A layer may be called "#3", and a spreadsheet's errors start with # too."""
    return row[0] == "#" or row[0].startswith("# ") or (row[0].startswith("#") and not any(row[1:]))
