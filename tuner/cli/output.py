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
from tuner.reports import tables
from tuner.reports.tables import printable

EXIT_FAILED, EXIT_BAD_INPUT = 1, 2
exit_statuses: set[int] = set()

# The extra that brings each optional module.
_EXTRAS = {
    **dict.fromkeys(("cuda", "cupy", "nvmath"), "cuda12 or cuda13"),
    **dict.fromkeys(("dask", "distributed"), "cluster"),
    "matplotlib": "report",
    "onnx": "onnx",
    "torch": "torch",
}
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


def say(message: str) -> None:
    """Tell the user something on stderr."""
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr, flush=True)


def explained(error: Exception) -> str:
    extra = isinstance(error, ModuleNotFoundError) and _EXTRAS.get(str(error.name).split(".")[0])
    return f"{error}: install convtune's {extra} extra" if extra else str(error) or type(error).__name__


def fail(message: object, status: int = EXIT_FAILED) -> None:
    """Report an error. The command goes on, and ends with the highest status that was reported."""
    say(f"error: {message}")
    exit_statuses.add(status)


def print_json(row: Mapping[str, Any]) -> None:
    """Print one row at once. JSON has no NaN or infinity, so those become null."""
    finite = {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in row.items()}
    print_lines([json.dumps(finite)])


def print_table(rows: Sequence[Mapping[str, Any]], as_json: bool = False) -> None:
    """Print aligned columns that are never cut or wrapped, or else JSON Lines with the same fields."""
    if as_json:
        for row in rows:
            print_json(row)
    elif rows:
        print_lines(tables.aligned(rows))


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
