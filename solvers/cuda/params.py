"""Lays a launch's values out as its kernel's `struct Params`, which is read from the kernel's source.

Structs that cross to the GPU hold only fields: `int`, `u32`, `i64`, `float`, pointers, `TensorMap`,
other such structs, and arrays of these with a literal length. Their values are numbers, `Scalar`s,
`Pointer`s, `TensorMap`s, mappings and sequences. A `Divisor` is given as the plain number. None, and the
entries that a sequence leaves out, are zeros.
"""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from solvers.cuda.sources import source_files
from solvers.plan import SCALARS, Launch, Pointer, Scalar, TensorMap, round_up

_FORMATS = {"int": "<i", "u32": "<I", "i64": "<q", "float": "<f"}


@dataclass(frozen=True)
class _Type:
    name: str
    size_bytes: int
    alignment_bytes: int
    # name: (offset in bytes, type, array length or None)
    fields: dict[str, tuple[int, "_Type", int | None]] = field(default_factory=dict)


_LEAVES = {
    "pointer": _Type("pointer", 8, 8),
    "TensorMap": _Type("TensorMap", 128, 64),
    **{name: _Type(name, struct.calcsize(code), struct.calcsize(code)) for name, code in _FORMATS.items()},
}


@dataclass
class PackedParams:
    """The struct's bytes, and the offsets in it that a run fills in."""

    data: bytearray
    scalars: Mapping[str, float]
    pointers: list[tuple[int, Pointer]] = field(default_factory=list)
    tensor_maps: list[tuple[int, TensorMap]] = field(default_factory=list)


@cache
def _layout(source: Path, name: str) -> _Type:
    if name in _LEAVES:
        return _LEAVES[name]
    text = re.sub(r"//.*", "", "\n".join(source_files(source).values()))
    body = re.search(rf"\bstruct {name} \{{([^{{}}]*)\}};", text)
    if not body:
        raise ValueError(f"{source.name} has no struct {name} that holds only fields")
    fields: dict[str, tuple[int, _Type, int | None]] = {}
    end = 0
    for type_name, star, names in re.findall(r"\s*(?:const )?(\w+)(\*?) ([^;]+);", body[1]):
        member = _layout(source, "pointer" if star else type_name)
        for field_name, length in re.findall(r"(\w+)(?:\[(\d+)\])?", names):
            start = round_up(end, member.alignment_bytes)
            fields[field_name] = (start, member, int(length) if length else None)
            end = start + member.size_bytes * int(length or 1)
    alignment_bytes = max(member.alignment_bytes for _, member, _ in fields.values())
    return _Type(name, round_up(end, alignment_bytes), alignment_bytes, fields)


def _divisor(value: int) -> dict[str, int]:
    shift = (value - 1).bit_length()
    return {"value": value, "multiplier": (((1 << shift) - value) << 32) // value + 1, "shift": shift}


def _write(packed: PackedParams, offset: int, kind: _Type, value: Any) -> None:
    if value is None:
        return
    if isinstance(value, Scalar):
        value = packed.scalars[value.name]
    if kind.name in _FORMATS:
        struct.pack_into(_FORMATS[kind.name], packed.data, offset, value)
    elif kind.name == "pointer":
        packed.pointers.append((offset, value))
    elif kind.name == "TensorMap":
        packed.tensor_maps.append((offset, value))
    else:
        _write_fields(packed, offset, kind, _divisor(value) if kind.name == "Divisor" else value)


def _write_fields(packed: PackedParams, offset: int, kind: _Type, values: Any) -> None:
    if values.keys() != kind.fields.keys():
        raise ValueError(f"struct {kind.name} and its values differ in {values.keys() ^ kind.fields.keys()}")
    for name, (start, member, length) in kind.fields.items():
        entries = values[name] if length else [values[name]]
        if len(entries or ()) > (length or 1):
            raise ValueError(f"{kind.name}.{name} holds {length} entries, not {len(entries)}")
        for index, entry in enumerate(entries or ()):
            _write(packed, offset + start + index * member.size_bytes, member, entry)


def pack_params(launch: Launch, scalars: Mapping[str, float] = SCALARS) -> PackedParams:
    layout = _layout(launch.kernel.source, "Params")
    packed = PackedParams(bytearray(layout.size_bytes), {**SCALARS, **scalars})
    _write(packed, 0, layout, launch.params)
    return packed
