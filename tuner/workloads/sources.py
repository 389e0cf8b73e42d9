"""Finds what a WORKLOAD argument names, and hands it to its reader."""

import bz2
import difflib
import gzip
import io
import json
import lzma
import os
import re
import sys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from solvers.commands import starts_command
from solvers.problem import Problem, operation_of
from tuner.workloads.documents import read_document, starts_document
from tuner.workloads.miopen_dbs import MIOPEN_KEY, read_sqlite
from tuner.workloads.text import as_typed, read_text
from tuner.workloads.workload import LimitError, Workload

MAX_WHOLE_FILE_SIZE = 2**31  # of what is not read line by line
_SUITES = Path(__file__).with_name("suites")
_FORMATS = "driver lines, MIOpen's databases, keys, JSON, CSV with named columns, a profiler trace or ONNX"
_HEAD_BYTES = 4096
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_ONNX_START = re.compile(rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a]")  # the IR's version, and another field
_NOT_TEXT = (
    "this is not all UTF-8 or UTF-16 text: save it as UTF-8, unpack it, save a workbook as CSV,"
    " or export a checkpoint as ONNX"
)


def suite_names() -> list[str]:
    return sorted(path.stem for path in _SUITES.glob("*.txt"))


def read_workload(
    sources: Iterable[str], *, batch: int | None = None, shapes: Mapping[str, Sequence[int]] | None = None
) -> Workload:
    """Read files, "-", suites' names, keys and driver lines. What cannot be read goes into `errors`.

    `batch` and `shapes` size the tensors of ONNX models. Raises LimitError for input past a limit.
    """
    workload, empty, tensor_names = Workload(), [], list[str]()
    for source in sources:
        name = "<stdin>" if source == "-" else source
        found, errors = workload.counts.total(), len(workload.errors)
        try:
            if (model := _read_source(workload, source, name)) is not None:
                from tuner.workloads.models import read_model

                tensor_names += read_model(workload, name, model, batch, shapes or {})
        except OSError as error:
            workload.reject(name, error.strerror or error)
        except (EOFError, zlib.error, lzma.LZMAError) as error:
            workload.reject(name, f"the compressed data is damaged: {error}")
        except MemoryError:
            workload.reject(name, "there is not enough memory to read it")
        except UnicodeError:
            workload.reject(name, _NOT_TEXT)
        except ValueError as error:
            workload.reject(name[:200], error)
        if (found, errors) == (workload.counts.total(), len(workload.errors)):
            empty.append(name)
    if (unknown := (shapes or {}).keys() - tensor_names) and (tensor_names or not workload.errors):
        close = difflib.get_close_matches(min(unknown), tensor_names) or tensor_names[:3]
        workload.reject("--shape", f"no ONNX tensor is called {min(unknown)!r}: there are {close or 'none'}")
    if batch and not (tensor_names or workload.errors):
        workload.add("--batch", [], ["it only applies to ONNX models, so it changes nothing"])
    if empty and workload.counts:
        workload.add(", ".join(empty), [], ["no convolutions or norms found"])
    elif empty:
        workload.reject(", ".join(empty)[:200], f"no convolutions or norms found: expected {_FORMATS}")
    return workload


def _read_source(workload: Workload, source: str, name: str) -> bytes | None:
    """An ONNX model is returned instead, for its own reader."""
    if source == "-":
        return _read_file(workload, name, sys.stdin.buffer)
    is_suite = source in suite_names()
    if is_suite and os.path.isfile(source):
        workload.add(source, [], [f"this is the built-in suite; the file is ./{source}"])
    if is_suite or os.path.lexists(source):
        with open(_SUITES / f"{source}.txt" if is_suite else source, "rb") as file:
            return _read_file(workload, name, file)
    if starts_command(text := as_typed(source).strip()) or MIOPEN_KEY.match(text) or text.startswith("{"):
        read_text(workload, "<argument>", io.StringIO(text, newline=None))
    elif operation_of(text) and "." not in text:
        workload.add(name, [Problem.from_key(text)])
    else:
        raise ValueError(f"no such file, suite, key or driver line{_hint(source)}")
    return None


def _read_file(workload: Workload, name: str, file: Any) -> bytes | None:
    openers = (opener for magic, opener in _DECOMPRESSORS.items() if file.peek().startswith(magic))
    stream = opener(file) if (opener := next(openers, None)) else file
    head = stream.peek(_HEAD_BYTES)
    if head.startswith(b"version https://git-lfs"):
        raise ValueError("this is a Git LFS pointer: fetch the file with `git lfs pull`")
    if re.search(r"(?i)\.onnx(\.(gz|bz2|xz))?$", name) or _ONNX_START.match(head):
        return _read_whole(stream, name)
    if head.startswith(b"SQLite format 3"):
        read_sqlite(workload, name, _read_whole(stream, name))
        return None
    with io.TextIOWrapper(stream, json.detect_encoding(head)) as text:  # PowerShell writes UTF-16
        if starts_document(head.decode(text.encoding, "ignore")):  # the head may end inside a character
            read_document(workload, name, _read_whole(text, name))
        else:
            read_text(workload, name, text)
    return None


def _read_whole(stream: Any, name: str) -> Any:
    """In pieces, because `read(limit)` allocates the limit however short the file is."""
    pieces, size = [], 0
    while piece := stream.read(2**20):
        pieces.append(piece)
        if (size := size + len(piece)) > MAX_WHOLE_FILE_SIZE:
            raise LimitError(f"{name}: unpacked, it is larger than {MAX_WHOLE_FILE_SIZE:,} bytes")
    return piece.join(pieces)


def _hint(source: str) -> str:
    if source.startswith(("conv", "bnorm", "test_conv")) or "MIOpenDriver" in source:
        return " (put a whole driver line in quotes)"
    close = difflib.get_close_matches(source, suite_names())
    return f" (did you mean {' or '.join(close)}?)" if close else f" (suites: {', '.join(suite_names())})"
