"""CSV with named columns, as a spreadsheet saves it."""

import csv
import re
from collections.abc import Iterable
from functools import cache
from itertools import chain, compress

from tuner.workloads import rows
from tuner.workloads.workload import Reading

_TWO_NAMES = re.compile(r"(?:[^,;\t|\d]*+[,;\t|]){2}")  # a quick test, which most of a log fails
_SPACE_AFTER_QUOTE = re.compile(r'" +(?=[,;\t|]|$)')


def find_header(line: str, is_in_log: bool) -> tuple[str, list[str]] | None:
    """The delimiter and the names. A log has lines such as `n, c, h, w = x.shape`, so more is asked there."""
    if line.startswith("# ") or (is_in_log and not _TWO_NAMES.match(line)):
        return None
    for delimiter in filter(line.count, ",;\t|"):
        names = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
        if rows.describes_layer(names) if is_in_log else rows.describes_shape(names) or rows.key_name(names):
            return delimiter, [name.strip() for name in names]
    return None


class Table:
    """Prose can look like a header. Until a table is certain, lines that do not fit it are noise."""

    def __init__(self, delimiter: str, names: list[str]) -> None:
        self.delimiter, self.fields = delimiter, rows.field_names(tuple(names))
        notes, known = rows.unused_note("columns", names), set(filter(None, self.fields))
        self.is_certain = rows.describes_layer(names) or known > {"key"}
        self._read = cache(lambda cells: rows.read_row(filter(None, self.fields), cells, notes))

    def read_row(self, line: str, following: Iterable[str]) -> Reading | None:
        """None if the line is no row. A quoted cell may go on in the `following` lines."""
        lines = chain([_SPACE_AFTER_QUOTE.sub('"', line)], following if self.is_certain else ())
        # Strict, because an unclosed quote would otherwise swallow the rows below it.
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=self.is_certain)
        cells = list(map(str.strip, next(reader)))
        used, is_whole = tuple(compress(cells, self.fields)), not any(self.fields[len(cells) :])
        has_sizes = sum(map(str.isdigit, used)) >= 3
        if not has_sizes and not (is_whole and "key" in self.fields and any(map(rows.holds_problem, used))):
            is_comment = line.startswith("#") and not is_whole  # a layer may be called #3
            is_other = is_comment or rows.holds_problem(line) or find_header(line, is_in_log=False)
            if is_other or not self.is_certain or not "".join(used).strip("-:`"):
                return None
        if line.startswith("# "):
            return Reading(skipped="commented out")
        if not is_whole or any(cells[len(self.fields) :]):
            raise ValueError(f"the row has {len(cells)} cells, and the header {len(self.fields)}")
        self.is_certain = True
        return self._read(used)
