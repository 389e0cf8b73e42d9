"""Writes a command's text to stdout, to stderr or to a file."""

import contextlib
import json
import math
import mimetypes
import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from perfdb.exchange import is_sqlite, naming_failures

# What Python's own table of suffixes lacks.
_NEWER_TYPES = {
    ".jsonl": "application/json",
    **dict.fromkeys((".db", ".sqlite", ".sqlite3", ".parquet", ".xlsx", ".docx", ".pptx", ".webp"), "other"),
    **dict.fromkeys((".zst", ".lz4", ".7z", ".md", ".yaml", ".yml", ".toml"), "other"),
}


def print_lines(lines: Iterable[str]) -> None:
    with naming_failures("stdout"):
        sys.stdout.writelines(f"{line}\n" for line in lines)
        sys.stdout.flush()


def _printable(text: str) -> str:
    """Keep a user's text from steering the terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text)


def say(message: str) -> None:
    """Tell the user something on stderr."""
    print(_printable(message), file=sys.stderr, flush=True)


def print_json(row: Mapping[str, Any]) -> None:
    """Print one row at once. JSON has no NaN or infinity, so those become null."""
    finite = {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in row.items()}
    print_lines([json.dumps(finite)])


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()) -> None:
    """Print aligned columns that are never cut or wrapped. `right` names the right-aligned ones."""
    lines = [list(header), *(["-" if x is None else _printable(str(x)) for x in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligners = [str.rjust if name in right else str.ljust for name in header]
    for line in lines:
        cells = (align(cell, width) for align, cell, width in zip(aligners, line, widths, strict=True))
        print_lines(["  ".join(cells).rstrip()])


def print_rows(rows: Sequence[Mapping[str, Any]], as_json: bool, right: Sequence[str] = ()) -> None:
    """As JSON Lines, or as a table with the same columns."""
    if as_json:
        for row in rows:
            print_json(row)
    elif rows:
        print_table(list(rows[0]), (list(row.values()) for row in rows), right)


def check_name(path: Path, contents: str, media_types: Collection[str]) -> None:
    """Refuse a name that promises another format."""
    media_type, compression = mimetypes.MimeTypes().guess_type(path.name)
    media_type = _NEWER_TYPES.get(path.suffix.lower(), media_type)
    if compression or media_type not in (None, "text/plain", *media_types):
        raise ValueError(
            f"the output is {contents}, and not a {path.suffix} file: choose another name than {path}"
        )


def write_whole(path: Path, lines: Iterable[str]) -> None:
    """Replace a file only once all of its text is ready, and never replace a database."""
    with naming_failures(path):
        if path.exists() and not path.is_file():  # a pipe or a terminal
            return _write(path, lines)
        if path.exists():
            with path.open("r+b") as file:  # for writing, so that a read-only file is refused
                if is_sqlite(file):
                    raise ValueError(f"{path} is a database: choose another name for the output")
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".convtune-") as folder:
            draft = Path(folder) / target.name
            _write(draft, lines)
            if target.exists():
                _copy_permissions(target, draft)
            draft.replace(target)


def _write(path: Path, lines: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as text:
        text.writelines(f"{line}\n" for line in lines)


def _copy_permissions(source: Path, target: Path) -> None:
    status = source.stat()
    with contextlib.suppress(OSError):  # only root may give a file away, so the group goes first
        os.chown(target, -1, status.st_gid)
        os.chown(target, status.st_uid, -1)
    shutil.copymode(source, target)
