"""Time fp8 and int8 layers, with a scale and 8-bit results, beside the same layers in 16 bits.

Usage: python scripts/benchmarks/quantised.py [--trials N] [--db work.db] [--records winners.jsonl]

The layers are the forward ones of resnet50-nhwc and unet with at least 128 channels in and out. Each is
timed with the config that a call gets, and again after a search. The 16-bit layers run their records.
"""

import argparse
import contextlib
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import tuner
from perfdb import Database, exchange
from tuner.devices import callers_ordinal
from tuner.reports.benchmark import run_benchmark
from tuner.tuning.search.request import Effort
from tuner.tuning.sweep import sweep
from tuner.tuning.sweep.local import LocalWorkers
from tuner.workloads import read_workload

SUITES = ("resnet50-nhwc", "unet")
DTYPES = ("fp8", "int8")
LEAST_CHANNELS = 128


def wide_layers(suites: Sequence[str]) -> list[tuner.Problem]:
    forward = (each for each in read_workload(list(suites)).problems if each.direction == "fwd")
    return [each for each in forward if each.channels_last and min(each.c, each.k) >= LEAST_CHANNELS]


def quantised(layer: tuner.Problem, dtype: str) -> tuner.Problem:
    return replace(layer, dtype=dtype, scale=True, out_dtype=dtype)


def times_us(problems: Sequence[tuner.Problem], ordinal: int | None) -> dict[tuner.Problem, float]:
    """A layer that fails ends the run, as no figure would then be whole."""
    rows = list(run_benchmark(problems, ordinal, repeats=1, with_torch=False))
    if failures := [f"{row['name']}: {row['detail']}" for row in rows if not row["correct"]]:
        sys.exit("\n".join(failures))
    return {problem: row["time_us"] for problem, row in zip(problems, rows, strict=True)}


def print_speedups(
    title: str, layers: Sequence[tuner.Problem], measured_us: dict[tuner.Problem, float]
) -> None:
    print(f"{title:64}{'16-bit':>8}", *(f"{dtype:>14}" for dtype in DTYPES))
    for layer in layers:
        narrow_us = (measured_us[quantised(layer, dtype)] for dtype in DTYPES)
        cells = (f"{us:8.1f} {measured_us[layer] / us:4.2f}x" for us in narrow_us)
        print(f"{layer.key.split('-', 2)[2].split('-d')[0]:64}{measured_us[layer]:8.1f}", *cells)
    for dtype in DTYPES:
        speedups = [measured_us[layer] / measured_us[quantised(layer, dtype)] for layer in layers]
        print(
            f"{dtype}: geomean {statistics.geometric_mean(speedups):.2f}x, worst {min(speedups):.2f}x",
            flush=True,
        )


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=SUITES, help="other layers")
    parser.add_argument("--trials", type=int, default=24, help="for each layer; 0 skips the search")
    parser.add_argument(
        "--deadline", type=float, default=math.inf, help="stop searching after so many seconds"
    )
    parser.add_argument("--db", type=Path, help="keep every trial here. The same command resumes")
    parser.add_argument("--records", type=Path, help="write the winners here, as the shipped records are")
    arguments = parser.parse_args(words)
    stop_s, ordinal = time.monotonic() + arguments.deadline, callers_ordinal()
    layers = wide_layers(arguments.workloads)
    narrow = [quantised(layer, dtype) for layer in layers for dtype in DTYPES]
    with tempfile.TemporaryDirectory() as folder, tuner.options(db=arguments.db or Path(folder, "work.db")):
        database = Database(tuner.settings.current().db)
        database.prepare()
        measured_us = times_us(layers + narrow, ordinal)
        print_speedups("before the search (us)", layers, measured_us)
        if not arguments.trials:
            return 0
        searched, failed = 0, 0
        with contextlib.closing(
            sweep(narrow, Effort(trials=arguments.trials), LocalWorkers([ordinal]))
        ) as tunings:
            for tuning in tunings:
                searched += 1
                if tuning.failed_trials or tuning.status == "failed":
                    failed += 1
                    print(f"{tuning.problem}: {tuning.reason or tuning.failed_trials}", flush=True)
                if time.monotonic() > stop_s:
                    break
        if arguments.records:
            lines = exchange.export_lines(database, records_only=True)
            arguments.records.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        title = f"after searching {searched} of {len(narrow)} (us)"
        print_speedups(title, layers, times_us(layers + narrow, ordinal))
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
