"""Jobs whose work is known before they start, unlike a search's."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from perfdb import Trial
from tuner.tuning.measure.job import Candidate, Job, Steps

if TYPE_CHECKING:  # only a worker needs it
    from tuner.tuning.measure.bench import Bench


@dataclass(kw_only=True, eq=False)
class ListJob(Job):
    """Tries given candidates. Unless `thorough`, they are only timed as a search first times them."""

    candidates: list[Candidate]
    thorough: bool = True

    def steps(self, bench: "Bench") -> Steps:
        for candidate in self.candidates:
            bench.compiling(candidate)
        for candidate in self.candidates:
            if candidate.identity not in self.trials:
                while awaited := bench.compiling(candidate):
                    yield awaited
                if bench.trial(candidate).time_us and self.thorough:
                    bench.race([candidate])

    def in_order(self) -> list[Trial]:
        """A trial for every candidate, even where the problem itself could not be set up."""
        detail = self.failure or ""
        outcome = "out-of-memory" if detail.startswith("MemoryError") else "fault"
        return [
            self.trials.get(each.identity) or each.trial(outcome, detail=detail) for each in self.candidates
        ]


@dataclass(kw_only=True, eq=False)
class TorchJob(Job):
    def steps(self, bench: "Bench") -> Steps:
        yield from ()
        return bench.torch_us()
