"""Finds MIOpenDriver, test_conv2d and test_conv3d commands in text, and reads them as plain fields.

`Problem.parse` builds on this package, so nothing here imports `Problem`.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from solvers.commands.batch_norm import NORM_BASES, NORM_FLAGS, read_batch_norm
from solvers.commands.conv_test import TEST_OPTIONS, TEST_SWITCHES, read_test
from solvers.commands.driver import CONV_BASES, CONV_FLAGS, read_driver
from solvers.commands.flags import is_flag
from solvers.commands.layers import Description

_PROGRAM = re.compile(r"(MIOpenDriver|miopendriver|test_(?:immed_)?conv[23]d)(?:\.exe)?[\"']?\s+(?=[-\w\\^])")
# Without the program's name, only a base word before a flag marks a command.
_BARE_DRIVER = re.compile(
    r"(?<![-\w])(?<!-m\s)(?<!mode\s)(?:conv|bnorm)(?:_?b?fp?\d+|int\d+){0,2}\s+(?:-[-A-Za-z!@$#^%_]|\\$)"
)
_NEXT_BARE_DRIVER = re.compile(rf"[;&|\"'`]\s*(?={_BARE_DRIVER.pattern})")
_OLD_LOG_PREFIX = re.compile(r"miopen(?:Find)?Convolution(Forward|BackwardData|BackwardWeights)")
_PREFIX_MASKS = {"Forward": 1, "BackwardData": 2, "BackwardWeights": 4}
_SHELL_MARKS = re.compile(r"[\\\"'`|;<>&#]")
_QUOTED_WORD = re.compile(r"(?<!\S)([\"'])(\S+?)\1|\\(?=[!#$&])")
_END_OF_COMMAND = re.compile(r"(?:\s\d)?>|[\"'`|;<]|(?<!-)[&#]|\\[n\"]")
_NEXT_COLUMN = re.compile(r"( \w+)\t\s*+[^-].*")  # in a tuning table, what follows the last flag's value
# Before its first flag, a tail may have the last flag's values, and a log's time stamp.
_TAIL = re.compile(r"(?=.*-\D)\s*(?:>\s*)?(?:(?:\w+,?|(?=\S*\d)[^-\s]\S*)\s+){0,9}+-[-A-Za-z!@$#^%_]")
# A shape flag and its number, whatever has become of the dash and the space.
_SHAPE_FLAG = re.compile(r"(?:- |[^\s0-9A-Za-z])([ncHWkyx])(?:[\s,'\"]|&nbsp;)+\d")
_TEST_SHAPE = re.compile(r"input(?:\W+\d+){4,5}\W+weights(?:\W+\d+){4}")
_PROBLEM_FLAGS = CONV_FLAGS.long_names.keys() | TEST_OPTIONS - {"-t"} | TEST_SWITCHES
_KNOWN_FLAGS = _PROBLEM_FLAGS | CONV_FLAGS.known
_READERS = dict.fromkeys(CONV_BASES, read_driver) | dict.fromkeys(NORM_BASES, read_batch_norm)


class Command(NamedTuple):
    """One command cut out of a line. `operation` is the driver's base word, or the test's name."""

    operation: str
    arguments: str

    @property
    def is_layer(self) -> bool:
        """Whether it is meant as a convolution or a batch norm, however it is misspelt."""
        return bool(re.search("(?i)conv|^bnorm|^batchnorm|^-", self.operation))


def only_command(text: str) -> Command:
    """The one convolution or batch norm command that a text must hold."""
    text = re.sub(r"\\\r?\n", " ", text)
    if text.lstrip().startswith("-") and re.search(r"--input\b|--spatial_dim_elements", text):
        text = f"test_conv2d {text}"
    commands = list(find_commands(text))
    if len(commands) != 1 or not commands[0].is_layer:
        raise ValueError(
            f"{text[:200]!r} is not a problem key or one convolution or bnorm command,"
            " such as 'convfp16 -n 8 -c 16 -H 14 -W 14 -k 32 -y 3 -x 3 -F 1'"
        )
    return commands[0]


def starts_command(line: str) -> bool:
    return bool(_PROGRAM.search(line) or _BARE_DRIVER.search(line))


def resembles_command(line: str) -> bool:
    """Whether a line has a layer's flags, however garbled."""
    flags = set(_SHAPE_FLAG.findall(line))
    return (len(flags) >= 4 and ("k" in flags or "bnorm" in line)) or bool(_TEST_SHAPE.search(line))


def find_commands(line: str) -> Iterator[Command]:
    """The commands in a line, without the log prefix, prose, quotes or shell syntax around them."""
    prefix, *rest = _PROGRAM.split(line)
    if not rest and ("conv" in line or "bnorm" in line) and (bare := _BARE_DRIVER.search(line)):
        commands = _NEXT_BARE_DRIVER.split(line[bare.start() :])
        rest = [part for command in commands for part in ("MIOpenDriver", command)]
    for program, arguments in zip(rest[::2], rest[1::2], strict=True):
        if _SHELL_MARKS.search(arguments):
            arguments = _END_OF_COMMAND.split(_QUOTED_WORD.sub(r"\2", arguments), maxsplit=1)[0]
        arguments = arguments.rstrip().rstrip(".,)\\^")
        if program.startswith("test_"):
            if arguments.startswith("-"):
                yield Command(program, arguments)
            continue
        if "\t" in arguments:
            arguments = _NEXT_COLUMN.sub(r"\1", arguments)
        base, *others = arguments.split(maxsplit=1) or [""]
        arguments = "".join(others)
        if base in CONV_BASES and (api_call := _OLD_LOG_PREFIX.search(prefix)):
            arguments = f"-F {_PREFIX_MASKS[api_call[1]]} {arguments}"  # a later -F wins
        if base in _READERS or arguments.startswith("-") or base in CONV_FLAGS.long_names:
            yield Command(base, arguments)


def describe(command: Command) -> Description:
    """Raises ValueError for whatever the line leaves in doubt, where MIOpen would guess."""
    words = command.arguments.split()
    if command.operation.startswith("test_"):
        return read_test(words)
    if command.operation not in _READERS:
        raise ValueError(f"the first word must be {', '.join(_READERS)}, not {command.operation!r:.40}")
    return _READERS[command.operation](command.operation, words)


def tail_flags(line: str, before: str = "") -> set[str]:
    """The flags that shape a problem, if the line is only the tail of a command, such as `before`."""
    flags = set(filter(is_flag, line.split())) if _TAIL.match(line) and not starts_command(line) else set()
    if "bnorm" in before:
        return flags & NORM_FLAGS.long_names.keys() if flags <= NORM_FLAGS.known else set()
    return flags & _PROBLEM_FLAGS if flags <= _KNOWN_FLAGS else set()
