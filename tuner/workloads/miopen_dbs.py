"""The problems in MIOpen's databases: the find-db's text, and the perf-db as text or SQLite."""

import re
import sqlite3
from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path

from perfdb.schema import APPLICATION_ID
from solvers.commands import Command
from solvers.commands.layers import mode_padding, settle_layout, total_padding
from solvers.dtypes import DTYPES
from solvers.ops.conv import Conv
from tuner.workloads.workload import Reading, Workload, read_command

# A find-db key has dashes. The perf-db's keys, and those that a detailed log shows, are joined by x.
MIOPEN_KEY = re.compile(
    r"\b(?<!-)\d++(?:-\d+-\d+-(?:[-\dx]+-[NC][A-Z][-\w]*|[-\w]*(?==))|(?:x\d+){7,}+x[NC][A-Z]\w*=?)"
)
_FIND_DB_PARTS = re.compile(r"((?:\d{1,12}[-x])+)[01]-([A-Za-z]+(?:-\w+-\w+)?)-([A-Z0-9]+)-([FBW])(_\w*|)")
_DIRECTIONS = {"F": "fwd", "B": "bwd-data", "W": "bwd-weights"}
_DTYPES = {name.upper(): name for name in DTYPES} | {"INT8INT8INT32": "int8"}
# A convolution's key in the perf-db is these columns, joined by x.
_PERF_DB_COLUMNS = (
    "spatial_dim, in_channels, in_h, in_w, in_d, fil_h, fil_w, fil_d, out_channels, batchsize,"
    " pad_h, pad_w, pad_d, conv_stride_h, conv_stride_w, conv_stride_d, dilation_h, dilation_w, dilation_d,"
    " bias, group_count, layout, data_type, direction"
)
_PERF_DB_CONV = re.compile(r"([23](?:x\d{1,12}){20})x(\w+?)x([A-Z0-9]+)x([FBW])=")
_PERF_DB_NORM = re.compile(
    r"[23]x(\d+)x(\d+)x(\d+)x(\d+)x(\d+)x[01]x([01])x[01]x(\w+?)x(Trn|Inf|Bwd)x(FP32|FP16|BF16)x([01])="
)
_STRIDE_NOTE = "the perf-db omits x's size in a strided backward pass, so the largest that fits y is taken"


@lru_cache(maxsize=2**16)  # logs repeat themselves
def read_miopen_key(key: str) -> Reading:
    if re.match(r"\d+-", key):
        return _read_find_db_key(key)
    if not key.endswith("="):  # no record, but a log's remark on a call that it shows as a command too
        return Reading(skipped="MIOpen log key")
    if match := _PERF_DB_CONV.fullmatch(key):
        return _read_perf_db_conv(*match.groups())
    if match := _PERF_DB_NORM.fullmatch(key):
        n, c, height, width, depth, running, layout, direction, dtype, mode = match.groups()
        base = {"FP32": "bnorm", "FP16": "bnormfp16", "BF16": "bnormbfp16"}[dtype]
        passes = {"Trn": "-F 1", "Inf": "-F 2", "Bwd": "-b 1"}[direction]
        shape = f"-n {n} -c {c} -D {depth} -H {height} -W {width}"
        return read_command(Command(base, f"{shape} -L {layout} -m {mode} -r {running} {passes}"))
    raise ValueError(f"{key[:100]!r} is not a perf-db key of a convolution or a batch norm")


def read_sqlite(workload: Workload, name: str, data: bytes) -> None:
    if int.from_bytes(data[68:72]) == APPLICATION_ID:
        raise ValueError("this is convtune's own database: pass the output of `convtune db export --db FILE`")
    with closing(sqlite3.connect(":memory:")) as connection:
        try:
            connection.deserialize(data[:18] + b"\1\1" + data[20:])  # as if it had no write-ahead log
            rows = connection.execute(f"SELECT id, {_PERF_DB_COLUMNS} FROM config").fetchall()
        except sqlite3.Error as error:
            raise ValueError(f"this SQLite database is not MIOpen's perf-db: {error}") from None
    if Path(f"{name}-wal").exists():
        workload.add(name, [], ["a program has it open, so its newest rows may be missing"])
    for number, *columns in rows:
        try:
            workload.take(f"{name}: row {number}", read_miopen_key("x".join(map(str, columns)) + "="))
        except ValueError as error:
            workload.reject(f"{name}: row {number}", error)


def _read_perf_db_conv(numbers: str, layout: str, dtype: str, direction: str) -> Reading:
    """Its first tensor is y in the backward passes. The second one's size is left out."""
    rank, first_channels, *values = map(int, numbers.split("x"))
    second_channels, n, groups = values[6], values[7], values[-1]
    triples = (values[start : start + 3] for start in (0, 3, 8, 11, 14))
    sizes, taps, pad, stride, dilation = ((depth, height, width)[-rank:] for height, width, depth in triples)
    fields: dict = {"input": sizes, "filter": taps, "pad": pad, "stride": stride, "dilation": dilation}
    c, k, notes = first_channels, second_channels, []
    if direction != "F":
        c, k, notes = k, c, [_STRIDE_NOTE] * (max(stride) > 1)
        windows = zip(sizes, taps, stride, dilation, pad, strict=True)
        fields["input"] = tuple(total_padding(0, y, f, s, d) + s - 1 - 2 * p for y, f, s, d, p in windows)
    fields |= {"direction": _DIRECTIONS[direction], "channels_last": settle_layout(layout)[0]}
    return Reading([Conv(dtype=_dtype(dtype), n=n, c=c, k=k, groups=groups, **fields)], notes)


def _dtype(name: str) -> str:
    if name not in _DTYPES:
        raise ValueError(f"the type {name[:40]} is not supported")
    return _DTYPES[name]


def _read_find_db_key(key: str) -> Reading:
    match = _FIND_DB_PARTS.fullmatch(key)
    rank = 3 if match and "D" in match[2] else 2
    if not match or len(numbers := re.findall(r"\d+", match[1])) != 6 * rank + 3:
        raise ValueError(f"{key[:100]!r} is not a 2-D or 3-D find-db key: its axes or its layout do not fit")
    _, layout, dtype, direction, suffixes = match.groups()
    lengths, remaining = (rank + 1, rank, rank + 1, 1, rank, rank, rank), map(int, numbers)
    first, taps, second, (n,), pad, stride, dilation = (tuple(islice(remaining, count)) for count in lengths)
    order = 1 if direction == "F" else -1  # a backward key names y first
    (c, *x), (k, *y) = (first, second)[::order]
    channels_last, notes = settle_layout(*layout.split("-")[::order])
    axes: dict = {"input": tuple(x), "filter": taps, "pad": pad, "stride": stride, "dilation": dilation}
    groups = re.search(r"_g(\d{1,12})", suffixes)
    problem = Conv(
        direction=_DIRECTIONS[direction],
        dtype=_dtype(dtype + suffixes if re.search("_c[iwo]", suffixes) else dtype),  # casts are not read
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
