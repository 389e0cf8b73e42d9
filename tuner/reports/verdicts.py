"""Judges a new benchmark against an old one."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tuner.reports.rows import BenchRow
from tuner.reports.tables import duration

VERDICTS = ("failed", "slower", "faster", "ok")
_ROUNDING = 1e-9  # so that a change of exactly the threshold is not beyond it


@dataclass(frozen=True)
class Judgement:
    name: str
    verdict: str
    old: BenchRow | None
    new: BenchRow | None
    change: float | None = None  # in rate, as a share of the old rate: above zero is faster
    note: str | None = None

    @property
    def count(self) -> float | None:
        """One weight for both files, so that another count is no change in speed."""
        return next((row.count for row in (self.new, self.old) if row and row.count), None)

    @property
    def blocks(self) -> bool:
        return self.verdict in ("failed", "slower")


def _judge(name: str, old: BenchRow | None, new: BenchRow | None, threshold: float) -> Judgement:
    if new is None or new.failure:
        return Judgement(name, "failed", old, new, note=new.failure if new else "missing from the new file")
    if old is None or old.failure:
        return Judgement(name, "ok", old, new, note="failed before" if old else "new row")
    assert old.time_us and new.time_us
    ratio = old.time_us / new.time_us
    note = f"{old.solver} -> {new.solver}" if old.solver and new.solver and old.solver != new.solver else None
    if abs(ratio - 1) <= threshold + _ROUNDING:
        return Judgement(name, "ok", old, new, ratio - 1, note)
    # Measured from the shorter time, so that no amount of noise can hide every slowdown.
    if max(ratio, 1 / ratio) - 1 <= (old.noise or 0) + (new.noise or 0):
        return Judgement(name, "ok", old, new, ratio - 1, "within the noise")
    return Judgement(name, "faster" if ratio > 1 else "slower", old, new, ratio - 1, note)


def judge(old: Iterable[BenchRow], new: Iterable[BenchRow], threshold: float) -> list[Judgement]:
    """One judgement for each name in either file, in the old file's order."""
    before, after = ({row.name: row for row in rows} for rows in (old, new))
    return [_judge(name, before.get(name), after.get(name), threshold) for name in before | after]


def total_lines(judgements: Sequence[Judgement]) -> list[str]:
    """Of the rows that both files timed, unless they have no counts, as when their rows are whole models."""
    old_us = new_us = 0.0
    for judged in judgements:
        if judged.change is not None and judged.new and judged.new.time_us:
            new_us += (weighted_us := (judged.count or 1) * judged.new.time_us)
            old_us += weighted_us * (1 + judged.change)
    if not (new_us and any(judged.count for judged in judgements)):
        return []
    change = f"{duration(old_us)} -> {duration(new_us)}, {old_us / new_us - 1:+.1%} in rate"
    return [f"Total, weighted by the counts: {change}."]


def closing_line(judgements: Sequence[Judgement]) -> str:
    counts = Counter(judged.verdict for judged in judgements)
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])
    return f"{'Do not merge' if any(judged.blocks for judged in judgements) else 'OK to merge'}: {tally}."
