"""Problems that calls found no record for. Each is an empty file, named by its key, beside the database."""

import atexit
import contextlib
import threading
from collections.abc import Iterable
from pathlib import Path

from solvers.problem import Problem
from tuner import settings
from tuner.forks import fork_safe_lock

MAX_NOTED = 4096  # by one process
_DELAY_S = 0.1  # a model's misses come in a burst, and waking a thread for each would slow it
_noted: set[tuple[Path, str]] = set()  # a database, and a key
_unwritten: list[tuple[Path, str]] = []
_timers: list[threading.Timer] = []
_writing = fork_safe_lock()


def _folder(db: Path | None) -> Path:
    return Path(f"{db or settings.current().db}.misses")


@atexit.register
def _write() -> None:
    with _writing:
        _timers.clear()
        while _unwritten:
            db, key = _unwritten.pop()
            try:
                _folder(db).mkdir(parents=True, exist_ok=True)
                (_folder(db) / key).touch()
            except OSError as error:
                settings.log.debug("cannot note a miss: %s", error)


def note(problem: Problem, db: Path | None = None) -> None:
    """A thread does the writing, so that a slow file system never holds up a call."""
    miss = db or settings.current().db, problem.key
    if len(_noted) < MAX_NOTED and miss not in _noted:
        _noted.add(miss)
        _unwritten.append(miss)
        if not any(timer.is_alive() for timer in _timers):  # none is, in a forked process
            _timers.append(timer := threading.Timer(_DELAY_S, _write))
            with contextlib.suppress(RuntimeError):  # no thread can start while Python exits
                timer.start()


def read(db: Path | None = None) -> list[Problem]:
    """What every process that used this database has noted."""
    _write()
    problems = []
    for path in sorted(_folder(db).glob("*")):
        with contextlib.suppress(ValueError):  # a stray file
            problems.append(Problem.from_key(path.name))
    return problems


def forget(problems: Iterable[Problem], db: Path | None = None) -> None:
    for problem in problems:
        _noted.discard((db or settings.current().db, problem.key))
        with contextlib.suppress(OSError):
            (_folder(db) / problem.key).unlink()
