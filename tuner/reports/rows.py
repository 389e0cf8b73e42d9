"""The rows of a benchmark file: what `bench --json` writes, and `compare` and `report` read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perfdb.text import parse_objects, text_lines
from solvers.problem import Problem, problem_named
from tuner.reports.tables import duration, printable

MAX_FILE_BYTES = 2**28
COMPUTE_BOUND_FLOPS_PER_BYTE = 50
_NUMBER, _TEXT, _TRUTH = ("a number", int, float), ("text", str), ("true or false", bool)
_FIELDS = {
    **dict.fromkeys(("time_us", "noise", "torch_us", "images_per_s", "count"), _NUMBER),
    **dict.fromkeys(("name", "solver", "device", "detail"), _TEXT),
    "correct": _TRUTH,
}


def rate_text(problem: Problem, time_us: float) -> str:
    """Arithmetic or memory, whichever is more likely to bound the problem."""
    if problem.flops >= COMPUTE_BOUND_FLOPS_PER_BYTE * problem.total_bytes:
        gflops = problem.flops / time_us / 1e3
        return f"{gflops / 1e3:.4g} TFLOP/s" if gflops >= 1000 else f"{gflops:.4g} GFLOP/s"
    return f"{problem.total_bytes / time_us / 1e3:.4g} GB/s"


def total_text(timed: Iterable[tuple[float, float | None, float | None]], rival: str) -> str:
    """A workload's time, from each row's count, time and rival's time. Only rows with both are compared."""
    weighted_us = [(count * ours, count * (theirs or 0)) for count, ours, theirs in timed if ours]
    text = duration(sum(ours for ours, _ in weighted_us))
    if pairs := [pair for pair in weighted_us if pair[1]]:
        ours_us, theirs_us = map(sum, zip(*pairs, strict=True))
        text += f", {theirs_us / ours_us:.2f}x over {rival}"
        if len(pairs) < len(weighted_us):
            text += f" on the {len(pairs):,} of {len(weighted_us):,} rows that have both times"
    return text


@dataclass(frozen=True)
class BenchRow:
    """One layer, named by its key, or anything else that was timed, such as a whole model."""

    name: str
    time_us: float | None = None
    correct: bool | None = None
    noise: float | None = None  # how far the repeats lay from `time_us`, as a share of it
    torch_us: float | None = None
    images_per_s: float | None = None
    count: float | None = None  # how often the workload has it
    solver: str | None = None
    device: str | None = None
    detail: str | None = None

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "BenchRow":
        """Fields that it does not know are passed over."""
        known = {name: fields[name] for name in _FIELDS if fields.get(name) is not None}
        for name, value in known.items():
            meaning, *types = _FIELDS[name]
            if type(value) not in types:
                raise ValueError(f"{name} must be {meaning} or null, not {value!r:.60}")
            if isinstance(value, str):
                known[name] = printable(value)
            elif _FIELDS[name] is _NUMBER and not 1e-30 < value < 1e30:  # also NaN: nothing was measured
                known[name] = None
        return cls(**known)

    @property
    def failure(self) -> str | None:
        if self.correct is False:
            return self.detail or "wrong result"
        return None if self.time_us else self.detail or "no time"

    @property
    def speedup(self) -> float | None:
        return self.torch_us / self.time_us if self.torch_us and self.time_us else None

    @property
    def rate(self) -> str | None:
        if not self.time_us:
            return None
        if self.images_per_s:
            return f"{self.images_per_s:,.1f} images/s"
        problem = problem_named(self.name)
        return rate_text(problem, self.time_us) if problem else f"{1e6 / self.time_us:,.1f} calls/s"


def total_of(rows: Iterable[BenchRow]) -> str:
    timed = ((row.count or 1, row.time_us, row.torch_us) for row in rows if not row.failure)
    return total_text(timed, "PyTorch")


def read_rows(path: Path) -> list[BenchRow]:
    rows: dict[str, BenchRow] = {}

    def parse(fields: dict[str, Any]) -> BenchRow:
        if not fields.get("name"):
            raise ValueError("expected a row of `convtune bench --json`, with a name")
        if (row := BenchRow.of(fields)).name in rows:
            raise ValueError(f"a second row is named {row.name!r}")
        return row

    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path}: larger than {MAX_FILE_BYTES >> 20} MiB")
    try:
        with path.open("rb") as file:
            for row in parse_objects(text_lines(file), parse):
                rows[row.name] = row
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if not rows:
        raise ValueError(f"{path}: there are no rows: write them with `convtune bench --json`")
    return list(rows.values())
