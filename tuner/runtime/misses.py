"""Problems that calls found no record for. Each is an empty file, named by its key, beside the database."""

import contextlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from solvers.problem import Problem
from tuner import settings

MAX_NOTED = 4096  # by one process
_noted: set[Path] = set()


def _folder(db: Path | None) -> Path:
    return Path(f"{db or settings.current().db}.misses")


@cache
def _writer(_process_id: int) -> ThreadPoolExecutor:
    """A forked process needs one of its own. It finishes its work before Python exits."""
    return ThreadPoolExecutor(1, "convtune-miss")


def _write(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        settings.log.debug("cannot note a miss: %s", error)


def note(problem: Problem, db: Path | None = None) -> None:
    """A thread does the writing, so that a slow file system never holds up a call."""
    path = _folder(db) / problem.key
    if path not in _noted and len(_noted) < MAX_NOTED:
        _noted.add(path)
        with contextlib.suppress(RuntimeError):  # no thread can start while Python exits
            _writer(os.getpid()).submit(_write, path)


def read(db: Path | None = None) -> list[Problem]:
    """What every process that used this database has noted."""
    _writer(os.getpid()).submit(lambda: None).result()  # behind this process's own notes
    problems = []
    for path in sorted(_folder(db).glob("*")):
        with contextlib.suppress(ValueError):  # a stray file
            problems.append(Problem.from_key(path.name))
    return problems


def forget(problems: Iterable[Problem], db: Path | None = None) -> None:
    for problem in problems:
        path = _folder(db) / problem.key
        _noted.discard(path)
        with contextlib.suppress(OSError):
            path.unlink()
