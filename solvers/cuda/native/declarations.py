"""Reads the declarations of our own C sources as ctypes, so that each is written once.

A test has the compiler confirm every layout. ctypes keeps alive whatever a struct's field is given.
"""

import ctypes
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_TYPES: dict[str, Any] = {
    **{name: getattr(ctypes, f"c_{name}") for name in ("bool", "int", "size_t")},
    **{f"{name}_t": getattr(ctypes, f"c_{name}") for name in ("uint32", "uint64", "int64")},
    **dict.fromkeys(("char *", "int64_t *"), ctypes.c_char_p),  # Python gives texts and keys as bytes
    "void": None,
    "PyObject *": ctypes.py_object,
}


def _code(source: Path) -> str:
    return re.sub(r"//.*|\b(?:const|_Atomic) ", "", source.read_text(encoding="utf-8"))


def _type(declaration: str, known: Mapping[str, Any] = _TYPES) -> Any:
    """Of a declaration such as `char *name`. Any pointer that is not known is a plain address."""
    base, stars = declaration.split()[0], "*" * declaration.count("*")
    return known.get(f"{base} {stars}", ctypes.c_void_p) if stars else known[base]


def _signature(result: str, parameters: str) -> list[Any]:
    return [_type(result), *filter(None, map(_type, parameters.split(",")))]


def functions(source: Path) -> dict[str, list[Any]]:
    """The types of the result and the parameters of each `convtune_NAME` that a file defines, by NAME."""
    found = re.findall(r"(?m)^(\w+ \*?)convtune_(\w+)\((.*?)\) \{", _code(source))
    return {name: _signature(result, parameters) for result, name, parameters in found}


def _fields(body: str, known: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for base, declarators in re.findall(r"(\w+) ([^;]+);", body):
        if function := re.fullmatch(r"\(\*(\w+)\)\(([^)]*)\)", declarators):
            yield function[1], ctypes.CFUNCTYPE(*_signature(base, function[2]))
            continue
        for star, name, length in re.findall(r"(\*?)(\w+)(?:\[(\w+)\])?(?:,|$)", declarators):
            kind = _type(f"{base} {star}", known)
            yield name, kind * int(known.get(length, length)) if length else kind


def read_structs(source: Path, names: str = r"\w+") -> Any:
    """A file's enums, and those of its structs whose names match, as attributes."""
    code, known = _code(source), dict(_TYPES)
    for members in re.findall(r"enum \{([-\w\s,=]*)\}", code):
        for place, (name, value) in enumerate(re.findall(r"(\w+)(?: = (-?\d+))?", members)):
            known[name] = int(value or place)
    for body, name in re.findall(rf"typedef struct[\w ]*\{{([^}}]*)\}} ({names});", code):
        known[name] = type(name, (ctypes.Structure,), {"_fields_": list(_fields(body, known))})
        known[f"{name} *"] = ctypes.POINTER(known[name])
    return SimpleNamespace(**known)


def array(kind: Any, items: Any) -> Any:
    return (kind * len(items))(*items)


def with_functions(kind: Any, targets: Mapping[str, Any], **fields: Any) -> Any:
    """A struct whose function pointers are given as addresses, or as Python's functions."""
    types = dict(kind._fields_)
    return kind(**{name: types[name](target) for name, target in targets.items()}, **fields)
