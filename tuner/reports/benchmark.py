"""Checks and times what calls would run."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from perfdb import Trial
from solvers.problem import Problem
from solvers.registry import all_solvers
from tuner.devices import device_at
from tuner.runtime.find import find
from tuner.select.choice import Solution
from tuner.tuning.measure import measure, time_torch

MAX_OUTLIER_RATIO = 4


def _repeated_trials(
    choices: Sequence[Solution], ordinal: int | None, repeats: int
) -> dict[Problem, list[Trial]]:
    """Whole passes, each on new buffers, so that a problem's repeats meet different moments and addresses."""
    trials: dict[Problem, list[Trial]] = {choice.problem: [] for choice in choices}
    for _ in range(repeats):
        requests = [(choice.problem, all_solvers()[choice.solver], choice.config) for choice in choices]
        for choice, trial in zip(choices, measure(requests, ordinal), strict=True):
            trials[choice.problem].append(trial)
        choices = [choice for choice in choices if trials[choice.problem][-1].outcome == "ok"]
    return trials


def _noise(times_us: Sequence[float], median_us: float) -> float | None:
    """The furthest repeat's distance, capped so that one disturbed repeat cannot excuse any slowdown."""
    if len(times_us) < 2:
        return None
    *_, runner_up, furthest = sorted(abs(time_us / median_us - 1) for time_us in times_us)
    return min(furthest, MAX_OUTLIER_RATIO * runner_up)


def summarise(trials: Sequence[Trial]) -> dict[str, Any]:
    """One failure among the repeats fails the row."""
    if failed := next((trial for trial in trials if trial.outcome != "ok"), None):
        return {"error": failed.error, "detail": f"{failed.outcome}: {failed.detail}"}
    times_us = [trial.time_us for trial in trials if trial.time_us]
    time_us = statistics.median(times_us)
    error = max(trial.error or 0 for trial in trials)
    return {"time_us": time_us, "correct": True, "noise": _noise(times_us, time_us), "error": error}


def run_benchmark(
    problems: Sequence[Problem], ordinal: int | None, repeats: int, with_torch: bool
) -> Iterator[dict[str, Any]]:
    """A row of a benchmark file for each problem, also for one that cannot run."""
    device = device_at(ordinal)
    rows: dict[Problem, dict[str, Any]] = {}
    choices = []
    for problem in problems:
        row = rows[problem] = {"name": problem.key, "time_us": None, "correct": False, "device": device.name}
        row |= dict.fromkeys(("noise", "torch_us", "error", "solver", "config", "source", "detail"))
        try:
            choice = find(problem, device)[0]
        except (LookupError, RuntimeError, ValueError) as error:
            row["detail"] = str(error)
        else:
            row |= {"solver": choice.solver, "config": dict(choice.config), "source": choice.source}
            choices.append(choice)
    trials = _repeated_trials(choices, ordinal, repeats)
    for problem, row in rows.items():
        if problem in trials:
            row |= summarise(trials[problem])
        if with_torch and row["correct"]:
            row["torch_us"] = time_torch(problem, ordinal)
        yield row
