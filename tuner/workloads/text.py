"""Text in which each line is a command, a key, a JSON record, a find-db record or noise."""

import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from solvers.commands import Command, find_commands, resembles_command, starts_command, tail_flags
from solvers.problem import Problem
from solvers.reading import Reading, read_command
from tuner.workloads.find_db import FIND_DB_KEY, read_find_db_key
from tuner.workloads.records import (
    KEY,
    describes_layer,
    describes_shape,
    field_names,
    json_statements,
    read_record,
    unused_note,
)
from tuner.workloads.tables import find_header, heads_table, is_surely_header, looks_like_layer, read_table
from tuner.workloads.workload import LimitError, Workload

MAX_LINE_CHARACTERS = 1_000_000
_HEADER_LINES = 100  # how far down a table's header may be, and its first row below that

_INVISIBLE = re.compile(r"\x1b[\[(][\d;?]*[A-Za-z]|[\ufeff\u200b-\u200f\u202a-\u202e\u2060\xad\0]")
_DASH = "[\u2010-\u2015\u2043\u2212\u2e3a\u2e3b\ufe58\ufe63\uff0d]"
# A word processor makes one dash of the two before a long flag. A dash in another encoding decodes as U+FFFD.
_LONG_FLAG_DASH = re.compile(rf"(?<!\S)(?:{_DASH}|\ufffd)(?=[a-z]\w)")
_OTHER_DASH = re.compile(rf"{_DASH}|(?<!\S)[\ufffd\xad](?=\S(?!\S))")
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_GARBLED_KEY = re.compile(r"(?i)n\d+[-_]c\d+[-_]k\d+[-_]g\d+[-_]i\d")
_QUOTED_NAME = re.compile(r"""["'](\w+)["']\s*:""")
_STRAY_JSON = "JSON among other lines must hold one object a line, and nothing else: rewrite it with `jq -c`"
_CONTINUED = ("\\", " ^", " `")  # in a POSIX shell, cmd and PowerShell


def as_typed(line: str) -> str:
    """Undo what terminals and word processors do to text."""
    if not line.isascii():
        line = _OTHER_DASH.sub("-", _LONG_FLAG_DASH.sub("--", line))
        line = line.translate(_STRAIGHT_QUOTES) if starts_command(line) and '"' not in line else line
    return line if line[:-1].isprintable() else _INVISIBLE.sub("", line)


def _lines(stream: io.TextIOBase, name: str) -> Iterator[str]:
    number = 0
    while line := stream.readline(MAX_LINE_CHARACTERS + 2):
        number += 1
        _check_length(line.removesuffix("\n"), name, number)
        yield as_typed(line)


def _check_length(line: str, name: str, number: int) -> None:
    if len(line) > MAX_LINE_CHARACTERS:
        raise LimitError(f"{name}:{number}: the line is longer than {MAX_LINE_CHARACTERS:,} characters")


