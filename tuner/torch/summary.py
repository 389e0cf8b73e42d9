"""What `convtune run` says at exit."""

from collections import Counter

from tuner.runtime import table

MAX_REASONS = 4


def summary() -> list[str]:
    """No lines if there was no convolution."""
    uses = table.usage()
    solvers, reasons = Counter[str](), Counter[str]()
    for use, calls in uses.items():
        if use.solver != "pytorch":
            solvers[use.solver] += calls
        else:
            is_timed = use.source.startswith("PyTorch measured")
            reasons["PyTorch measured faster" if is_timed else use.source] += calls
    if not uses:
        return []
    shares = ", ".join(f"{solver} {calls:,}" for solver, calls in solvers.most_common())
    lines = [f"served {solvers.total():,} of {uses.total():,} convolution calls" + (shares and f": {shares}")]
    listed = reasons.most_common(MAX_REASONS)
    if rest := reasons.total() - sum(calls for _, calls in listed):
        listed.append(("other reasons, which tuner.torch.usage() lists", rest))
    lines += [f"{calls:,} stayed with PyTorch: {reason}" for reason, calls in listed]
    if untuned := {use.problem for use in uses if use.source.startswith(("predicted", "untuned"))}:
        lines.append(f"untuned problems: {len(untuned):,}. `convtune tune --misses` tunes them")
    return lines
