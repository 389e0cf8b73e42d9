"""Keeps forks out of SQLite's transactions.

SQLite notes in memory which locks the process holds on a file. A child that inherits such a note from
another thread finds the file locked for as long as it lives.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

MOST_FORK_DELAY_S = 5.0  # far longer than one problem's transaction

_changed = threading.Condition()
_users: list[int] = []  # a thread's id for each of its open connections


@contextmanager
def holding_off_forks() -> Iterator[None]:
    thread = threading.get_ident()
    with _changed:
        _users.append(thread)
    try:
        yield
    finally:
        with _changed:
            _users.remove(thread)
            _changed.notify_all()


def _wait_for_other_threads() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_users) <= {threading.get_ident()}, MOST_FORK_DELAY_S)


def _forget_other_threads() -> None:
    _users[:] = [thread for thread in _users if thread == threading.get_ident()]
    _changed.release()


os.register_at_fork(
    before=_wait_for_other_threads, after_in_parent=_changed.release, after_in_child=_forget_other_threads
)
