"""Problems that calls found no record for. Each is an empty file, named by its key, beside the database."""

import atexit
import contextlib
import os
import threading
from collections.abc import Iterable
from pathlib import Path

from solvers.problem import Problem
from tuner import settings
from tuner.forks import fork_safe_lock

MAX_NOTED = 4096  # by one process
MAX_PASSING = 256  # beyond so many, a new size of a known layer is noted only once it keeps coming back
_DELAY_S = 2.0  # a model's misses come in a burst, which a thread that woke for each would slow
_noted: set[tuple[Path, str]] = set()  # a database, and a key
_unwritten: list[tuple[Path, str]] = []
_waiting: list[threading.Thread] = []
_writing = fork_safe_lock()


def _folder(db: Path | None) -> Path:
    return Path(f"{db or settings.current().db}.misses")


@atexit.register
def _write() -> None:
    with _writing:
        _waiting.clear()
        made: set[Path] = set()
        while _unwritten:
            db, key = _unwritten.pop()
            try:
                if db not in made:
                    _folder(db).mkdir(parents=True, exist_ok=True)
                    made.add(db)
                os.close(os.open(f"{db}.misses/{key}", os.O_CREAT | os.O_RDONLY, 0o666))
            except OSError as error:
                settings.log.debug("cannot note a miss: %s", error)


def _write_soon() -> None:
    threading.main_thread().join(_DELAY_S)  # at once, if the program ends
    _write()


def note(problem: Problem, db: Path | None = None, is_passing: bool = False) -> None:
    """A thread does the writing, so that a slow file system never holds up a call."""
    miss = db or settings.current().db, problem.key
    if len(_noted) < (MAX_PASSING if is_passing else MAX_NOTED) and miss not in _noted:
        _noted.add(miss)
        _unwritten.append(miss)
        if not any(thread.is_alive() for thread in _waiting):  # none is, in a forked process
            _waiting.append(thread := threading.Thread(target=_write_soon, name="convtune-miss"))
            with contextlib.suppress(RuntimeError):  # no thread can start while Python exits
                thread.start()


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
