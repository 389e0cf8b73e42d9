"""Locks for a program that may fork at any moment, as one with data loaders does."""

import os
import threading


def fork_safe_lock() -> "threading.Lock":
    """A lock for a module's lifetime. It is free in a forked child, which lacks the thread that held it."""
    lock = threading.Lock()
    os.register_at_fork(after_in_child=lambda: lock.release() if lock.locked() else None)
    return lock
