"""Searches that a program starts: by `tuner.tune`, or by a call in a find mode that times."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from perfdb import Record
from solvers.device import Device
from solvers.problem import Problem, as_problem
from tuner.devices import callers_ordinal, ordinals_named
from tuner.forks import fork_safe_lock
from tuner.select import records
from tuner.tuning.measure.supervisor import CannotMeasureError, borrowed_worker
from tuner.tuning.search.job import DEFAULT_TRIALS
from tuner.tuning.search.request import Effort, Request, Tuning, pickled_sampler
from tuner.tuning.sweep import sweep
from tuner.tuning.sweep.local import LocalWorkers

if TYPE_CHECKING:
    import optuna

HYBRID_TRIALS = 8
_one_at_a_time = fork_safe_lock()  # searches side by side would disturb each other's times


def tune(
    problems: Iterable[Problem | str] | Problem | str,
    *,
    trials: int = DEFAULT_TRIALS,
    time_limit: float | None = None,
    retune: bool = False,
    device: str | int | None = None,
    torch: bool | None = None,
    sampler: "optuna.samplers.BaseSampler | str | None" = None,
) -> list[Tuning]:
    """Search each problem that the database does not cover yet, and store the winners.

    Both limits are per problem. `device` is "cpu", or a GPU's number or name: by default the caller's
    current GPU, or else the CPU. `torch` also times PyTorch's own kernel: by default on a GPU, where
    it is installed. Each problem gets its own copy of `sampler`, and one entry in the answer.
    """
    listed = problems if isinstance(problems, Iterable) and not isinstance(problems, str) else [problems]
    parsed = [as_problem(given, "each of the problems") for given in listed]
    ordinals = [callers_ordinal()] if device is None else ordinals_named(str(device))[:1]
    pickled = pickled_sampler(sampler)
    effort = Effort(trials=trials, time_limit_s=time_limit, retune=retune, with_torch=torch, sampler=pickled)
    with _one_at_a_time:
        done = {tuning.problem: tuning for tuning in sweep(parsed, effort, LocalWorkers(ordinals))}
    return [done[problem] for problem in parsed]


def tune_for_call(problem: Problem, device: Device, ordinal: int | None, mode: str) -> list[Record]:
    """What the find mode's search finds, best first. A database that cannot be used only costs a warning."""
    trials = HYBRID_TRIALS if mode == "hybrid" else DEFAULT_TRIALS
    # A call waits for this, so PyTorch is only timed for a program that could run its kernel.
    with_torch = None if "tuner.torch" in sys.modules else False
    request = Request(problem, device, Effort(trials=trials, with_torch=with_torch))
    if request.refusal:
        raise RuntimeError(f"cannot tune {problem}: {request.refusal}")
    store = records.user_records(request.settings)
    with _one_at_a_time, borrowed_worker(ordinal, request.settings.cache_dir) as worker:
        stored = store.lookup(device.name, problem.key, trials=True)
        (job,) = worker.run([request.job(stored, store, one_per_solver=mode == "normal")])
    entry = request.entry_of(job)
    store.store(entry)
    if not entry.records:
        kind = CannotMeasureError if job.failure else RuntimeError
        raise kind(f"cannot tune {problem}: {request.outcome(entry, job).reason}")
    return request.usable(entry)
