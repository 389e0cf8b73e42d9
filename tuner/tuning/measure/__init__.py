"""Checks and times candidates in a worker process that can be killed."""

import itertools
from collections.abc import Iterable, Iterator
from importlib.util import find_spec

from perfdb import Trial
from solvers.problem import Problem
from solvers.solver import Config, Solver
from tuner import settings
from tuner.tuning.measure.fixed_jobs import ListJob, TorchJob
from tuner.tuning.measure.job import Candidate
from tuner.tuning.measure.supervisor import borrowed_worker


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
    if not find_spec("torch"):
        return None
    with borrowed_worker(ordinal, settings.current().cache_dir) as worker:
        (job,) = worker.run([TorchJob(problem=problem)])
    return job.result
