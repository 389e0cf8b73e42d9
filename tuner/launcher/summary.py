"""What `convtune run` says when a process ends."""

from collections import Counter, defaultdict

import tuner.torch
from solvers.problem import Problem
from tuner.reports.tables import duration
from tuner.torch import Usage

MAX_REASONS = 4
MAX_GAINS = 3


def summary() -> list[str]:
    """No lines if this process made no call."""
    rows = tuner.torch.usage()
    return summary_of(rows) if rows else []


def summary_of(rows: list[Usage]) -> list[str]:
    served = [row for row in rows if row.solver != "pytorch"]
    solvers, reasons = Counter[str](), Counter[str]()
    for row in rows:
        if row.solver != "pytorch":
            solvers[row.solver] += row.calls
        else:
            is_timed = row.source.startswith("PyTorch measured")
            reasons["PyTorch measured faster" if is_timed else row.source] += row.calls
    has_norms = any(row.problem and row.problem.operation == "norm" for row in rows)
    kinds = "convolution and norm" if has_norms else "convolution"
    shares = ", ".join(f"{solver} {calls:,}" for solver, calls in solvers.most_common())
    total = solvers.total() + reasons.total()
    lines = [
        f"served {solvers.total():,} of {total:,} {kinds} calls{shares and ': '}{shares}",
        *_gains(served),
    ]
    listed = reasons.most_common(MAX_REASONS)
    if rest := reasons.total() - sum(calls for _, calls in listed):
        listed.append(("other reasons, which tuner.torch.usage() lists", rest))
    lines += [f"{calls:,} stayed with PyTorch: {reason}" for reason, calls in listed]
    if untuned := {row.problem for row in rows if row.source.startswith(("predicted", "untuned"))}:
        lines.append(f"untuned problems: {len(untuned):,}. `convtune tune --misses` tunes them")
    return lines


def _gains(served: list[Usage]) -> list[str]:
    """Only calls whose kernel was timed beside PyTorch's count, and a loss counts against the rest."""
    theirs_us: dict[Problem | None, float] = defaultdict(float)
    ours_us: dict[Problem | None, float] = defaultdict(float)
    calls = 0
    for row in served:
        if row.pytorch_us and row.convtune_us:
            theirs_us[row.problem] += row.calls * row.pytorch_us
            ours_us[row.problem] += row.calls * row.convtune_us
            calls += row.calls
    if not calls:
        return []
    saved_us = {problem: theirs_us[problem] - ours_us[problem] for problem in ours_us}
    total_us = sum(saved_us.values())
    lines = [
        f"{'saved' if total_us >= 0 else 'lost'} {duration(abs(total_us))} of GPU time:"
        f" the {calls:,} measured calls would take PyTorch {duration(sum(theirs_us.values()))}"
    ]
    for problem in sorted(saved_us, key=saved_us.__getitem__, reverse=True)[:MAX_GAINS]:
        if saved_us[problem] > 0:
            speedup = theirs_us[problem] / ours_us[problem]
            lines.append(f"  {duration(saved_us[problem])} ({speedup:.2f}x) on {problem}")
    return lines
