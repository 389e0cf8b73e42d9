"""The C library that repeats bound calls. Without it, Python repeats the same data more slowly."""

import ctypes
import logging
import os
import tempfile
from ctypes import c_char_p, c_int, c_int64, c_uint32, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from solvers.cuda.native import build

# name: (result, *arguments)
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "run": (c_int, c_void_p, c_void_p, c_void_p),
    "insert": (None, c_void_p),
    "remove": (None, c_void_p),
    "link": (c_char_p, c_void_p),
    "flags": (c_int64,),
    "missed_key": (c_void_p,),
    "fail": (None, c_char_p),
    "watch_options": (None, c_void_p, c_void_p),
    "set_thread_level": (None, c_uint32),
    "register_direct": (c_void_p, c_char_p),
    "register_convolutions": (c_void_p, c_char_p),
    "unregister": (None, c_void_p),
}
_MAY_BLOCK = ("run", "register_direct", "register_convolutions", "unregister")


class Library:
    """Each function of `_PROTOTYPES` is an attribute. The brief ones keep the GIL, which is cheaper."""

    def __init__(self, path: Path) -> None:
        self.binary, holding_gil = ctypes.CDLL(str(path)), ctypes.PyDLL(str(path))
        for name, (result, *arguments) in _PROTOTYPES.items():
            function = (self.binary if name in _MAY_BLOCK else holding_gil)[f"convtune_{name}"]
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)
        self.process_level = c_uint32.in_dll(self.binary, "convtune_process_level")


def _load() -> Library:
    if (path := build.FOLDER / build.binary_name()).exists():
        return Library(path)
    if os.access(build.FOLDER, os.W_OK):  # a checkout, or a wheel that was built without a compiler
        return Library(build.build(build.FOLDER))
    with tempfile.TemporaryDirectory() as folder:
        return Library(build.build(Path(folder)))


@cache
def library() -> Any:
    """A `Library`, or None after one message."""
    try:
        return _load()
    except OSError as error:
        logging.getLogger("convtune").warning(
            "convtune's C library is not built, so calls go through Python and cost the host more."
            " Install a C compiler to mend that (%s)",
            error,
        )
        return None
