"""`convtune compare`."""

from pathlib import Path
from typing import Annotated

import typer

from tuner.cli.common import JsonOption
from tuner.cli.output import EXIT_FAILED, print_lines, print_table, say
from tuner.reports import tables
from tuner.reports.rows import read_rows
from tuner.reports.verdicts import Judgement, closing_line, judge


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
    rows, closing = list(map(_fields if as_json else _cells, judgements)), closing_line(judgements)
    if as_json:
        print_table(rows, as_json)
        say(closing)
    else:
        print_lines(
            [*tables.markdown(rows), "", f"**{closing}**"] if markdown else [*tables.aligned(rows), closing]
        )
    if any(judged.blocks for judged in judgements):
        raise typer.Exit(EXIT_FAILED)


def _fields(judged: Judgement) -> dict[str, object]:
    times = {"old_us": judged.old and judged.old.time_us, "new_us": judged.new and judged.new.time_us}
    return {
        "name": judged.name,
        "change": judged.change,
        "verdict": judged.verdict,
        **times,
        "note": judged.note,
    }


def _cells(judged: Judgement) -> dict[str, object]:
    rates = {"old rate": judged.old and judged.old.rate, "new rate": judged.new and judged.new.rate}
    change = tables.figure(judged.change, "{:+.1%}")
    return {"name": judged.name, **rates, "change": change, "verdict": judged.verdict, "note": judged.note}
