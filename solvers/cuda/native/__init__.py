"""The C library that repeats bound calls. Without it, Python repeats the same data more slowly."""

import ctypes
import logging
import os
import tempfile
from collections.abc import Collection, Mapping
from ctypes import c_int, c_void_p, py_object
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from solvers.cuda.native import build

Prototypes = Mapping[str, tuple[Any, ...]]  # name: (result, *arguments)
_PROTOTYPES: Prototypes = {
    "run": (c_int, c_void_p, c_void_p, c_void_p),
    "insert": (None, c_void_p),
    "remove": (None, c_void_p),
    "limit_sigterm": (None, c_int),
    "catching": (py_object, py_object),
}


def load(sources: Path, prototypes: Prototypes, may_block: Collection[str]) -> Any:
    """A folder's binary, with its functions as attributes. The brief ones keep the GIL, which is cheaper."""
    with tempfile.TemporaryDirectory() as scratch:
        if not (path := sources / build.binary_name(sources)).exists():
            # This is a checkout, or a wheel that was built without a compiler.
            path = build.build(sources, sources if os.access(sources, os.W_OK) else Path(scratch))
        binary, holding_gil = ctypes.CDLL(str(path)), ctypes.PyDLL(str(path))
    loaded = SimpleNamespace(binary=binary)
    for name, (result, *arguments) in prototypes.items():
        function = (binary if name in may_block else holding_gil)[f"convtune_{name}"]
        function.restype, function.argtypes = result, arguments
        setattr(loaded, name, function)
    return loaded


@cache
def library() -> Any:
    """None after one message."""
    try:
        return load(build.FOLDER, _PROTOTYPES, ["run"])
    except OSError as error:
        logging.getLogger("convtune").warning(
            "convtune's C library is not built, so calls go through Python and cost the host more."
            " Install a C compiler to mend that (%s)",
            error,
        )
        return None
