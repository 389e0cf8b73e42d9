"""Finds what a WORKLOAD argument names, and hands it to its reader."""

from collections.abc import Iterable
from pathlib import Path

from solvers.commands import find_commands, read_command
from solvers.problem import DIRECTIONS, Problem
from tuner.workloads.workload import Workload

_SUITES = Path(__file__).with_name("suites")


def suite_names() -> list[str]:
    return sorted(path.stem for path in _SUITES.glob("*.txt"))


def read_workload(sources: Iterable[str], *, batch: int | None = None) -> Workload:
    workload = Workload()
    for source in sources:
        path = _SUITES / f"{source}.txt" if source in suite_names() else Path(source)
        is_text = " " in source or source.startswith(DIRECTIONS)
        for line in [source] if is_text else path.read_text().splitlines():
            if line.startswith(DIRECTIONS):
                workload.add(source, [Problem.from_key(line)])
            for command in find_commands(line):
                workload.add(source, *read_command(command))
    return workload
