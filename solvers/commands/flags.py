"""Reads a MIOpenDriver command's flags, each of which has one value."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

_FLAG_START = re.compile(r" (?=-(?![0-9]))")


def is_flag(word: str) -> bool:
    return word[0] == "-" and not word[1:2].isdigit()


def flag_integer(flag: str, word: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,12}", word):
        raise ValueError(f"{flag} needs an integer of at most 12 digits, not {word!r:.40}")
    return int(word)


class Flags:
    """`rows` define the problem, as (short, long, default), and the first `shape_count` give its shape.
    `run_controls` are ignored. A flag in `choices` may only have those values."""

    def __init__(
        self,
        rows: tuple[tuple[str, str, Any], ...],
        shape_count: int,
        run_controls: str,
        **choices: Iterable[Any],
    ) -> None:
        self.long_names = {name: long for short, long, _ in rows for name in (short, long)}
        self.known = {*self.long_names, *run_controls.split()}
        self._defaults = {long: default for _, long, default in rows}
        self._shape, self._choices = rows[:shape_count], choices
        self._entry = lru_cache(maxsize=16384)(self._read_entry)  # a log's lines are built from few pieces

    def read(self, words: list[str]) -> tuple[dict[str, Any], list[str]]:
        """The values by long name, and a note if the shape is incomplete."""
        given = dict(map(self._entry, _FLAG_START.split(" ".join(words)))) if words else {}
        missing = [f"{short} {default}" for short, long, default in self._shape if long not in given]
        if len(missing) == len(self._shape):
            raise ValueError(f"the command has no shape flag ({', '.join(row[0] for row in self._shape)})")
        return self._defaults | given, [f"the driver's defaults fill in {' '.join(missing)}"] * bool(missing)

    def _read_entry(self, text: str) -> tuple[str, Any]:
        flag, *values = text.split()
        if flag not in self.known or len(values) > 1:
            word = values[1] if flag in self.known else flag
            raise ValueError(f"{'unknown flag' if is_flag(word) else 'stray word'} {word!r:.40}")
        if not (name := self.long_names.get(flag)):
            return flag, None
        if not values:
            raise ValueError(f"{flag} has no value")
        value = flag_integer(flag, values[0]) if isinstance(self._defaults[name], int) else values[0]
        if value not in (allowed := self._choices.get(name[2:], [value])):
            raise ValueError(f"{flag} {value!s:.40} is not supported, only {', '.join(map(str, allowed))}")
        return name, value
