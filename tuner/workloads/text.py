"""Text in which each line is a command, a key, a JSON record, a find-db record or noise."""

import io
import json
import re
from collections.abc import Iterator
from functools import cache

from solvers.commands import Command, find_commands, starts_command, tail_flags
from solvers.problem import DIRECTIONS, Problem
from solvers.reading import Reading, read_command
from tuner.workloads.find_db import FIND_DB_KEY, read_find_db_key
from tuner.workloads.records import describes_shape, field_names, names_key, read_record
from tuner.workloads.tables import find_header, read_table
from tuner.workloads.workload import LimitError, Workload

MAX_LINE_CHARACTERS = 1_000_000
_HEADER_LINES = 100  # how far down a table's header may be

_KEY = re.compile(rf"(?i:(?<![-\w])(?:{'|'.join(DIRECTIONS)})-)(?=[-\w]{{0,40}}-[nN]\d|fp\d|bf\d|int8)[-\w]*")
_INVISIBLE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|[\ufeff\u200b\0]")
_CONTINUED = ("\\", " ^", " `")  # in a POSIX shell, cmd and PowerShell


def _lines(stream: io.TextIOBase, name: str) -> Iterator[str]:
    number = 0
    while line := stream.readline(MAX_LINE_CHARACTERS + 2):
        number += 1
        _check_length(line.removesuffix("\n"), name, number)
        yield line if line[:-1].isprintable() else _INVISIBLE.sub("", line)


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

    def read(self, stream: io.TextIOBase) -> None:
        lines = _lines(stream, self.name)
        begun = False  # a table's header comes before anything else that is known
        for number, line in _statements(lines, self.name):
            place = f"{self.name}:{number}"
            try:
                known = (
                    self._take_json(place, line)
                    or self._take_commands(place, line)
                    or self._take_keys(place, line)
                )
            except ValueError as error:
                self.workload.reject(place, error)
                continue
            begun = begun or known or number > _HEADER_LINES
            if not begun and not line.startswith("# ") and (header := find_header(line)):
                read_table(self.workload, self.name, number, header, lines)
                return
        self._release()

    def _release(self) -> None:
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
        records = self.read_json(line) if line.startswith(("{", "[{")) else []
        for reading, count in records:
            self._release()
            self.workload.add(place, *reading, count)
        return bool(records)

    def _take_commands(self, place: str, line: str) -> bool:
        commands = list(find_commands(line))
        if not commands and (flags := tail_flags(line)):
            return self._take_tail(flags)
        self._release()
        if line[0] == "#" and (commands or _KEY.search(line)):
            self.workload.skipped["commented out"] += 1
            return True
        for command in commands:
            self._release()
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
        self._release()
        if len(flags) > 2:
            raise ValueError("these flags have no command before them, such as 'MIOpenDriver conv'")
        return False

    def _take_keys(self, place: str, line: str) -> bool:
        if line[0] == "#":
            return False
        if keys := _KEY.findall(line):
            if line.startswith('"key":'):
                raise ValueError("JSON must hold one object a line: rewrite it with `jq -c`")
            self.workload.add(place, list(map(self.read_key, keys)))
            return True
        if match := FIND_DB_KEY.search(line):
            self.workload.add(place, *self.read_find_db_key(match[0].strip()))
        return bool(match)


def _read_json(line: str) -> list[tuple[Reading, int]]:
    """Nothing, if the line is some other program's."""
    try:
        parsed = json.loads(line.removesuffix(","))
    except (ValueError, RecursionError) as error:
        if _KEY.search(line) or describes_shape(re.findall(r"(\w+)\W*:", line[:1000])):
            raise ValueError(f"not valid JSON: {error}") from None
        return []
    records = filter(_is_record, parsed if isinstance(parsed, list) else [parsed])
    return [read_record(field_names(tuple(record)), record.values()) for record in records]


def _is_record(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    keys = [str(value[name]) for name in value if names_key(name)]
    return describes_shape(value) or any(_KEY.match(key) or starts_command(key) for key in keys)


def read_text(workload: Workload, name: str, stream: io.TextIOBase) -> None:
    _TextReader(workload, name).read(stream)
