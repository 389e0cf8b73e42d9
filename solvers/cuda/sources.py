"""A kernel's source text, with the headers that it includes."""

import re
from functools import cache
from pathlib import Path

INCLUDE_DIR = Path(__file__).parent / "include"


@cache
def source_files(source: Path) -> dict[str, str]:
    """The text of a kernel's file and of every header that it reaches, by the name it is included as.

    Headers lie beside the kernel or in the shared include folder.
    """
    texts = {source.name: source.read_text(encoding="utf-8")}
    pending = [source.name]
    while pending:
        for name in re.findall(r'^#include "(.+)"', texts[pending.pop()], re.MULTILINE):
            if name not in texts:
                folder = source.parent if (source.parent / name).exists() else INCLUDE_DIR
                texts[name] = (folder / name).read_text(encoding="utf-8")
                pending.append(name)
    return texts
