"""Lays a launch's values out as its kernel's `struct Params`, which is read from the kernel's source.

Structs that cross to the GPU hold only fields: `int`, `u32`, `i64`, `float`, pointers, `TensorMap`,
other such structs, and arrays of these with a literal length. Their values are numbers, `Scalar`s,
`Pointer`s, `TensorMap`s, mappings and sequences. A `Divisor` is given as the plain number. None, and the
entries that a sequence leaves out, are zeros.

A pattern can misread C++, so every compile also asserts the layout that was read here.
"""

import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from solvers.caching import cached_property
from solvers.cuda.sources import source_files
from solvers.plan import Launch, Pointer, Scalar, TensorMap, round_up

_FORMATS = {"int": "i", "u32": "I", "i64": "q", "float": "f"}
_PLAIN_FORMATS = {"int": "i", "u32": "I", "i64": "q", "Divisor": "12s"}  # known before a call is bound


@dataclass(frozen=True)
class _Type:
    name: str
    size_bytes: int
    alignment_bytes: int
    # name: (offset in bytes, type, array length or None)
    fields: dict[str, tuple[int, "_Type", int | None]] = field(default_factory=dict)

    @cached_property
    def packing(self) -> tuple[struct.Struct, list[tuple[str, bool]], list[tuple[Any, ...]]]:
        """Each new shape packs its launches, so one format writes all of a struct's plain fields at once.

        Beside it are those fields' names, each with whether it is a Divisor, and then the other fields.
        """
        code, plain, others = "<", [], []
        for name, (start, member, length) in self.fields.items():
            if member.name in _PLAIN_FORMATS and not length:
                code += f"{start - struct.calcsize(code)}x{_PLAIN_FORMATS[member.name]}"
                plain.append((name, member.name == "Divisor"))
            else:
                others.append((name, start, member, length))
        return struct.Struct(code), plain, others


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
    scalar_places: list[tuple[int, str]] = field(default_factory=list)


@cache
def _layout(source: Path, name: str) -> _Type:
    if name in _LEAVES:
        return _LEAVES[name]
    text = re.sub(r"//.*|/\*[\s\S]*?\*/", "", "\n".join(source_files(source).values()))
    body = re.search(rf"\bstruct {name}\s*\{{([^{{}}]*)\}};", text)
    if not body:
        raise ValueError(f"{source.name} has no struct {name} that holds only fields")
    fields: dict[str, tuple[int, _Type, int | None]] = {}
    end = 0
    for type_name, declarators in re.findall(r"(?:const\s+)?(\w+)([^;]+);", body[1]):
        for declarator in declarators.split(","):
            if not (match := re.search(r"(\w+)(?:\[(\d+)\])?\s*$", declarator)):
                raise ValueError(f"{name}'s field {declarator.strip()} needs a name, and a literal length")
            field_name, length = match.groups()
            member = _layout(source, "pointer" if "*" in declarator else type_name)
            start = round_up(end, member.alignment_bytes)
            fields[field_name] = (start, member, int(length) if length else None)
            end = start + member.size_bytes * int(length or 1)
    alignment_bytes = max(member.alignment_bytes for _, member, _ in fields.values())
    return _Type(name, round_up(end, alignment_bytes), alignment_bytes, fields)


def _assertions(kind: _Type, prefix: str, offset: int) -> Iterator[str]:
    for name, (start, member, length) in kind.fields.items():
        place, size_bytes = f"((Params*)0)->{prefix}{name}", member.size_bytes * (length or 1)
        # NVRTC 12 has no offsetof. __INTADDR__ is its front end's way to say the same.
        yield (
            f"static_assert(__INTADDR__(&{place}) == {offset + start} && sizeof({place}) == {size_bytes},"
            f' "the host packs {prefix}{name} as {size_bytes} bytes at {offset + start}");'
        )
        yield from _assertions(member, f"{prefix}{name}{'[0]' if length else ''}.", offset + start)


def layout_assertions(source: Path) -> str:
    """C++ that only compiles if `pack_params` puts each field where the kernel has it."""
    try:
        layout = _layout(source, "Params")
    except ValueError:  # `pack_params` refuses such a kernel, and says why
        return ""
    size = f'static_assert(sizeof(Params) == {layout.size_bytes}, "the host packs another size");'
    return "\n".join(["", '#line 1 "the layout of Params"', size, *_assertions(layout, "", 0)])


@lru_cache(maxsize=4096)
def _divisor(value: int | None) -> bytes:
    if value is None:
        return bytes(12)
    shift = (value - 1).bit_length()
    return struct.pack("<3I", value, (((1 << shift) - value) << 32) // value + 1, shift)


def _write(packed: PackedParams, offset: int, kind: _Type, value: Any) -> None:
    if kind.name == "Divisor":
        packed.data[offset : offset + kind.size_bytes] = _divisor(value)
    elif kind.fields:
        _write_fields(packed, offset, kind, value)
    elif kind.name == "pointer":
        packed.pointers.append((offset, value))
    elif kind.name == "TensorMap":
        packed.tensor_maps.append((offset, value))
    else:
        if isinstance(value, Scalar):
            packed.scalar_places.append((offset, value.name))
            value = packed.scalars[value.name]
        struct.pack_into("<" + _FORMATS[kind.name], packed.data, offset, value)


def _write_fields(packed: PackedParams, offset: int, kind: _Type, values: Any) -> None:
    if values.keys() != kind.fields.keys():
        raise ValueError(f"struct {kind.name} and its values differ in {values.keys() ^ kind.fields.keys()}")
    together, plain, others = kind.packing
    if plain:
        numbers = [_divisor(values[name]) if is_divisor else values[name] or 0 for name, is_divisor in plain]
        together.pack_into(packed.data, offset, *numbers)  # first, since it writes zeros between them
    for name, start, member, length in others:
        if (value := values[name]) is None:
            continue
        if not length:
            (_write_fields if member.fields else _write)(packed, offset + start, member, value)
        elif len(value) > length:
            raise ValueError(f"{kind.name}.{name} holds {length} entries, not {len(value)}")
        elif member.name in _PLAIN_FORMATS and None not in value:
            entries = map(_divisor, value) if member.name == "Divisor" else value
            struct.pack_into(
                "<" + _PLAIN_FORMATS[member.name] * len(value), packed.data, offset + start, *entries
            )
        else:
            for index, entry in enumerate(value):
                if entry is not None:
                    _write(packed, offset + start + index * member.size_bytes, member, entry)


def pack_params(launch: Launch, scalars: Mapping[str, float] | None = None) -> PackedParams:
    layout = _layout(launch.kernel.source, "Params")
    packed = PackedParams(bytearray(layout.size_bytes), scalars or {})
    _write_fields(packed, 0, layout, launch.params)
    return packed
