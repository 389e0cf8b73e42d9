#!/usr/bin/env python3
"""How close the search comes to the best config.

    search_quality.py record [WORKLOAD...]   time every config on the GPU, and save the times
    search_quality.py replay                 search the saved times on the CPU, and print the regret

Regret is the time of the best config tried over the best time recorded, less one.
"""

import argparse
import gzip
import json
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[2]))

import numpy as np
import optuna

from solvers import registry
from solvers.cuda.driver import probe_device
from solvers.device import named_device
from solvers.problem import Problem
from tuner import settings
from tuner.tuning.measure import ListJob
from tuner.tuning.measure.job import Candidate, Identity
from tuner.tuning.measure.supervisor import borrowed_worker
from tuner.tuning.search.explorer import HOPELESS_COST_RATIO, Explorer
from tuner.tuning.search.job import FIRST_UNHURRIED_TRIALS
from tuner.tuning.search.space import Space
from tuner.workloads import read_workload

TIMINGS = Path(__file__).with_name("search_timings.json.gz")
PROBLEMS = """
fwd-fp16-NHWC-n32-c128-k128-g1-i28x28-f3x3-p1x1-s1x1-d1x1
fwd-fp16-NHWC-n32-c768-k192-g1-i17x17-f1x1-p0x0-s1x1-d1x1
fwd-fp16-NHWC-n1-c384-k384-g1-i13x13-f3x3-p1x1-s1x1-d1x1
fwd-fp16-NHWC-n2-c640-k320-g1-i32x32-f1x1-p0x0-s1x1-d1x1
fwd-fp16-NHWC-n16-c96-k192-g1-i48x48-f3x3-p1x1-s2x2-d1x1
bwd-data-fp16-NHWC-n32-c256-k256-g1-i20x20-f3x3-p1x1-s1x1-d1x1
bwd-data-fp16-NHWC-n16-c128-k256-g1-i40x40-f3x3-p1x1-s2x2-d1x1
bwd-weights-fp16-NHWC-n32-c256-k256-g1-i14x14-f3x3-p1x1-s1x1-d1x1
bwd-weights-fp16-NHWC-n32-c128-k384-g1-i28x28-f1x1-p0x0-s1x1-d1x1
fwd-fp32-NCDHW-n2-c192-k96-g1-i8x28x28-f1x1x1-p0x0x0-s1x1x1-d1x1x1
fwd-fp16-NCHW-n32-c144-k144-g144-i56x56-f3x3-p1x1-s1x1-d1x1
fwd-fp16-NHWC-n32-c192-k192-g192-i28x28-f7x7-p3x3-s1x1-d1x1
""".split()  # noqa: SIM905
SAMPLED_CONFIGS = 12  # of every solver. Only one that then comes close is timed in full
CLOSE_RATIO = 1.15
RETIMED_CONFIGS = 16  # the fastest get three timings, lest the best time be a lucky one
BUDGETS = (8, 16, 32, 48)
NOISE = 0.01  # added to each replayed time
SEEDS = 5

Times = dict[Identity, float]


def record(problems: list[Problem], path: Path) -> None:
    device, start_s = probe_device(0), time.monotonic()
    samples: dict[Problem, dict[Identity, list[float]]] = {problem: {} for problem in problems}
    offers: dict[Problem, list[list[Candidate]]] = {}
    for problem in problems:
        solvers = registry.applicable(problem, device, settings.current().only_solver)
        # Without a context, cuBLASLt cannot be asked for its algorithms: its default stands for them.
        ranked = {each: each.ranked(problem, device, each.configs(problem, device)) for each in solvers}
        costs_us = {each: each.cost_us(problem, device, configs[0]) for each, configs in ranked.items()}
        hopeful = [each for each in solvers if costs_us[each] <= HOPELESS_COST_RATIO * min(costs_us.values())]
        offers[problem] = [[Candidate(each, config) for config in ranked[each]] for each in hopeful]

    def time_us(problem: Problem, candidate: Candidate) -> float:
        return statistics.median(samples[problem].get(candidate.identity, [math.inf]))

    def sampled(problem: Problem) -> list[Candidate]:
        return [each for offer in offers[problem] for each in offer[:SAMPLED_CONFIGS]]

    def rest(problem: Problem) -> list[Candidate]:
        bests_us = [min(time_us(problem, each) for each in offer) for offer in offers[problem]]
        close = (
            o for o, us in zip(offers[problem], bests_us, strict=True) if us <= CLOSE_RATIO * min(bests_us)
        )
        return [each for offer in close for each in offer[SAMPLED_CONFIGS:]]

    def fastest(problem: Problem) -> list[Candidate]:
        every = [each for offer in offers[problem] for each in offer if time_us(problem, each) < math.inf]
        return sorted(every, key=lambda each: time_us(problem, each))[:RETIMED_CONFIGS]

    with borrowed_worker(0, settings.current().cache_dir) as worker:
        for choose in (sampled, rest, fastest, fastest):
            jobs = [ListJob(problem=each, candidates=choose(each), thorough=False) for each in problems]
            for job in worker.run(jobs):
                for trial in job.in_order():
                    samples[job.problem].setdefault(trial.identity, []).append(trial.time_us or math.inf)
                    if trial.outcome != "ok":
                        print(job.problem, trial, file=sys.stderr)
            count = sum(len(job.candidates) for job in jobs)
            print(
                f"{choose.__name__}: {count} timings, {time.monotonic() - start_s:.1f} s so far", flush=True
            )

    def table(problem: Problem, offer: list[Candidate]) -> dict[str, Any]:
        solver, timed = offer[0].solver, [each for each in offer if each.identity in samples[problem]]
        return {
            "solver": solver.name,
            "parameters": list(solver.parameters),
            "points": [[each.config[name] for name in solver.parameters] for each in timed],
            "times_us": [round(time_us(problem, each), 2) for each in timed],
        }

    tables = {problem.key: [table(problem, offer) for offer in offers[problem]] for problem in problems}
    path.write_bytes(gzip.compress(json.dumps({"device": device.name, "problems": tables}).encode(), mtime=0))


