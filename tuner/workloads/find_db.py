"""The problems in the keys of MIOpen's find-db text files."""

import re
from dataclasses import replace
from functools import lru_cache
from itertools import islice

from solvers.commands.layers import mode_padding, settle_layout
from solvers.dtypes import DTYPES
from solvers.ops.conv import Conv
from tuner.workloads.workload import Reading

FIND_DB_KEY = re.compile(r"(?<![-\w])\d+-\d+-\d+-[-\dx]+-[NC][A-Z][-\w]*|^\d+-\d+-\d+-[-\w]*(?==)")
_PARTS = re.compile(r"((?:\d{1,12}[-x])+)[01]-([A-Za-z]+(?:-\w+-\w+)?)-([A-Z0-9]+)-([FBW])(_\w*|)")
_DIRECTIONS = {"F": "fwd", "B": "bwd-data", "W": "bwd-weights"}
_DTYPES = {name.upper(): name for name in DTYPES} | {"INT8INT8INT32": "int8"}


@lru_cache(maxsize=2**16)  # logs repeat themselves
def read_find_db_key(key: str) -> Reading:
    match = _PARTS.fullmatch(key)
    rank = 3 if match and "D" in match[2] else 2
    if not match or len(numbers := re.findall(r"\d+", match[1])) != 6 * rank + 3:
        raise ValueError(f"{key[:100]!r} is not a 2-D or 3-D find-db key: its axes or its layout do not fit")
    _, layout, dtype, direction, suffixes = match.groups()
    if dtype not in _DTYPES or re.search("_c[iwo]", suffixes):
        raise ValueError(f"the type {(dtype + suffixes)[:40]} is not supported")
    lengths, remaining = (rank + 1, rank, rank + 1, 1, rank, rank, rank), map(int, numbers)
    first, taps, second, (n,), pad, stride, dilation = (tuple(islice(remaining, count)) for count in lengths)
    order = 1 if direction == "F" else -1  # a backward key names y first
    (c, *x), (k, *y) = (first, second)[::order]
    channels_last, notes = settle_layout(*layout.split("-")[::order])
    axes: dict = {"input": tuple(x), "filter": taps, "pad": pad, "stride": stride, "dilation": dilation}
    groups = re.search(r"_g(\d{1,12})", suffixes)
    problem = Conv(
        direction=_DIRECTIONS[direction],
        dtype=_DTYPES[dtype],
        channels_last=channels_last,
        n=n,
        c=c,
        k=k,
        groups=int(groups[1]) if groups else 1,
        tf32="tf32" in suffixes.lower(),
        **axes,
    )
    if (expected := problem.output[-rank:]) == tuple(y):
        return Reading([problem], notes)
    # The library's "same" mode pads one more at the end, which the key only shows in its output size.
    if mode_padding("same", axes) != {"pad": pad, "output": tuple(y)}:
        raise ValueError(f"the key's output size is {tuple(y)}, but its other sizes give {expected}")
    return Reading([replace(problem, output=tuple(y), **axes)], notes)
