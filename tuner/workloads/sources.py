"""Finds what a WORKLOAD argument names, and hands it to its reader."""

import difflib
import io
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from solvers.commands import starts_command
from solvers.problem import DIRECTIONS, Problem
from tuner.workloads.find_db import FIND_DB_KEY
from tuner.workloads.text import read_text
from tuner.workloads.workload import Workload

_SUITES = Path(__file__).with_name("suites")
_FORMATS = "driver lines, find-db records, keys, JSON Lines, CSV with named columns, or an .onnx model"


def suite_names() -> list[str]:
    return sorted(path.stem for path in _SUITES.glob("*.txt"))


def read_workload(sources: Iterable[str], *, batch: int | None = None) -> Workload:
    """Read files, "-", suites' names, keys and driver lines. What cannot be read goes into `errors`.

    Raises LimitError for input past a limit.
    """
    workload, empty = Workload(), []
    for source in sources:
        name = "<stdin>" if source == "-" else source
        found, errors = workload.counts.total(), len(workload.errors)
        try:
            _read_source(workload, source, name, batch)
        except OSError as error:
            workload.reject(name, error.strerror)
        except ValueError as error:
            workload.reject(name[:200], error)
        if (found, errors) == (workload.counts.total(), len(workload.errors)):
            empty.append(name)
    if not workload.counts:
        for name in empty:
            workload.reject(name[:200], f"no convolutions found: expected {_FORMATS}")
    elif empty:
        workload.add(", ".join(empty), [], ["no convolutions found"])
    return workload


def _read_source(workload: Workload, source: str, name: str, batch: int | None) -> None:
    if source == "-":
        _read_bytes(workload, name, sys.stdin.buffer)
    elif source in suite_names():
        if os.path.isfile(source):
            workload.add(source, [], [f"this is the built-in suite; the file is ./{source}"])
        with (_SUITES / f"{source}.txt").open("rb") as stream:
            _read_bytes(workload, name, stream)
    elif source.lower().endswith(".onnx"):
        from tuner.workloads.models import read_model

        read_model(workload, Path(source), batch)
    elif os.path.lexists(source):
        with open(source, "rb") as stream:
            _read_bytes(workload, name, stream)
    elif starts_command(source) or FIND_DB_KEY.match(source) or source.startswith("{"):
        read_text(workload, "<argument>", io.StringIO(source, newline=None))
    elif source.strip().startswith(DIRECTIONS) and "." not in source:
        workload.add(name, [Problem.from_key(source.strip())])
    else:
        raise ValueError(f"no such file, suite, key or driver line{_hint(source)}")


def _read_bytes(workload: Workload, name: str, stream: Any) -> None:
    encoding = json.detect_encoding(stream.peek(4)[:4])  # by the byte-order mark; PowerShell writes UTF-16
    text = io.TextIOWrapper(stream, encoding, errors="replace")
    try:
        read_text(workload, name, text)
    finally:
        text.detach()


def _hint(source: str) -> str:
    if source.startswith(("conv", "test_conv")) or "MIOpenDriver" in source:
        return " (put a whole driver line in quotes)"
    close = difflib.get_close_matches(source, suite_names())
    return f" (did you mean {' or '.join(close)}?)" if close else f" (suites: {', '.join(suite_names())})"
