#!/usr/bin/env python3
"""Draw layers that have no shipped record from workloads, and print them as a suite for versus_cudnn.py.

    python scripts/benchmarks/draw_layers.py WORKLOAD... > drawn.jsonl

The same workloads, seed and records give the same draw.
"""

import argparse
import json
import sys
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[2]))

from scripts.benchmarks.versus_cudnn import DTYPES, floor_us, parse
from solvers import Problem
from solvers.device import named_device
from tuner.select.records import SHIPPED
from tuner.workloads import read_workload
from tuner.workloads.rows import problem_row

SEED, LAYERS = 0, 150
MAX_FLOOR_US = 1000  # longer layers would only make the benchmark slow


def as_line(problem: Problem) -> str:
    return json.dumps(problem_row(problem, 1))


def drawn(workloads: list[str], count: int, seed: int) -> list[Problem]:
    shipped = set(SHIPPED.keys(named_device("h100").name))
    pool = [
        problem
        for problem in sorted(read_workload(workloads).problems, key=lambda problem: problem.key)
        if problem.operation == "conv"
        and problem.dtype in DTYPES
        and not problem.has_epilogue
        and floor_us(parse(as_line(problem))) < MAX_FLOOR_US
    ]
    # Shuffling comes first, so that a new record only replaces its own layer in the draw.
    Random(seed).shuffle(pool)
    return [problem for problem in pool if problem.key not in shipped][:count]


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", metavar="WORKLOAD")
    parser.add_argument("--count", type=int, default=LAYERS)
    parser.add_argument("--seed", type=int, default=SEED)
    arguments = parser.parse_args(words)
    problems = drawn(arguments.workloads, arguments.count, arguments.seed)
    if len(problems) < arguments.count:
        parser.error(f"those workloads have only {len(problems)} such layers, not {arguments.count}")
    print(*map(as_line, problems), sep="\n")


if __name__ == "__main__":
    main()
