"""Checks and times candidates in a worker process that can be killed."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING

from perfdb import Trial
from solvers.problem import Problem
from solvers.solver import Config, Solver
from tuner import settings
from tuner.tuning.measure.job import Candidate, Job, Steps, pytorch_runs
from tuner.tuning.measure.supervisor import borrowed_worker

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
            self.trials.get(candidate.identity) or candidate.trial(outcome, detail=detail)
            for candidate in self.candidates
        ]


@dataclass(kw_only=True, eq=False)
class TorchJob(Job):
    def steps(self, bench: "Bench") -> Steps:
        yield from ()
        return bench.torch_us()


def measure(
    requests: Iterable[tuple[Problem, Solver, Config]], ordinal: int | None, *, timed: bool = True
) -> Iterator[Trial]:
    """One trial for each request, in order, on a GPU or (None) on the CPU. Nothing is stored.

    Later requests compile while earlier ones run, and neighbours with one problem share its reference.
    """
    jobs = [
        ListJob(problem=problem, candidates=[Candidate(*request[1:]) for request in run], timed=timed)
        for problem, run in itertools.groupby(requests, key=lambda request: request[0])
    ]
    with borrowed_worker(ordinal, settings.current().cache_dir) as worker:
        for _ in worker.run(jobs):
            pass
    return iter([trial for job in jobs for trial in job.in_order()])


def time_torch(problem: Problem, ordinal: int | None) -> float | None:
    """PyTorch's own time in microseconds, or None if it is missing or cannot run this problem."""
    if not (pytorch_runs(problem) and find_spec("torch")):
        return None
    with borrowed_worker(ordinal, settings.current().cache_dir) as worker:
        (job,) = worker.run([TorchJob(problem=problem)])
    return job.result
