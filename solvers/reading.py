"""The problems that command lines, and other descriptions of a layer, stand for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from solvers.commands import Command, describe
from solvers.commands.layers import convolution_fields
from solvers.problem import OPERATIONS, Problem


class Reading(NamedTuple):
    """A description's problems, and remarks on what was not taken as written."""

    problems: list[Problem]
    notes: Sequence[str]


def read_command(command: Command) -> Reading:
    directions, notes, operation = describe(command)
    return Reading([OPERATIONS[operation](**fields) for fields in directions], notes)


def convolution_problems(directions: Sequence[str], **layer: Any) -> list[Problem]:
    return [Problem(**fields) for fields in convolution_fields(directions, **layer)]
