"""The problems in the keys of MIOpen's find-db text files."""

import re
from dataclasses import replace

from solvers.commands.layers import same_padding, settle_layout
from solvers.dtypes import DTYPES
from solvers.ops.conv import output_size
from solvers.problem import Problem
from solvers.reading import Reading

FIND_DB_KEY = re.compile(r"(?<![-\w])\d+-\d+-\d+-[-\dx]+-[NC][A-Z][-\w]*|^\s*\d+-\d+-\d+-[-\w]*(?==)")
_DIRECTIONS = {"F": "fwd", "B": "bwd-data", "W": "bwd-weights"}
_DTYPES = {name.upper(): name for name in DTYPES} | {"INT8INT8INT32": "int8"}


def _grammar(rank: int) -> re.Pattern[str]:
    number = "[0-9]{1,12}"
    tensor, axes = "-".join([number] * (rank + 1)), "x".join([number] * rank)
    return re.compile(
        rf"({tensor})-({axes})-({tensor})-({number})-({axes})-({axes})-({axes})-[01]"
        r"-([A-Za-z]+|[A-Za-z]+-[A-Za-z]+-[A-Za-z]+)-([A-Z0-9]+)-([FBW])((?:_[A-Za-z0-9]+)*)"
    )


_PLANAR, _VOLUME = _grammar(2), _grammar(3)


def read_find_db_key(key: str) -> Reading:
    match = _PLANAR.fullmatch(key) or _VOLUME.fullmatch(key)
    if not match or (match.re is _VOLUME) != ("D" in match[8]):
        raise ValueError(f"{key[:100]!r} is not a 2-D or 3-D find-db key: its axes or its layout do not fit")
    *numbers, layout, dtype, direction, suffixes = match.groups()
    first, taps, second, (n,), pad, stride, dilation = (
        tuple(map(int, text.replace("-", "x").split("x"))) for text in numbers
    )
    if dtype not in _DTYPES or re.search("_c[iwo]", suffixes):
        raise ValueError(f"the type {(dtype + suffixes)[:40]} is not supported")
    # A backward key names y first.
    x, y = (first, second) if direction == "F" else (second, first)
    channels_last, notes = settle_layout(*layout.split("-")[:: 1 if direction == "F" else -1])
    groups = re.search(r"_g(\d{1,12})", suffixes)
    problem = Problem(
        direction=_DIRECTIONS[direction],
        dtype=_DTYPES[dtype],
        channels_last=channels_last,
        n=n,
        c=x[0],
        k=y[0],
        groups=int(groups[1]) if groups else 1,
        input=x[1:],
        filter=taps,
        pad=pad,
        stride=stride,
        dilation=dilation,
        tf32="tf32" in suffixes.lower(),
    )
    expected = tuple(map(output_size, x[1:], taps, pad, stride, dilation))
    if y[1:] == expected:
        return Reading([problem], notes)
    # The library's "same" mode pads one more at the end, which the key only shows in its output size.
    for size, f, p, s, stated in zip(x[1:], taps, pad, stride, y[1:], strict=True):
        if stated != -(-size // s) or p != same_padding(size, f, s) // 2 or max(problem.dilation) > 1:
            raise ValueError(f"the key's output size is {y[1:]}, but its other sizes give {expected}")
    padded = replace(problem, input=x[1:], filter=taps, pad=pad, stride=stride, dilation=(), output=y[1:])
    return Reading([padded], notes)
