"""What the report shows, boiled down from a database's entries or a benchmark's rows."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from perfdb import Entry
from solvers.problem import Problem, problem_named
from tuner.reports.rows import BenchRow, total_of

MAX_LISTED_FAILURES = 200
DEFAULT = "the untuned choice"


@dataclass(frozen=True)
class Layer:
    name: str
    problem: Problem | None
    solver: str | None
    time_us: float
    speedups: Mapping[str, float]  # by what it is compared with


@dataclass
class Digest:
    """One section of the report."""

    source: str
    device: str | None
    layers: list[Layer] = field(default_factory=list)
    # For each search: the best time after each trial, over the best of them all.
    progress: list[list[float]] = field(default_factory=list)
    total: str | None = None  # the time of a workload with counts
    trials: int = 0
    rejected: Counter[tuple[str, str]] = field(default_factory=Counter)  # trials by solver and outcome
    rejected_examples: list[dict[str, str]] = field(default_factory=list)
    unserved: list[tuple[str, str]] = field(default_factory=list)  # names without a result, and why

    @property
    def baselines(self) -> list[str]:
        """What the layers can be compared with, PyTorch first."""
        present = {baseline for layer in self.layers for baseline in layer.speedups}
        return sorted(present, key=lambda baseline: baseline == DEFAULT)

    def add(self, entry: Entry, versions: Mapping[str, int]) -> None:
        trials = [trial for trial in entry.trials if versions.get(trial.solver) == trial.solver_version]
        self.trials += len(trials)
        for trial in trials:
            if trial.outcome != "ok":
                self.rejected[trial.solver, trial.outcome] += 1
                if len(self.rejected_examples) < MAX_LISTED_FAILURES:
                    config = " ".join(f"{name}={value}" for name, value in trial.config.items())
                    where = {"layer": entry.key, "solver": trial.solver, "config": config}
                    self.rejected_examples.append(where | {"outcome": trial.outcome, "why": trial.detail})
        times_us = (
            trial.time_us if trial.outcome == "ok" and trial.time_us else math.inf for trial in trials
        )
        best_us = list(itertools.accumulate(times_us, min))
        if best_us and best_us[-1] < math.inf:
            self.progress.append([time_us / best_us[-1] for time_us in best_us])
        if best := entry.winner(versions):
            problem, torch_us = problem_named(entry.key), getattr(best, "torch_us", None) or entry.torch_us
            rivals_us = {"PyTorch": torch_us, DEFAULT: entry.default_us}
            speedups = {name: time_us / best.time_us for name, time_us in rivals_us.items() if time_us}
            self.layers.append(Layer(entry.key, problem, best.solver, best.time_us, speedups))
        elif entry.ranked_records:
            self.unserved.append((entry.key, "its records are outdated, or from unknown solvers"))
        elif entry.trials:
            self.unserved.append((entry.key, "no candidate passed"))


def digest_entries(
    entries: Iterable[Entry], versions: Mapping[str, int], source: str = "Tuning"
) -> list[Digest]:
    """One for each device, the one with the most layers first."""
    digests: dict[str, Digest] = {}
    for entry in entries:
        digests.setdefault(entry.device, Digest(source, entry.device)).add(entry, versions)
    return sorted(digests.values(), key=lambda digest: -len(digest.layers))


def digest_rows(rows: Sequence[BenchRow]) -> list[Digest]:
    """One for each device."""
    digests: dict[str | None, Digest] = {}
    for row in rows:
        digest = digests.setdefault(row.device, Digest("Benchmark", row.device))
        if row.failure:
            digest.unserved.append((row.name, row.failure))
        elif row.time_us:
            speedups = {"PyTorch": row.speedup} if row.speedup else {}
            digest.layers.append(Layer(row.name, problem_named(row.name), row.solver, row.time_us, speedups))
    for device in {row.device for row in rows if row.count}:
        digests[device].total = total_of(row for row in rows if row.device == device)
    return list(digests.values())
