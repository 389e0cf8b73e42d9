"""Text in which each line is a command, a key, a record of MIOpen's, JSON, a table's row or noise."""

import csv
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import TextIO

from solvers.commands import find_commands, resembles_command, starts_command, tail_flags
from tuner.workloads.miopen_dbs import MIOPEN_KEY, read_miopen_key
from tuner.workloads.rows import KEY, describes_layer, describes_shape, holds_problem, json_items, read_object
from tuner.workloads.tables import Table, find_header
from tuner.workloads.workload import LimitError, Reading, Workload, read_command, read_key

MAX_LINE_CHARACTERS = 1_000_000
MAX_TITLE_LINES = 100  # below them, only a header that names a whole layer is taken for one

_DASHES = "\xad\u2010\u2011\u2012\u2013\u2014\u2015\u2212\uff0d"
_PLAIN = str.maketrans(dict.fromkeys(_DASHES, "-") | dict.fromkeys("\u2018\u2019\u201c\u201d", "'"))
_LONG_FLAG_DASH = re.compile(rf"(?<!\S)[{_DASHES}](?=[a-z]\w)")  # a word processor makes one dash of two
_INVISIBLE = re.compile(r"\x1b[\[(][\d;?]*[A-Za-z]|[\ufeff\u200b-\u200f\u202a-\u202e\u2060\0]")
_CONTINUED = ("\\", " ^", " `")  # in a POSIX shell, cmd and PowerShell
_GARBLED_KEY = re.compile(r"(?i)n\d+[-_]c\d+(?:[-_][kg]\d+)*[-_]i\d")
_QUOTED_NAME = re.compile(r"""["'](\w+)["']\s*:""")
# Four numbers in ASCII among a line's bytes in UTF-16, where its own digits would each have a zero byte.
_EIGHT_BIT_LAYER = re.compile(rb'(?:[-x:,;|\t ]"?[a-z]?\d[\t -~]{0,40}?){4}')
_STRAY_JSON = "JSON among other lines must hold one object a line, and nothing else: give it its own file"


def as_typed(line: str) -> str:
    """Undo what terminals and word processors do to text."""
    if not line.isascii():
        line = _LONG_FLAG_DASH.sub("--", line).translate(_PLAIN)
    return line if line[:-1].isprintable() else _INVISIBLE.sub("", line)


def _joined_lines(workload: Workload, stream: TextIO, name: str, start: int) -> Iterator[tuple[int, str]]:
    """The numbered lines that are not blank. A command is joined with the lines that go on with it, and
    keeps a line break where the backslash is missing."""
    held = ""
    for number, raw in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), ""), start):
        misread = () if raw.isascii() else (raw.encode(f"utf-16-{end}", "replace") for end in ("le", "be"))
        if any(map(_EIGHT_BIT_LAYER.search, misread)):
            workload.reject(f"{name}:{number}", "UTF-8 was added to this UTF-16 file: save the parts apart")
        line = as_typed(raw).removesuffix("\n")
        is_open = held.rstrip().endswith(_CONTINUED) and starts_command(held) and held[0] != "#"
        if is_open and line.strip() and not (starts_command(line) and any(find_commands(held))):
            held = f"{held.rstrip()[:-1]} {line.removeprefix('>')}"
        elif (flags := tail_flags(line, held)) and flags.isdisjoint(held.split()) and starts_command(held):
            held = f"{held}\n{line}"
        elif line.strip():
            yield start, held
            start, held = number, line
        if max(len(held), len(raw.removesuffix("\n"))) > MAX_LINE_CHARACTERS:
            raise LimitError(f"{name}:{start}: the line is longer than {MAX_LINE_CHARACTERS:,} characters")
    yield start, held


def read_text(workload: Workload, name: str, stream: TextIO, first_line: int = 1) -> None:
    lines = _joined_lines(workload, stream, name, first_line)
    table, is_log, json_names = None, False, set[str]()
    for number, line in lines:
        place, is_log = f"{name}:{number}", is_log or number > MAX_TITLE_LINES
        try:
            if table and (row := table.read_row(line, ("\n" + following for _, following in lines))):
                workload.take(place, row)
            elif readings := read_line(line.strip()):
                is_log = True
                workload.take(place, *readings)
            elif header := find_header(line, is_in_log=is_log and not table):
                table = None  # if this header is refused, its rows must not be read under the last one
                table = Table(*header)
            elif not line.startswith("#"):
                json_names.update(_QUOTED_NAME.findall(line))
                if "}" in line:
                    names, json_names = json_names, set()
                    if describes_layer(names):
                        raise ValueError(_STRAY_JSON)
        except (ValueError, csv.Error) as error:
            workload.reject(place, error)


def read_line(line: str) -> list[Reading]:
    """Nothing for noise. Raises ValueError for a line that holds a layer and cannot be read."""
    if line.startswith("#"):
        return [Reading(skipped="commented out")] if holds_problem(line) else []
    if line.startswith(("{", "[{", "[[")) and (readings := _read_json_line(line)):
        return readings
    if commands := list(find_commands(line)):
        if "\n" in line and commands[-1].is_layer:
            raise ValueError("the command goes on in the next line: join the two")
        return list(map(read_command, commands))
    if keys := KEY.findall(line):
        if line.startswith('"key":'):
            raise ValueError(_STRAY_JSON)
        return [Reading(list(map(read_key, keys)))]
    if match := MIOPEN_KEY.search(line):
        return [read_miopen_key(match[0])]
    if len(tail_flags(line)) > 2:
        raise ValueError("these flags have no command before them, such as 'MIOpenDriver conv'")
    if resembles_command(line):
        raise ValueError("these look like a layer's flags, but not in the form 'conv -n 8 -c 16 ...'")
    if _GARBLED_KEY.search(line):
        raise ValueError("this looks like a key, but does not start like fwd-fp16-NHWC- or norm-fwd-fp16-")
    return []


@lru_cache(maxsize=2**12)
def _read_json_line(line: str) -> list[Reading]:
    try:
        items = list(json_items(json.loads(line.removesuffix(","))))
    except (ValueError, RecursionError) as error:
        if KEY.search(line) or describes_shape(re.findall(r"(\w+)\W*:", line[:1000])):
            raise ValueError(f"not valid JSON: {error}") from None
        return []
    return [reading for item in items for reading in read_json_item(item)]


def read_json_item(item: dict | str) -> list[Reading]:
    if isinstance(item, dict):
        return [read_object(item)]
    return read_line(line) if "-" in (line := as_typed(item)) else []
