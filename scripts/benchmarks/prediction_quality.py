"""How much slower predicted choices are than tuned ones, with each network's own records left out.

Usage: python scripts/benchmarks/prediction_quality.py [--db work.db] [--sample N]

A layer is left out at every batch, layout and epilogue, also where a suite or another network has it.
Where the two choices differ, both are timed, one after the other.
"""

import argparse
import json
import random
import statistics
import sys
from collections.abc import Hashable, Iterable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import tuner
from perfdb.runtime import Timing
from scripts.records import networks
from solvers.ops.norm import Norm
from solvers.registry import all_solvers
from tuner import settings
from tuner.devices import callers_ordinal, device_at
from tuner.select import records
from tuner.select.neighbours import Store
from tuner.select.predict import predict
from tuner.tuning.measure import measure

TARGET_RATIO = 1.12


def layer_of(problem: tuner.Problem) -> Hashable:
    if isinstance(problem, Norm):
        return problem.kind, problem.c, problem.pixels
    return problem.c, problem.k, problem.groups, problem.input, problem.filter, problem.stride


class Without:
    """A store that hides some layers."""

    unanswered = 0

    def __init__(self, store: Store, problems: Iterable[tuner.Problem]) -> None:
        self._store, self._hidden = store, set(map(layer_of, problems))

    def _shows(self, key: str) -> bool:
        return layer_of(tuner.Problem.from_key(key)) not in self._hidden

    def devices(self) -> list[str]:
        return self._store.devices()

    def keys(self, device: str, prefix: str = "", limit: int | None = None) -> list[str]:
        return [*filter(self._shows, self._store.keys(device, prefix, limit))]

    def timings(self, device: str, key: str) -> list[Timing]:
        return self._store.timings(device, key) if self._shows(key) else []


def ratios(problems: list[tuner.Problem], sample: int | None) -> dict[tuner.Problem, float | None]:
    """Predicted time over tuned time for the problems that have a record. None if either failed."""
    ordinal, now = callers_ordinal(), settings.current()
    device = device_at(ordinal)
    stores = [Without(store, problems) for store in (records.user_records(now), records.SHIPPED)]
    tuned = [best for problem in problems for best in records.known(problem, device, now).solutions[:1]]
    tuned = random.Random(0).sample(tuned, min(sample or len(tuned), len(tuned)))
    pairs = [(next(predict(best.problem, device, now, stores=stores)), best) for best in tuned]
    differing = [
        (guess, best) for guess, best in pairs if (guess.solver, guess.config) != (best.solver, best.config)
    ]
    requests = [
        (each.problem, all_solvers()[each.solver], each.config) for pair in differing for each in pair
    ]
    times_us = (trial.time_us if trial.outcome == "ok" else None for trial in measure(requests, ordinal))
    found: dict[tuner.Problem, float | None] = {best.problem: 1.0 for best in tuned}
    for _, best in differing:
        guess_us, best_us = next(times_us), next(times_us)
        found[best.problem] = guess_us and best_us and guess_us / best_us
    return found


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--db", type=Path, help="records to use beside the shipped ones")
    parser.add_argument("--sample", type=int, help="problems drawn from each network; default: all")
    networks.add_arguments(parser)
    arguments, passed = parser.parse_args(words), True
    for name in arguments.networks:
        with tuner.options(db=arguments.db):
            found = ratios(list(dict.fromkeys(networks.problems(name, arguments))), arguments.sample)
        for problem, ratio in found.items():
            print(json.dumps({"network": name, "key": problem.key, "ratio": ratio}))
        timed = [ratio for ratio in found.values() if ratio]
        geomean = statistics.geometric_mean(timed) if timed else None
        summary = {
            "problems": len(found),
            "failed": len(found) - len(timed),
            "worst": max(timed, default=None),
        }
        print(json.dumps({"network": name, "geomean": geomean, **summary}), flush=True)
        passed &= bool(geomean and geomean <= TARGET_RATIO and not summary["failed"])
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
