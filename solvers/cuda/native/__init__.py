"""The C library that repeats bound calls. Without it, Python repeats the same data more slowly."""

import ctypes
import logging
import os
import tempfile
from collections.abc import Collection
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from solvers.cuda.native import build
from solvers.cuda.native.declarations import functions, read_structs

structs = read_structs(build.FOLDER / "replay.h")


def load(sources: Path, may_block: Collection[str]) -> Any:
    """A folder's binary, with its functions as attributes. The brief ones keep the GIL, which is cheaper."""
    with tempfile.TemporaryDirectory() as scratch:
        if not (path := sources / build.binary_name(sources)).exists():
            # This is a checkout, or a wheel that was built without a compiler.
            path = build.build(sources, sources if os.access(sources, os.W_OK) else Path(scratch))
        binary, holding_gil = ctypes.CDLL(str(path)), ctypes.PyDLL(str(path))
    loaded = SimpleNamespace(binary=binary)
    for source in sources.glob("*.c"):
        for name, (result, *arguments) in functions(source).items():
            function = (binary if name in may_block else holding_gil)[f"convtune_{name}"]
            function.restype, function.argtypes = result, arguments
            setattr(loaded, name, function)
    return loaded


@cache
def library() -> Any:
    """None after one message."""
    try:
        return load(build.FOLDER, ["run"])
    except OSError as error:
        logging.getLogger("convtune").warning(
            "convtune's C library is not built, so calls go through Python and cost the host more."
            " Install a C compiler to mend that (%s)",
            error,
        )
        return None
