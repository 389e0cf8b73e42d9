"""Tune the built-in suites, networks, model families and a spread of layers, and write the shipped records.

Usage: python scripts/records/rebuild_records.py --db work.db [--deadline SECONDS]

The same command resumes: from the working database, or without one, from the records already written.
With --afresh, a new working database starts empty, so that every time is measured again.
"""

import argparse
import contextlib
import itertools
import json
import math
import sys
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import torch

import tuner
from perfdb import Database, exchange
from perfdb.runtime import SHIPPED_FOLDER
from scripts.benchmarks.quantised import DTYPES, quantised, wide_layers
from scripts.records import networks
from scripts.records.families import FAMILIES
from scripts.records.spread import spread
from solvers.device import NAMED_DEVICES
from tuner.cli.output import write_whole
from tuner.devices import callers_ordinal, device_at
from tuner.tuning.search.job import DEFAULT_TRIALS
from tuner.tuning.search.request import Effort, Tuning
from tuner.tuning.sweep import sweep
from tuner.tuning.sweep.local import LocalWorkers
from tuner.workloads import read_workload, suite_names

SPREAD_PROBLEMS = 600
OTHER_HALF = {"fp16": "bf16", "bf16": "fp16"}  # 16-bit convolutions, but made-up ones, are tuned in both


def suite_problems(names: list[str]) -> Iterator[tuner.Problem]:
    """As they stand, with TF32, in 8 bits if wide, and ResNet-50's forward layers with a whole epilogue."""
    for name in names:
        for problem in read_workload([name]).problems:
            yield problem
            yield replace(problem, tf32=True)
            if name.startswith("resnet50-n") and problem.direction == "fwd":
                yield replace(problem, bias=True, residual=True, activation="relu")
        yield from (quantised(layer, dtype) for layer in wide_layers([name]) for dtype in DTYPES)


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--db", type=Path, required=True, help="the working database, with every trial")
    parser.add_argument("--output", type=Path, help="default: this device's file among the shipped records")
    parser.add_argument("--suites", nargs="*", default=[name for name in suite_names() if name != "demo"])
    networks.add_arguments(parser)
    parser.add_argument("--families", nargs="*", default=list(FAMILIES), choices=FAMILIES)
    parser.add_argument("--afresh", action="store_true", help="do not start from the written records")
    parser.add_argument("--spread", type=int, default=SPREAD_PROBLEMS, help="how many made-up layers")
    parser.add_argument("--trials", type=int, default=DEFAULT_TRIALS, help="made-up layers get half")
    parser.add_argument("--without-torch", action="store_true", help="do not time PyTorch's kernels")
    parser.add_argument("--deadline", type=float, default=math.inf, help="stop after this many seconds")
    arguments = parser.parse_args(words)
    stop_s, ordinal = time.monotonic() + arguments.deadline, callers_ordinal()
    device = device_at(ordinal)
    short_name = next((name for name, named in NAMED_DEVICES.items() if named == device), device.name)
    shipped = SHIPPED_FOLDER / f"{short_name.lower().replace(' ', '-')}.jsonl"
    output, database = arguments.output or shipped, Database(arguments.db)
    if not arguments.db.exists() and not arguments.afresh:
        exchange.merge(database, [path for path in {shipped, output} if path.exists()])

    wanted = dict.fromkeys(suite_problems(arguments.suites))
    for name in arguments.networks:
        wanted |= dict.fromkeys(networks.problems(name, arguments))
    torch.cuda.empty_cache()
    wanted |= dict.fromkeys(problem for name in arguments.families for problem in FAMILIES[name]())
    halves = [problem for problem in wanted if problem.operation == "conv" and problem.dtype in OTHER_HALF]
    wanted |= dict.fromkeys(replace(problem, dtype=OTHER_HALF[problem.dtype]) for problem in halves)
    made_up = [
        layer for layer in dict.fromkeys(itertools.islice(spread(), arguments.spread)) if layer not in wanted
    ]

    def all_tunings() -> Generator[Tuning, None, None]:
        workers = LocalWorkers([ordinal])
        yield from sweep(
            wanted, Effort(trials=arguments.trials, with_torch=not arguments.without_torch), workers
        )
        yield from sweep(made_up, Effort(trials=max(1, arguments.trials // 2), with_torch=False), workers)

    done, total = 0, len(wanted) + len(made_up)
    try:
        with tuner.options(db=arguments.db), contextlib.closing(all_tunings()) as tunings:
            for tuning in tunings:
                fields = dict(vars(tuning))
                print(json.dumps({"key": fields.pop("problem").key, **fields}), flush=True)
                done += tuning.status != "failed"
                if time.monotonic() > stop_s:
                    break
    finally:
        write_whole(output, exchange.export_lines(database, device.name, records_only=True))
    print(f"{output}: {done} of {total} problems are tuned", file=sys.stderr)
    return int(done < total)


if __name__ == "__main__":
    sys.exit(main())
