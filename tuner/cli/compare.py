"""`convtune compare`."""

from pathlib import Path
from typing import Annotated

import typer

from tuner.cli.common import EXIT_FAILED, JsonOption
from tuner.cli.output import print_json, print_lines, print_table, say
from tuner.reports.rows import read_rows
from tuner.reports.verdicts import Judgement, closing_line, judge, markdown_table

_COLUMNS = ("name", "old rate", "new rate", "change", "verdict", "note")


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The baseline, from `bench --json`.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The file to judge.")],
    threshold: Annotated[
        float, typer.Option(metavar="PERCENT", help="A change in rate up to this much is ok.")
    ] = 3.0,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Judge two `bench --json` files. A slower or failed row gives exit status 1."""
    if not 0 <= threshold < 100:
        raise ValueError(f"--threshold must be a percentage from 0 to under 100, not {threshold}")
    if markdown and as_json:
        raise ValueError("choose one of --markdown and --json")
    files = read_rows(old), read_rows(new)
    before, after = (", ".join(sorted({row.device for row in rows if row.device})) for rows in files)
    if before and after and before != after:
        say(f"note: the files come from different devices: {before} and {after}")
    judgements = judge(*files, threshold / 100)
    if as_json:
        for each in judgements:
            times = {"old_us": each.old and each.old.time_us, "new_us": each.new and each.new.time_us}
            fields = {name: getattr(each, name) for name in ("name", "change", "verdict")}
            print_json({**fields, **times, "note": each.note})
        say(closing_line(judgements))
    elif markdown:
        table = markdown_table(_COLUMNS, map(_cells, judgements), right=_COLUMNS[1:4])
        print_lines([*table, "", f"**{closing_line(judgements)}**"])
    else:
        print_table(_COLUMNS, map(_cells, judgements), right=_COLUMNS[1:4])
        print_lines([closing_line(judgements)])
    if any(each.blocks for each in judgements):
        raise typer.Exit(EXIT_FAILED)


def _cells(each: Judgement) -> list[str | None]:
    change = None if each.change is None else f"{each.change:+.1%}"
    rates = (row.rate if row else None for row in (each.old, each.new))
    return [each.name, *rates, change, each.verdict, each.note]
