"""A cache whose hits cost one dictionary lookup."""

import threading
from collections.abc import Hashable
from typing import TypeVar

Value = TypeVar("Value")


class Memo(dict[Hashable, Value]):
    """Forgets its oldest entry when it is full."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self._lock = threading.Lock()

    def remember(self, key: Hashable, value: Value) -> None:
        with self._lock:
            if len(self) >= self.capacity and key not in self:
                del self[next(iter(self))]
            self[key] = value
