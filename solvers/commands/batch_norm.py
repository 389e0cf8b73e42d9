"""The flags of MIOpenDriver's `bnorm`."""

import math
from typing import Any

from solvers.commands.layers import Description, flag_integer, is_flag, settle_layout

NORM_BASES = {"bnorm": "fp32", "bnormfp16": "fp16", "bnormbfp16": "bf16"}
# The flags that define the problem, as (short, long, default).
_FLAGS = (
    ("-n", "--batchsize", 32), ("-c", "--in_channels", 3),
    ("-D", "--in_d", 0), ("-H", "--in_h", 32), ("-W", "--in_w", 32),
    ("-m", "--mode", 0), ("-F", "--forw", 1), ("-b", "--back", 0), ("-r", "--run", 0), ("-L", "--layout", ""),
)  # fmt: skip
_DEFAULTS: dict[str, Any] = {long: default for _, long, default in _FLAGS}
_LONG_NAMES = {name: long for short, long, _ in _FLAGS for name in (short, long)}
_CHOICES = {"--mode": (0, 1), "--forw": (0, 1, 2), "--back": (0, 1), "--run": (0, 1)}
_SHAPE_FLAGS = frozenset(("--batchsize", "--in_channels", "--in_h", "--in_w"))
_RUN_CONTROLS = frozenset((
    "-s", "--save", "-A", "--alpha", "-B", "--beta", "-i", "--iter", "-V", "--verify", "-t", "--time",
    "-P", "--printconv", "-w", "--wall",
))  # fmt: skip


def _given_flags(words: list[str]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for flag, value in zip(words[::2], [*words[1::2], None], strict=False):
        name = _LONG_NAMES.get(flag)
        if not name and flag not in _RUN_CONTROLS:
            raise ValueError(f"unknown flag {flag!r:.40}" if is_flag(flag) else f"stray word {flag!r:.40}")
        if value is None or is_flag(value):
            raise ValueError(f"{flag} has no value")
        if name:
            given[name] = value if name == "--layout" else flag_integer(flag, value)
        if name in _CHOICES and given[name] not in _CHOICES[name]:
            raise ValueError(f"{flag} must be one of {_CHOICES[name]}, not {given[name]}")
    return given


def read_batch_norm(base: str, words: list[str]) -> Description:
    """One direction, as the driver runs it. Parameters and statistics are fp32."""
    if base not in NORM_BASES:
        raise ValueError(f"a batch norm's first word must be {', '.join(NORM_BASES)}, not {base!r:.40}")
    given = _given_flags(words)
    if _SHAPE_FLAGS.isdisjoint(given):
        raise ValueError("the command has no shape flag (-n, -c, -H, -W)")
    flags, notes = _DEFAULTS | given, []
    flags["--in_d"] = flags["--in_d"] or 1
    for name in (*_SHAPE_FLAGS, "--in_d"):
        if flags[name] < 1:
            raise ValueError(f"{name} must be at least 1, not {flags[name]}")
    if not given.keys() >= _SHAPE_FLAGS:
        notes.append("the driver's defaults (-n 32 -c 3 -H 32 -W 32) fill in missing flags")
    if flags["--back"] and flags["--forw"]:
        notes.append("-b 1 does nothing without --forw 0")
    c, pixels = flags["--in_channels"], math.prod(flags[name] for name in ("--in_d", "--in_h", "--in_w"))
    if flags["--mode"] == 0:  # statistics for each activation: every pixel is a channel of its own
        c, pixels = c * pixels, 1
    fields = {
        "direction": "bwd" if flags["--back"] and not flags["--forw"] else "fwd",
        "dtype": NORM_BASES[base],
        "channels_last": settle_layout(flags["--layout"])[0],
        "n": flags["--batchsize"],
        "c": c,
        "pixels": pixels,
        "training": flags["--forw"] != 2,
        "running": flags["--run"],
        **dict.fromkeys(("weight", "bias", "parameter_gradients"), True),
    }
    return Description([fields], notes, "norm")
