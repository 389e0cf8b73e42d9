"""A Python process that works for this one, and the connection between them.

It starts by `subprocess`, since a fork breaks CUDA and `multiprocessing` would run an unguarded script again.
"""

import contextlib
import os
import subprocess
import sys
import threading
import weakref
from pathlib import Path

_START = """
import sys
module, descriptor, *sys.path[:] = sys.argv[1:]
from importlib import import_module
from multiprocessing.connection import Connection
import_module(module).serve(Connection(int(descriptor)))
"""
# BLAS threads spin as they wait: on a busy machine that makes times a hundred times too long.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1"}
_BACKGROUND_NICENESS = 10
_live: "weakref.WeakSet[Child]" = weakref.WeakSet()
_starting = threading.Lock()  # a fork waits for it, so that `_live` has every connection that it copies


def can_start_children() -> bool:
    """Where Python is frozen into an application, `sys.executable` is that application."""
    return not getattr(sys, "frozen", False)


class Child(subprocess.Popen[bytes]):
    """Runs the module's `serve(connection)`. When either process ends, the other reads EOFError."""

    def __init__(self, module: str, output: int = subprocess.DEVNULL, is_background: bool = False) -> None:
        from multiprocessing.connection import Pipe

        paths = str(Path(__file__).parents[1]), *map(str, sys.path)
        with _starting:
            self.connection, theirs = Pipe()
            with theirs:
                super().__init__(
                    [sys.executable or "", "-c", _START, module, str(theirs.fileno()), *paths],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs.fileno()],
                    env=_ENVIRONMENT | os.environ | {"CONVTUNE_RUN": ""},  # PyTorch's kernels stay its own
                    start_new_session=True,  # Ctrl-C is the parent's to handle
                )
            _live.add(self)
        if is_background:
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self.pid, os.nice(0) + _BACKGROUND_NICENESS)

    def end(self) -> int:
        """Any thread may call this. Gives the exit status."""
        self.kill()
        return self.wait()


def _leave_children_to_parent() -> None:
    """A child ends when its connection closes, which a fork's copy would prevent."""
    _starting.release()
    for child in _live:
        child.connection.close()


os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_leave_children_to_parent
)
