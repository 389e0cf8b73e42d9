"""Compiles a folder of C. The wheel's build runs this file alone, so it needs only the standard library."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent
FLAGS = ("-std=c11", "-O2", "-fPIC", "-shared", "-fexceptions", "-pthread", "-Wl,-Bsymbolic", f"-I{FOLDER}")


def binary_name(sources: Path) -> str:
    """It holds a digest of the sources, so that a binary from other sources is never loaded."""
    paths = [FOLDER / "replay.h", *sorted(sources.glob("*.[ch]"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths))
    return f"convtune-{platform.machine()}-{digest.hexdigest()[:16]}.so"


def build(sources: Path, target: Path, *extra_flags: str) -> Path:
    """Raises OSError where there is no compiler, it fails, or the target folder cannot be written."""
    with tempfile.TemporaryDirectory(dir=target) as drafts:
        draft = Path(drafts, binary_name(sources))
        compiler = shlex.split(os.environ.get("CC") or "cc")
        command = [*compiler, *FLAGS, *extra_flags, *map(str, sorted(sources.glob("*.c"))), "-o", str(draft)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise OSError(f"{compiler[0]} failed: {done.stderr.strip()[-500:]}")
        return draft.replace(target / draft.name)
