"""Reports when a process ends without its exit handlers: by SIGTERM, or by os._exit, as forked workers do."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from solvers.cuda import native
from tuner.select import misses

MAX_DELAY_S = 2


def _install(module: ModuleType, name: str, function: Callable[..., Any]) -> None:
    """Under the name that it replaces, so that a pool can still pickle it for its workers."""
    function.__module__, function.__qualname__ = module.__name__, name
    setattr(module, name, function)


def call_before_sudden_end(report: Callable[[], None]) -> None:
    def report_and_count() -> None:
        report()
        misses.write()

    def finish() -> None:
        """In a thread, since the interrupted code may hold a lock that it needs."""
        with contextlib.suppress(RuntimeError):  # no thread can start while Python exits
            thread = threading.Thread(target=report_and_count, daemon=True)
            thread.start()
            thread.join(MAX_DELAY_S)

    def exit_now(status: int, exit_now: Callable[[int], Any] = os._exit) -> Any:
        try:
            finish()
        finally:
            exit_now(status)

    _install(os, "_exit", exit_now)
    # The first process of a container has no default action for SIGTERM.
    if native.library() and threading.current_thread() is threading.main_thread() and os.getpid() != 1:
        _replace_default_sigterm(finish)


def _replace_default_sigterm(finish: Callable[[], None]) -> None:
    """The program still sees the default action. Lightning, for one, calls any handler that it finds."""
    set_handler, get_handler = signal.signal, signal.getsignal

    def terminate(*_: Any) -> None:
        if get_handler(signal.SIGTERM) is not terminate:  # the program's own handler has passed the call on
            return
        try:
            finish()
        finally:
            set_handler(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    def as_seen(handler: Any) -> Any:
        return signal.SIG_DFL if handler is terminate else handler

    def set_or_replace(signalnum: int, handler: Any) -> Any:
        if (signalnum, handler) != (signal.SIGTERM, signal.SIG_DFL):
            return as_seen(set_handler(signalnum, handler))
        previous = set_handler(signalnum, terminate)
        native.library().limit_sigterm(MAX_DELAY_S)  # Python runs no handler while native code is stuck
        return as_seen(previous)

    _install(signal, "signal", set_or_replace)
    _install(signal, "getsignal", lambda signalnum: as_seen(get_handler(signalnum)))
    if get_handler(signal.SIGTERM) == signal.SIG_DFL:
        set_or_replace(signal.SIGTERM, signal.SIG_DFL)
