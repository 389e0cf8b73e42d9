"""Time cold lookups, and measure the memory of merge and export, at 100,000 and a million trials.

One merge runs beside `db-only` lookups in the file that it writes.

Usage: python scripts/benchmarks/database.py
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import tuner
from perfdb import Database, Entry, Search, Trial, UserRecords, best_records

DEVICE = "NVIDIA H100 80GB HBM3"
SIZES = (100_000, 1_000_000)
TRIALS_PER_PROBLEM = 100
SOLVERS = {f"solver-{number}": 1 for number in range(5)}
LOOKUPS = 500
LOOKUP_LIMIT_US, GROWTH_LIMIT, MEMORY_LIMIT_MB = 1000, 2, 500


def key(number: int) -> str:
    return f"fwd-fp16-NHWC-n{number + 1}-c64-k64-g1-i56x56-f3x3-p1x1-s1x1-d1x1"


def searched(number: int, rng: random.Random) -> Entry:
    trials = tuple(
        Trial(
            solver=list(SOLVERS)[ordinal % len(SOLVERS)],
            solver_version=1,
            config={"tile_m": 128, "tile_n": 64, "tile_k": 64, "stages": 4, "warps": 8, "split_k": ordinal},
            outcome="ok",
            time_us=rng.uniform(10, 100),
            error=rng.uniform(0, 1e-3),
            ordinal=ordinal,
            toolchain="NVRTC 13.0, driver 13.0",
        )
        for ordinal in range(TRIALS_PER_PROBLEM)
    )
    records = best_records(trial.as_record() for trial in trials)
    return Entry(DEVICE, key(number), records, (Search(solvers=SOLVERS, complete=True),), trials)


def fill(path: Path, trials: int) -> None:
    rng = random.Random(0)
    with Database(path).writing() as transaction:
        for number in range(trials // TRIALS_PER_PROBLEM):
            transaction.put(searched(number, rng))


def cold_lookup_us(path: Path, number: int) -> float:
    """For a problem that has not been asked for before."""
    start = time.perf_counter()
    entry = UserRecords(path).lookup(DEVICE, key(number))
    elapsed_us = (time.perf_counter() - start) * 1e6
    assert len(entry.records) == len(SOLVERS)
    return elapsed_us


def peak_mb(label: str, *arguments: str | Path) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "tuner", "db", *map(str, arguments)]
    process = subprocess.Popen(command, cwd=sys.path[0], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{label} failed"
    cpu_s, wall_s = usage.ru_utime + usage.ru_stime, time.perf_counter() - start
    print(f"{label}: {usage.ru_maxrss / 1e3:.0f} MB, {cpu_s:.0f} s of CPU, {wall_s:.0f} s in all", flush=True)
    return usage.ru_maxrss / 1e3


def merge_beside_lookups(source: Path, target: Path) -> tuple[float, int]:
    """The merge's peak memory, and how many lookups failed meanwhile."""
    problem, waits_s, failures = "fwd-fp32-NCHW-n2-c3-k4-g1-i6x6-f3x3-p0x0-s1x1-d1x1", [], 0
    with tuner.options(db=target, find_mode="db-only"), ThreadPoolExecutor() as pool:
        tuner.tune(problem, trials=2, device="cpu")
        merge = pool.submit(peak_mb, "merge of the database", "merge", source, "--db", target)
        while not merge.done():
            start = time.perf_counter()
            try:
                tuner.find(problem, "cpu")
            except tuner.NotTunedError:
                failures += 1
            waits_s.append(time.perf_counter() - start)
            time.sleep(0.02)
    print(f"db-only meanwhile: {failures} of {len(waits_s):,} failed, the slowest took {max(waits_s):.2f} s")
    return merge.result(), failures


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = {size: folder / f"{size}.db" for size in SIZES}
        for size, path in paths.items():
            fill(path, size)
        numbers = [random.Random(1).sample(range(size // TRIALS_PER_PROBLEM), LOOKUPS) for size in SIZES]
        # The two sizes take turns, so that a busy moment slows both.
        rounds = [list(map(cold_lookup_us, paths.values(), pair)) for pair in zip(*numbers, strict=True)]
        small_us, large_us = map(statistics.median, zip(*rounds, strict=True))
        for (size, path), time_us in zip(paths.items(), (small_us, large_us), strict=True):
            print(f"{size:,} trials, {path.stat().st_size / 1e6:.0f} MB: median lookup {time_us:.0f} us")
        large, text = paths[SIZES[-1]], folder / "export.jsonl"
        merge_mb, failures = merge_beside_lookups(large, paths[SIZES[0]])
        memory_mb = max(
            peak_mb("export", "export", "--db", large, "-o", text),
            peak_mb("merge of the export", "merge", text, "--db", folder / "from-text.db"),
            merge_mb,
        )
    passed = (
        large_us < min(LOOKUP_LIMIT_US, GROWTH_LIMIT * small_us)
        and memory_mb < MEMORY_LIMIT_MB
        and not failures
    )
    print("within the targets" if passed else "outside the targets")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
