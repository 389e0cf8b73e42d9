"""Finds MIOpenDriver, test_conv2d and test_conv3d commands in text, and reads them as plain fields.

`Problem.parse` builds on this package, so nothing here imports `Problem`.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from solvers.commands.batch_norm import read_batch_norm
from solvers.commands.conv_test import TEST_OPTIONS, TEST_SWITCHES, read_test
from solvers.commands.driver import BASES, LONG_NAMES, RUN_CONTROLS, read_driver
from solvers.commands.layers import Description, is_flag

_PROGRAM = re.compile(r"(MIOpenDriver|miopendriver|test_(?:immed_)?conv[23]d)(?:\.exe)?[\"']?\s+(?=[-\w\\^])")
# Without the program's name, only a base word before a flag marks a command.
_BARE_DRIVER = re.compile(
    r"(?<![-\w])(?<!-m\s)(?<!mode\s)(?:conv|bnorm)(?:b?fp?\d+|int8)?\s+(?:-[-A-Za-z!@$#^%_]|\\$)"
)
_NEXT_BARE_DRIVER = re.compile(rf"[;&|\"'`]\s*(?={_BARE_DRIVER.pattern})")
_OLD_LOG_PREFIX = re.compile(r"miopen(?:Find)?Convolution(Forward|BackwardData|BackwardWeights)")
_PREFIX_MASKS = {"Forward": 1, "BackwardData": 2, "BackwardWeights": 4}
_SHELL_MARKS = re.compile(r"[\\\"'`|;<>&#]")
_QUOTED_WORD = re.compile(r"(?<!\S)([\"'])(\S+?)\1|\\(?=[!#$&])")
_END_OF_COMMAND = re.compile(r"(?:\s\d)?>|[\"'`|;<]|(?<!-)[&#]|\\[n\"]")
# Before its first flag, a tail may have the last flag's values, and a log's time stamp.
_TAIL = re.compile(r"\s*(?:>\s*)?(?:(?:\w+,?|(?=\S*\d)[^-\s]\S*)\s+){0,9}+-[-A-Za-z!@$#^%_]")
# A shape flag and its number, whatever has become of the dash and the space.
_SHAPE_FLAG = re.compile(r"(?:- |[^\s0-9A-Za-z])([ncHWkyx])(?:[\s,'\"\ufffd]|&nbsp;)+\d")
_TEST_SHAPE = re.compile(r"input(?:\W+\d+){4,5}\W+weights(?:\W+\d+){4}")
_PROBLEM_FLAGS = LONG_NAMES.keys() | TEST_OPTIONS - {"-t"} | TEST_SWITCHES
_KNOWN_FLAGS = _PROBLEM_FLAGS | RUN_CONTROLS


class Command(NamedTuple):
    """One command cut out of a line. `operation` is the driver's base word, or the test's name."""

    operation: str
    arguments: str

    @property
    def is_convolution(self) -> bool:
        return "conv" in self.operation.lower() or self.operation.startswith("-")

    @property
    def is_norm(self) -> bool:
        return self.operation.startswith("bnorm")


def only_command(text: str) -> Command:
    """The one convolution or batch norm command that a text must hold."""
    text = re.sub(r"\\\r?\n", " ", text)
    if text.lstrip().startswith("-") and re.search(r"--input\b|--spatial_dim_elements", text):
        text = f"test_conv2d {text}"
    commands = list(find_commands(text))
    if len(commands) != 1 or not (commands[0].is_convolution or commands[0].is_norm):
        raise ValueError(
            f"{text[:200]!r} is not a problem key or one convolution or bnorm command,"
            " such as 'convfp16 -n 8 -c 16 -H 14 -W 14 -k 32 -y 3 -x 3 -F 1'"
        )
    return commands[0]


def starts_command(line: str) -> bool:
    return bool(_PROGRAM.search(line) or _BARE_DRIVER.search(line))


def resembles_command(line: str) -> bool:
    """Whether a line has a convolution's flags, however garbled."""
    flags = set(_SHAPE_FLAG.findall(line))
    return (len(flags) >= 4 and "k" in flags) or bool(_TEST_SHAPE.search(line))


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
        base, *others = arguments.split(maxsplit=1) or [""]
        arguments = "".join(others)
        if base in BASES and (api_call := _OLD_LOG_PREFIX.search(prefix)):
            arguments = f"-F {_PREFIX_MASKS[api_call[1]]} {arguments}"  # a later -F wins
        if base in BASES or arguments.startswith("-") or base in LONG_NAMES:
            yield Command(base, arguments)


def describe(command: Command) -> Description:
    """Raises ValueError for whatever the line leaves in doubt, where MIOpen would guess."""
    words = command.arguments.split()
    if command.operation.startswith("test_"):
        return read_test(words)
    if command.is_norm:
        return read_batch_norm(command.operation, words)
    if command.operation not in BASES:
        raise ValueError(f"the driver's first word must be {', '.join(BASES)}, not {command.operation!r:.40}")
    return read_driver(BASES[command.operation], words)


def tail_flags(line: str) -> set[str]:
    """The flags that shape a problem, if the line holds only the tail of a command."""
    flags = set(filter(is_flag, line.split())) if _TAIL.match(line) and not starts_command(line) else set()
    return flags & _PROBLEM_FLAGS if flags <= _KNOWN_FLAGS else set()
