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
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from solvers.buffers import DIRECTIONS
from solvers.commands import starts_command
from solvers.problem import Problem
from tuner.workloads.documents import read_document, starts_document
from tuner.workloads.find_db import FIND_DB_KEY
from tuner.workloads.text import as_typed, read_text
from tuner.workloads.workload import LimitError, Workload

MAX_WHOLE_FILE_SIZE = 2**31  # of a model or a JSON document, which are not read line by line
_SUITES = Path(__file__).with_name("suites")
_FORMATS = "driver lines, find-db records, keys, JSON, CSV with named columns, a profiler trace or ONNX"
_HEAD_BYTES = 4096
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_ONNX_START = re.compile(rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a]")  # the IR's version, and another field
_OTHER_FILES = {
    rb"PK\x03\x04": "a zip archive, a workbook or a checkpoint: unpack it, or save it as CSV or ONNX",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it first",
    rb"7z\xbc|Rar!\x1a|\x04\x22\x4d\x18|\]\0\0.\0|\x1f\x9d": "7z, rar, lz4, lzma or Z data: unpack it first",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ": "compressed twice: unpack it first",
    rb"\xd0\xcf\x11\xe0|%PDF-|\{\\rtf": "a workbook or a formatted document: save it as CSV or plain text",
    rb"\x80[\x02-\x05]": "a pickle or a checkpoint: export it as ONNX, or list its layers as text",
    rb"version \S+git-lfs": "a Git LFS pointer: fetch the file with `git lfs pull`",
    rb"(?s:.{257})ustar *\0": "a tar archive: unpack it first",
    rb"SQLite format 3\0": "an SQLite database: pass the output of `convtune db export`, or a text find-db",
}


def suite_names() -> list[str]:
    return sorted(path.stem for path in _SUITES.glob("*.txt"))


def read_workload(
    sources: Iterable[str], *, batch: int | None = None, shapes: Mapping[str, Sequence[int]] | None = None
) -> Workload:
    """Read files, "-", suites' names, keys and driver lines. What cannot be read goes into `errors`.

    `batch` and `shapes` size the inputs of ONNX models. Raises LimitError for input past a limit.
    """
    model_inputs: list[str] = []

    def read_onnx(name: str, data: bytes) -> None:
        from tuner.workloads.models import read_model

        model_inputs.extend(read_model(workload, name, data, batch, shapes or {}))

    workload, empty = Workload(), []
    for source in sources:
        name = "<stdin>" if source == "-" else source
        found, errors = workload.counts.total(), len(workload.errors)
        try:
            _read_source(workload, source, name, read_onnx)
        except OSError as error:
            workload.reject(name, error.strerror or error)
        except (EOFError, zlib.error, lzma.LZMAError) as error:
            workload.reject(name, f"the compressed data is damaged: {error}")
        except MemoryError:
            workload.reject(name, "there is not enough memory to read it")
        except ValueError as error:
            workload.reject(name[:200], error)
        if (found, errors) == (workload.counts.total(), len(workload.errors)):
            empty.append(name)
    if (unknown := (shapes or {}).keys() - model_inputs) and (model_inputs or not workload.errors):
        workload.reject(
            "--shape", f"no ONNX input is called {min(unknown)!r}: there are {model_inputs or 'none'}"
        )
    if batch and not (model_inputs or workload.errors):
        workload.add("--batch", [], ["it only applies to ONNX models, so it changes nothing"])
    if not workload.counts:
        for name in empty:
            workload.reject(name[:200], f"no convolutions found: expected {_FORMATS}")
    elif empty:
        workload.add(", ".join(empty), [], ["no convolutions found"])
    return workload


def _read_source(workload: Workload, source: str, name: str, read_onnx: Callable[[str, bytes], None]) -> None:
    is_onnx = re.search(r"(?i)\.onnx(\.(gz|bz2|xz))?$", source)

    def read(stream: Any) -> None:
        head = stream.peek(_HEAD_BYTES)
        for start, kind in _OTHER_FILES.items():
            if re.match(start, head):
                raise ValueError(f"this is {kind}")
        if is_onnx or _ONNX_START.match(head):
            read_onnx(name, _read_whole(stream, name))
        else:
            _read_characters(workload, name, stream, head)

    if source == "-":
        read(_decompressed(sys.stdin.buffer))
    elif source in suite_names():
        if os.path.isfile(source):
            workload.add(source, [], [f"this is the built-in suite; the file is ./{source}"])
        with (_SUITES / f"{source}.txt").open("rb") as stream:
            read(stream)
    elif is_onnx or os.path.lexists(source):
        with open(source, "rb") as file, _decompressed(file) as stream:
            read(stream)
    elif starts_command(text := as_typed(source)) or FIND_DB_KEY.match(text) or text.startswith("{"):
        read_text(workload, "<argument>", io.StringIO(text, newline=None))
    elif text.strip().startswith(DIRECTIONS) and "." not in text:
        workload.add(name, [Problem.from_key(text.strip())])
    else:
        raise ValueError(f"no such file, suite, key or driver line{_hint(source)}")


def _decompressed(stream: Any) -> Any:
    head = stream.peek(_HEAD_BYTES)
    return next(
        (opened(stream) for magic, opened in _DECOMPRESSORS.items() if head.startswith(magic)), stream
    )


def _read_characters(workload: Workload, name: str, stream: Any, head: bytes) -> None:
    encoding = json.detect_encoding(head[:4])  # by the byte-order mark; PowerShell writes UTF-16
    text = io.TextIOWrapper(stream, encoding, errors="replace")
    try:
        if starts_document(head.decode(encoding, errors="replace")):
            read_document(workload, name, _read_whole(text, name))
        else:
            read_text(workload, name, text)
    finally:
        text.detach()


def _read_whole(stream: Any, name: str) -> Any:
    """In pieces, because `read(limit)` allocates the limit however short the file is."""
    pieces, size = [], 0
    while piece := stream.read(2**20):
        pieces.append(piece)
        if (size := size + len(piece)) > MAX_WHOLE_FILE_SIZE:
            raise LimitError(f"{name}: unpacked, it is larger than {MAX_WHOLE_FILE_SIZE:,} bytes")
    return piece.join(pieces)


def _hint(source: str) -> str:
    if source.startswith(("conv", "test_conv")) or "MIOpenDriver" in source:
        return " (put a whole driver line in quotes)"
    close = difflib.get_close_matches(source, suite_names())
    return f" (did you mean {' or '.join(close)}?)" if close else f" (suites: {', '.join(suite_names())})"
