"""What the databases say about one problem. Each answer is looked up when it is first asked for."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from solvers.caching import cached_property
from solvers.device import Device
from solvers.problem import Problem
from tuner.memo import Memo
from tuner.select import records
from tuner.select.choice import Solution, fastest_first
from tuner.select.predict import predict
from tuner.settings import Settings

# Calls come back for as long as the database is locked, and must not predict each time.
_predicted_while_locked: Memo[list[Solution]] = Memo(2048)


class Stored:
    def __init__(self, problem: Problem, device: Device, settings: Settings) -> None:
        self._place = problem, device, settings
        self._store = records.user_records(settings)
        self._unanswered = self._store.unanswered
        self.ships_for_architecture = records.ships_records_for(device)

    @property
    def is_locked(self) -> bool:
        """Whether a lookup has gone unanswered, because another process holds the user's database."""
        return self._store.unanswered != self._unanswered

    @property
    def has_record(self) -> bool:
        """Whether any is stored under this very key, usable or not. It is much quicker than `records`."""
        return records.has_own(*self._place)

    @cached_property
    def _known(self) -> records.Known:
        return records.known(*self._place)

    @cached_property
    def records(self) -> Sequence[Solution]:
        solutions = self._known.solutions
        # A job's times and a search's were taken in different ways, and are not compared.
        alike = [
            *takewhile(lambda other: (other.source == "job") == (solutions[0].source == "job"), solutions)
        ]
        return [*fastest_first(alike), *solutions[len(alike) :]]

    @property
    def has_lost_its_winner(self) -> bool:
        """Whether a far faster record than any of `records` is outdated, or cannot run this problem."""
        return self._known.has_lost_its_winner

    @property
    def are_records_own(self) -> bool:
        """Or else `records` are those of a plainer problem."""
        return self._known.is_own

    def is_unsafe(self, solution: Solution) -> bool:
        return solution.as_trial(None).identity in self._known.unsafe

    @property
    def predictions(self) -> Iterable[Solution]:
        solutions = predict(*self._place, self._known.unsafe)
        if not self.is_locked:
            return solutions
        kept = _predicted_while_locked.get(self._place) or list(solutions)
        _predicted_while_locked.remember(self._place, kept)
        return kept
