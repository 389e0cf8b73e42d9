"""A cache whose hits cost one dictionary lookup."""

from collections.abc import Hashable
from typing import TypeVar

from tuner.forks import fork_safe_lock

Value = TypeVar("Value")
_writing = fork_safe_lock()


class Memo(dict[Hashable, Value]):
    """Forgets its oldest entry when it is full."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity

    def remember(self, key: Hashable, value: Value) -> None:
        with _writing:
            if len(self) >= self.capacity and key not in self:
                del self[next(iter(self))]
            self[key] = value
