"""How much time a job may spend on measuring."""

import contextlib
import math
import time
from collections.abc import Iterator

SHARE = 0.027  # of the time that the job has been running. The rest of 3% is for what estimates miss
MAX_PAUSE_S = 2.0  # a longer gap between calls is idleness, which earns nothing
# PyTorch's first call of a problem sets cuDNN up. That mostly takes milliseconds, but it may load or compile
# kernels. So beside the usual time, there must be a reserve for the worst of the recent ones.
FIRST_CALL_S, MIN_RESERVE_S, RESERVE_DECAY = 0.1, 0.5, 0.9


class Budget:
    def __init__(self) -> None:
        self.clock_s = self.spent_s = 0.0  # how long the job has been making calls, and measuring
        self.excused_s = 0.0  # time within measurements that the job would have spent anyway
        self.active_at_s = math.inf
        self.first_call_s, self.reserve_s = FIRST_CALL_S, MIN_RESERVE_S

    @property
    def left_s(self) -> float:
        return SHARE * self.clock_s - self.spent_s

    def earn(self, now_s: float) -> None:
        """The job has made calls since the last time."""
        self.clock_s += min(max(0, now_s - self.active_at_s), MAX_PAUSE_S)
        self.active_at_s = now_s

    @contextlib.contextmanager
    def charging(self) -> Iterator[None]:
        start_s = time.perf_counter() - self.excused_s
        try:
            yield
        finally:
            self.spent_s += max(0, time.perf_counter() - self.excused_s - start_s)

    def note_first_call(self, time_s: float, serves_from_now_on: bool) -> None:
        """Where PyTorch's kernel goes on to serve, the job's next call would have set it up anyway."""
        self.excused_s += time_s * serves_from_now_on
        self.first_call_s = (self.first_call_s + time_s) / 2
        self.reserve_s = max(MIN_RESERVE_S, RESERVE_DECAY * self.reserve_s, time_s * (not serves_from_now_on))