def load(path: Path) -> Iterator[tuple[str, list[Space], Times]]:
    """The recorded configs that are still valid, ranked by today's costs."""
    recording = json.loads(gzip.decompress(path.read_bytes()))
    for key, tables in recording["problems"].items():
        place, spaces, times_us = (Problem.from_key(key), named_device(recording["device"])), [], {}
        for table in tables:
            solver, configs = registry.all_solvers()[table["solver"]], []
            for point, time_us in zip(table["points"], table["times_us"], strict=True):
                config = {**solver.defaults, **dict(zip(table["parameters"], point, strict=True))}
                if solver.accepts(*place, config):
                    configs.append(config)
                    times_us[Candidate(solver, config).identity] = time_us
            if ranked := solver.ranked(*place, configs):
                spaces.append(Space(solver, ranked, np.array([solver.cost_us(*place, c) for c in ranked])))
        yield key, spaces, times_us


def by_ranking(spaces: list[Space], measure: Callable[[Candidate], float], seed: int) -> None:
    pairs = [
        (cost, Candidate(s.solver, c)) for s in spaces for c, cost in zip(s.configs, s.costs_us, strict=True)
    ]
    for _, candidate in sorted(pairs, key=lambda pair: pair[0])[: BUDGETS[-1]]:
        measure(candidate)


def by_search(
    spaces: list[Space], measure: Callable[[Candidate], float], seed: int, sampler: Any = None
) -> None:
    """As `tune` does with its kernels compiled and no neighbours: later proposals lag by one trial."""
    explorer = Explorer(spaces, [], [], lambda candidate: True, sampler and sampler(seed=seed))
    upcoming = None
    for count in range(BUDGETS[-1]):
        if not (candidate := upcoming or explorer.propose()):
            return
        upcoming = explorer.propose() if count >= FIRST_UNHURRIED_TRIALS else None
        time_us = measure(candidate)
        explorer.tell(
            candidate,
            candidate.trial("ok", time_us=time_us) if time_us < math.inf else candidate.trial("wrong"),
        )


def regrets(strategy: Callable[..., None], spaces: list[Space], times_us: Times, seed: int) -> list[float]:
    """At each budget, in percent."""
    noise, tried_us = random.Random(seed), []

    def measure(candidate: Candidate) -> float:
        tried_us.append(times_us[candidate.identity])
        return tried_us[-1] * noise.lognormvariate(0, NOISE)

    strategy(spaces, measure, seed)
    return [100 * (min(tried_us[:budget]) / min(times_us.values()) - 1) for budget in BUDGETS]


def replay(path: Path, samplers: list[str]) -> None:
    strategies: dict[str, Callable[..., None]] = {"default": by_search, "ranking": by_ranking}
    for name in samplers:
        strategies[name] = partial(by_search, sampler=getattr(optuna.samplers, f"{name}Sampler"))
    means: dict[str, list[np.ndarray]] = {name: [] for name in strategies}
    print(f"{'regret % after 32 trials':<72}{'configs':>8}", *(f"{name:>8}" for name in strategies))
    for key, spaces, times_us in load(path):
        for name, strategy in strategies.items():
            means[name].append(
                np.mean([regrets(strategy, spaces, times_us, seed) for seed in range(SEEDS)], 0)
            )
        print(
            f"{key:<72}{len(times_us):>8}",
            *(f"{rows[-1][BUDGETS.index(32)]:8.1f}" for rows in means.values()),
        )
    for column, budget in enumerate(BUDGETS):
        print(
            f"{f'mean after {budget} trials':<80}",
            *(f"{np.mean(rows, 0)[column]:8.1f}" for rows in means.values()),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=("record", "replay"))
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", default=PROBLEMS)
    parser.add_argument("--timings", type=Path, default=TIMINGS, help="the file of recorded times")
    parser.add_argument("--samplers", nargs="*", default=["TPE", "Random"], help="Optuna's, such as QMC")
    arguments = parser.parse_args()
    if arguments.action == "record":
        record(read_workload(arguments.workloads).problems, arguments.timings)
    elif not arguments.timings.exists():
        parser.error(f"{arguments.timings} does not exist: run `record` on a GPU first")
    else:
        replay(arguments.timings, arguments.samplers)


if __name__ == "__main__":
    main()
