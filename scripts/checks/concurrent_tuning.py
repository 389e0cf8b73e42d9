#!/usr/bin/env python3
"""Tunes into one database from many processes at once, then kills tuning at random moments.

Exits with 1 if a record was lost, a worker outlived its sweep, or `convtune db check` complains.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from perfdb import Database  # noqa: E402

CONVTUNE = (sys.executable, "-m", "tuner")
SHARED_PROBLEMS = 4  # every racing process tunes these, beside as many of its own


def key(number: int) -> str:
    return f"fwd-fp32-NCHW-n1-c{1 + number % 16}-k{1 + number // 16}-g1-i6x6-f3x3-p1x1-s1x1-d1x1"


def start(db: Path, keys: list[str]) -> subprocess.Popen[str]:
    command = [*CONVTUNE, "tune", *keys, "--db", str(db), "--device", "cpu", "--json"]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def missing(db: Path, lines: list[str]) -> list[str]:
    """The keys of printed results whose config is not a record."""
    rows = [json.loads(line) for line in lines]
    records = {entry.key: entry.records for entry in Database(db).entries(trials=False)}
    return [
        row["key"]
        for row in rows
        if (row["solver"], row["config"]) not in [(r.solver, r.config) for r in records.get(row["key"], ())]
    ]


def is_sound(db: Path) -> bool:
    return (
        subprocess.run([*CONVTUNE, "db", "check", "--db", db], cwd=ROOT, capture_output=True).returncode == 0
    )


def race(db: Path, processes: int) -> bool:
    shares = [
        [key(SHARED_PROBLEMS * part + i) for i in range(SHARED_PROBLEMS)] for part in range(processes + 1)
    ]
    running = [start(db, shares[0] + own) for own in shares[1:]]
    outputs = [process.communicate() for process in running]
    lines = [line for out, _ in outputs for line in out.splitlines()]
    failed, lost, sound = (
        sum(process.returncode != 0 for process in running),
        missing(db, lines),
        is_sound(db),
    )
    print(*(err for _, err in outputs), sep="", end="", file=sys.stderr)
    print(f"{processes} processes: {len(lines)} results, {failed} failed, {len(lost)} lost, sound: {sound}")
    return sound and not failed and not lost and len(lines) == 2 * SHARED_PROBLEMS * processes


def kill(db: Path, kills: int) -> bool:
    """Each kill comes a random time after the first result, so that it lands among searches and writes."""
    draw, lines, journals, faults = random.Random(0), [], 0, 0
    for attempt in range(kills):
        process = start(db, [key(100 * attempt + number) for number in range(100)])
        assert process.stdout
        lines.append(process.stdout.readline())
        time.sleep(draw.uniform(0, 0.4))
        process.kill()
        lines += [line for line in process.stdout if line.endswith("\n")]
        process.communicate(timeout=10)  # the worker shares stderr, so this also waits for its end
        journals += Path(f"{db}-journal").exists()
        faults += not is_sound(db) or bool(missing(db, lines))
    print(f"{kills} kills, {journals} inside a write: {len(lines)} results printed, {faults} checks failed")
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=16)
    parser.add_argument("--kills", type=int, default=50)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        passed = (
            race(Path(folder, "race.db"), arguments.processes),
            kill(Path(folder, "kill.db"), arguments.kills),
        )
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
