"""One problem's rounds of measuring inside a job: what each costs, what it may gain, and what it found."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from solvers.caching import cached_property
from tuner.runtime import table
from tuner.runtime.call import Call
from tuner.runtime.proposals import STAGES
from tuner.select.choice import Solution
from tuner.select.predict import time_over_pytorchs
from tuner.settings import Settings

RUNS_PER_SIDE = 4  # a check and three samples
HOST_S_PER_SIDE = 0.004  # with its share of loading the kernel and of deciding again
NEXT_ROUND_S = 10.0  # from the second round to the third. Each later wait is about twice the last
NARROW_WIN, CLEAR_LOSS = 0.8, 1.1  # of the other side's time
MIN_GAIN, MAX_GAIN = 0.01, 3.0  # so that every problem gets its turn, and no one result decides the order
UNKNOWN_GAIN = 1.0  # hopeful, so that every kind of problem is soon sampled
RIVALS_GAIN = 0.04  # about what a search gains over a prediction


class Measurement(NamedTuple):
    # For each config: None where it was wrong, and infinite where it did not load or had no room.
    times_us: Sequence[float | None]
    pytorch_us: float
    is_steady: bool  # False if other work on the GPU disturbed the samples
    first_call_s: float  # how long PyTorch's kernel held the host the first time

    @property
    def best_us(self) -> float:
        return min(time_us or math.inf for time_us in self.times_us)


@dataclass(eq=False)
class Candidate:
    """A problem that a job may measure."""

    call: Call
    settings: Settings
    due_s: float  # by the budget's clock
    entries: list[table.Entry] = field(default_factory=list)
    calls: float = 0
    ticks: int = 0  # in which it was called
    time_us: float = 0.0  # of one call, as far as is known
    is_ours: bool = False  # whether our kernel serves it
    best: Solution | None = None  # of ours, as in `Decision`
    rounds: int = 0
    stage: int = 0  # among `STAGES`
    timed: list[Solution] = field(default_factory=list)  # in any round, the fastest of the last one first
    configs: list[Solution] = field(default_factory=list)  # for the next round
    builds: Sequence[Future[None]] = ()
    loading_s: float = 0.0  # of the libraries that they call
    is_armed: bool = False  # its next call measures

    @property
    def round_s(self) -> float:
        """Without PyTorch's first call."""
        side_s = HOST_S_PER_SIDE + RUNS_PER_SIDE * self.time_us / 1e6
        return (1 + max(1, len(self.configs))) * side_s + self.loading_s

    @cached_property
    def foreseen_gain(self) -> float | None:
        """Of the first round, where ours serves and the shipped records tell."""
        ratio = time_over_pytorchs(self.best, self.settings) if self.best and self.is_ours else None
        return ratio and _gain(ratio)

    def expire(self) -> None:
        for entry in self.entries:
            entry.data.max_served = 0

    def end_round(self, clock_s: float) -> None:
        self.is_armed, self.configs = False, []
        self.due_s = clock_s + NEXT_ROUND_S * (2**self.rounds - 1)
        self.rounds += 1

    def advance(self, configs: Sequence[Solution], measurement: Measurement) -> None:
        pairs = zip(configs, measurement.times_us, strict=True)
        timed = [replace(config, time_us=time_us or math.inf) for config, time_us in pairs]
        self.timed = [*sorted(timed, key=lambda solution: solution.time_us or 0), *self.timed]
        self.stage = min(self.stage + 1, len(STAGES) - 1)


class Gains:
    """The share of its time that a problem's next round is expected to save."""

    def __init__(self) -> None:
        self._by_kind: dict[Hashable, list[float]] = defaultdict(list)  # of first rounds

    def note(self, candidate: Candidate, measurement: Measurement) -> None:
        if not candidate.stage:
            ratio = measurement.best_us / measurement.pytorch_us
            self._by_kind[_kind(candidate)].append(_gain(ratio if candidate.is_ours else 1 / ratio))

    def expected(self, candidate: Candidate, is_costly: bool) -> float:
        """Only a costly first round is worth a look at the records."""
        if candidate.stage:
            return RIVALS_GAIN / max(1, candidate.rounds) ** 2
        own = (is_costly and candidate.foreseen_gain) or UNKNOWN_GAIN
        others = self._by_kind[_kind(candidate)]
        return (own + sum(others) / len(others)) / 2 if others else own

    def favour_pytorch(self, candidate: Candidate) -> bool:
        return bool(candidate.foreseen_gain) and self.expected(candidate, True) > _gain(CLEAR_LOSS)


def _kind(candidate: Candidate) -> Hashable:
    problem, best = candidate.call.problem, candidate.best
    return problem.operation, problem.direction, best.solver if best else None, candidate.is_ours


def _gain(ratio: float) -> float:
    """`ratio` is the serving side's time over the other's. A narrow win counts a little, as a sign that
    similar problems may lose."""
    return min(max(MIN_GAIN, ratio - NARROW_WIN), MAX_GAIN)