def _statements(lines: Iterator[str], name: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. A continued command is one line."""
    start, begun = 0, ""
    for number, line in enumerate(lines, 1):
        line = line.strip()
        if not line:
            continue
        if begun and starts_command(line) and any(find_commands(begun)):
            yield start, begun
            begun = ""
        if begun:
            line = f"{begun} {line.removeprefix('>')}"
            _check_length(line, name, start)
        else:
            start = number
        if line.endswith(_CONTINUED) and (begun or (starts_command(line) and line[0] != "#")):
            begun = line[:-1]
        else:
            yield start, line
            begun = ""
    if begun:
        yield start, begun


class _TextReader:
    """Reads one file. Logs repeat themselves, so each distinct command or key is parsed once."""

    def __init__(self, workload: Workload, name: str) -> None:
        self.workload = workload
        self.name = name
        self.read_command = cache(read_command)
        self.read_find_db_key = cache(read_find_db_key)
        self.read_key = cache(Problem.from_key)
        self.read_json = cache(_read_json)
        # A command is held until the next line has shown that it was whole.
        self.held: tuple[str, Command] | None = None
        self.stray_names: set[str] = set()  # of the object that is open in the noise

    def read(self, stream: io.TextIOBase) -> None:
        lines = _lines(stream, self.name)
        head = list(itertools.islice(lines, 2 * _HEADER_LINES))
        lines = itertools.chain(head, lines)
        begun = False  # a table's header comes before anything else that is known
        for number, line in _statements(lines, self.name):
            place = f"{self.name}:{number}"
            begun = self.take(place, line) or begun or number > _HEADER_LINES
            header = None if begun or line.startswith("# ") else find_header(line)
            if header and heads_table(header, head[number:]):
                read_table(self.workload, self.name, number, header, lines)
                return
            if begun and is_surely_header(line):
                self.workload.reject(place, "a table is only read at the top of a file: give it its own")
        self.release()

    def take(self, place: str, line: str) -> bool:
        """False for noise, and for a line that is reported."""
        try:
            return (
                self._take_json(place, line)
                or self._take_commands(place, line)
                or self._take_keys(place, line)
                or self._pass_over(line)
            )
        except ValueError as error:
            self.workload.reject(place, error)
            return False

    def release(self) -> None:
        if not self.held:
            return
        (place, command), self.held = self.held, None
        if not command.is_convolution:
            self.workload.skipped[command.operation[:40]] += 1
            return
        try:
            self.workload.add(place, *self.read_command(command))
        except ValueError as error:
            self.workload.reject(place, error)

    def _take_json(self, place: str, line: str) -> bool:
        statements = self.read_json(line) if line.startswith(("{", "[{", "[[")) else []
        for each in statements:
            if isinstance(each, str):
                self.take(place, each)
            else:
                self.release()
                self.workload.add(place, *each[0], each[1])
        return bool(statements)

    def _take_commands(self, place: str, line: str) -> bool:
        commands = list(find_commands(line))
        if not commands and (flags := tail_flags(line)):
            return self._take_tail(flags)
        self.release()
        if line[0] == "#" and (commands or KEY.search(line)):
            self.workload.skipped["commented out"] += 1
            return True
        for command in commands:
            self.release()
            self.held = place, command
        return bool(commands)

    def _take_tail(self, flags: set[str]) -> bool:
        if self.held and flags.isdisjoint(self.held[1].arguments.split()):
            place, command = self.held
            if not command.is_convolution:
                return True
            self.held = None
            self.workload.reject(place, "the command goes on in the next line: end this one with a backslash")
            return True
        self.release()
        if len(flags) > 2:
            raise ValueError("these flags have no command before them, such as 'MIOpenDriver conv'")
        return False

    def _take_keys(self, place: str, line: str) -> bool:
        if line[0] == "#":
            return False
        if keys := KEY.findall(line):
            if line.startswith('"key":'):
                raise ValueError(_STRAY_JSON)
            self.workload.add(place, list(map(self.read_key, keys)))
            return True
        if match := FIND_DB_KEY.search(line):
            self.workload.add(place, *self.read_find_db_key(match[0].strip()))
        return bool(match)

    def _pass_over(self, line: str) -> bool:
        """Raises ValueError unless the line is really noise."""
        if line[0] == "#":
            return False
        if resembles_command(line):
            raise ValueError("these look like a layer's flags, but not in the form 'conv -n 8 -c 16 ...'")
        if _GARBLED_KEY.search(line):
            raise ValueError("this looks like a key, but not in the form fwd-fp16-NHWC-n8-c16-...")
        if not line.isascii() and looks_like_layer(line.encode("utf-16-le", "replace").decode("latin-1")):
            raise ValueError("layers in UTF-8 were added to this UTF-16 file: save the two parts apart")
        self.stray_names.update(_QUOTED_NAME.findall(line))
        if "}" in line:
            names, self.stray_names = self.stray_names, set()
            if describes_layer(names):
                raise ValueError(_STRAY_JSON)
        return False


def _read_json(line: str) -> list[tuple[Reading, int] | str]:
    """The records, and the texts that hold a layer. Nothing, if the line is some other program's."""
    try:
        statements = list(json_statements(json.loads(line.removesuffix(","))))
    except (ValueError, RecursionError) as error:
        if KEY.search(line) or describes_shape(re.findall(r"(\w+)\W*:", line[:1000])):
            raise ValueError(f"not valid JSON: {error}") from None
        return []
    read = (as_typed(each) if isinstance(each, str) else _read_object(each) for each in statements)
    return [each for each in read if not isinstance(each, str) or ("-" in each and looks_like_layer(each))]


def _read_object(record: dict[str, Any]) -> tuple[Reading, int]:
    fields = field_names(names := tuple(record))
    (problems, notes), count = read_record(fields, record.values())
    return Reading(problems, notes if "key" in fields else [*notes, *unused_note("fields", names)]), count


def read_text(workload: Workload, name: str, stream: io.TextIOBase) -> None:
    _TextReader(workload, name).read(stream)


def read_statements(workload: Workload, name: str, statements: Iterable[tuple[str, str]]) -> None:
    """Read whole lines, each given with its place."""
    reader = _TextReader(workload, name)
    for place, line in statements:
        reader.take(place, as_typed(line))
        reader.release()
