"""The problems that calls found no record for: a workload that lasts, in a folder beside the database.

The file DEVICE/KEY notes one. Each process appends a line with the calls that it has not yet counted there,
so any number of them can write without a lock. Releases before 0.2 left empty files with no DEVICE folder.
"""

import atexit
import contextlib
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from urllib.parse import quote, unquote

from solvers.device import Device
from solvers.problem import Problem
from tuner.forks import fork_safe_lock
from tuner.log import log

MAX_NOTED = 4096  # by one process
MAX_PASSING = 256  # beyond so many, a new size of a known layer is noted only once it keeps coming back
_DELAY_S = 2.0  # a model's misses come in a burst, which a thread that woke for each would slow

# For each database, device name and key: the calls that its file has been given. None before it is made.
_noted: dict[tuple[Path, str, str], int | None] = {}
# The cache of calls sets this. A key may come in several pairs.
calls_so_far: Callable[[], Iterable[tuple[str | None, int]]] = tuple
_writers: list[threading.Thread] = []
_writing = fork_safe_lock()


def folder(db: Path) -> Path:
    return Path(f"{db}.misses")


def note(problem: Problem, device: Device, db: Path, is_passing: bool = False) -> None:
    """A thread does the writing, so that a slow file system never holds up a call."""
    miss = db, device.name, problem.key
    if len(_noted) < (MAX_PASSING if is_passing else MAX_NOTED) and miss not in _noted:
        _noted[miss] = None
        if not _writers:
            _writers.append(writer := threading.Thread(target=_write_soon, name="convtune-miss"))
            with contextlib.suppress(RuntimeError):  # no thread can start while Python exits
                writer.start()


def _restart_counts() -> None:
    _writers.clear()
    _noted.update(dict.fromkeys(_noted, 0))


os.register_at_fork(after_in_child=_restart_counts)


def _write_soon() -> None:
    threading.main_thread().join(_DELAY_S)  # at once, if the program ends
    _writers.clear()
    write(only_new=threading.main_thread().is_alive())


@atexit.register
def write(only_new: bool = False) -> None:
    """Bring the files up to date."""
    with _writing:
        calls: Counter[str | None] = Counter()
        for called, count in calls_so_far() if _noted else ():
            calls[called] += count
        for miss, written in _noted.copy().items():
            db, device_name, key = miss
            if written is None or (calls[key] > written and not only_new):
                _noted[miss] = calls[key]
                _append(folder(db) / quote(device_name, " ") / key, calls[key] - (written or 0))


def _append(path: Path, calls: int) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write(f"{calls}\n")
    except OSError as error:
        log.debug("cannot note a miss: %s", error)


def read(db: Path) -> dict[str | None, Counter[Problem]]:
    """What all processes have noted, by the device's name. It is None where a release did not say."""
    write()
    noted: dict[str | None, Counter[Problem]] = defaultdict(Counter)
    for path in sorted(filter(Path.is_file, folder(db).rglob("*"))):
        with contextlib.suppress(ValueError):  # a stray file
            problem, calls = Problem.from_key(path.name), 0
            with contextlib.suppress(OSError):  # another user's, which still names a miss
                calls = sum(map(int, filter(bytes.isdigit, path.read_bytes().split())))
            noted[None if path.parent == folder(db) else unquote(path.parent.name)][problem] += calls or 1
    return dict(noted)
