"""Calls functions in a child process at a low priority. In a thread, they would hold the job's GIL."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from solvers.child import Child, can_start_children

Result = TypeVar("Result")


def serve(parent: Any) -> None:
    """An error ends this process. The parent then makes the call itself, and sees the error."""
    while True:
        function, arguments = parent.recv()
        parent.send(function(*arguments))


class Offload:
    """One thread uses it, and any may cancel it. Once a child has failed, calls run in that thread."""

    def __init__(self) -> None:
        self.has_failed = not can_start_children()
        self._child: Child | None = None

    def start(self) -> None:
        """Does not wait. A child takes a second or two to import what it needs."""
        if not (self._child or self.has_failed):
            try:
                self._child = Child(__name__, is_background=True)
            except OSError:  # such as a limit on processes
                self.has_failed = True

    def __call__(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """The function must be safe to repeat."""
        self.start()
        if child := self._child:
            with contextlib.suppress(Exception):  # pickle raises what the objects raise
                child.connection.send((function, arguments))
                return child.connection.recv()
            self.cancel()
        return function(*arguments)

    def close(self) -> None:
        """Gives the child's memory back. The next call starts another."""
        child, self._child = self._child, None
        if child:
            child.end()

    def cancel(self) -> None:
        self.has_failed = True
        self.close()
