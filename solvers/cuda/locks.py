"""A lock among threads and processes that only saves work, and so never fails or waits for good."""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

PATIENCE_S = 60.0  # after this, the holder is taken to be stopped or hung
_POLL_S = 0.02
_thread_locks: dict[Path, threading.Lock] = {}
os.register_at_fork(after_in_child=_thread_locks.clear)


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Hold this file's lock, or go on without it where the file cannot be made or locked.

    It is a POSIX record lock, which ends with its process and, unlike `flock`, does not pass to a fork.
    Such a lock belongs to the whole process, so threads take turns before they ask for it.
    """
    deadline_s = time.monotonic() + PATIENCE_S
    with contextlib.ExitStack() as held:
        thread_lock = _thread_locks.setdefault(path, threading.Lock())
        if thread_lock.acquire(timeout=PATIENCE_S):
            held.callback(thread_lock.release)
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                file = held.enter_context(path.open("ab", buffering=0))
                held.callback(_remove, path)
                # Polled, since the kernel sees false deadlocks among processes with several threads.
                while not _try_lock(file.fileno()) and time.monotonic() < deadline_s:
                    time.sleep(_POLL_S)
        yield


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
