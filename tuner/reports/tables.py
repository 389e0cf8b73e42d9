"""Rows with named cells, as a table for a terminal, a pull request or a web page."""

import html
import re
from collections.abc import Iterator, Mapping, Sequence

Rows = Sequence[Mapping[str, object]]


def printable(text: str) -> str:
    """Keep a user's text from steering the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def figure(value: float | None, form: str = "{:,.1f}") -> str | None:
    return None if value is None else form.format(value)


def duration(time_us: float) -> str:
    unit, scale = ("s", 1e6) if time_us >= 1e6 else ("ms", 1e3) if time_us >= 1e3 else ("us", 1)
    return f"{time_us / scale:,.2f} {unit}"


def _cells(rows: Rows) -> tuple[list[list[str]], list[bool]]:
    """The lines from the header on, and for each column whether it holds numbers."""
    body = [["-" if cell is None else printable(str(cell)) for cell in row.values()] for row in rows]
    are_numbers = [all(cell[:1] in "+-0123456789" for cell in column) for column in zip(*body, strict=True)]
    return [list(map(printable, rows[0])), *body], are_numbers


def aligned(rows: Rows) -> Iterator[str]:
    lines, are_numbers = _cells(rows)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    specs = [f"{'>' if right else '<'}{width}" for right, width in zip(are_numbers, widths, strict=True)]
    return ("  ".join(map(format, line, specs)).rstrip() for line in lines)


def markdown(rows: Rows) -> Iterator[str]:
    lines, are_numbers = _cells(rows)
    lines.insert(1, ["---:" if is_number else "---" for is_number in are_numbers])
    for line in lines:
        yield "| " + " | ".join(re.sub(r"[\\`*_\[\]<>|&~$@#]", r"\\\g<0>", cell) for cell in line) + " |"


def html_element(rows: Rows) -> str:
    (header, *body), are_numbers = _cells(rows)
    styles = [' class="number"' if is_number else "" for is_number in are_numbers]

    def line(cells: list[str], tag: str = "td") -> str:
        return "".join(map(f"<{tag}{{}}>{{}}</{tag}>".format, styles, map(html.escape, cells)))

    lines = "".join(f"<tr>{line(cells)}</tr>\n" for cells in body)
    return f'<div class="scroll"><table><thead><tr>{line(header, "th")}</tr></thead>\n{lines}</table></div>'
