"""`convtune compare`."""

from pathlib import Path
from typing import Annotated

import typer

from tuner.cli.common import JsonOption, option
from tuner.cli.output import EXIT_FAILED, print_lines, print_table, say
from tuner.reports import tables
from tuner.reports.rows import read_rows
from tuner.reports.verdicts import Judgement, closing_line, judge, total_lines


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The baseline, from `bench --json`.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The file to judge.")],
    threshold: Annotated[float, option("PERCENT", "A change in rate up to this much is ok.")] = 3.0,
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
    rows = list(map(_fields if as_json else _cells, judgements))
    total, closing = total_lines(judgements), closing_line(judgements)
    if as_json:
        print_table(rows, as_json)
        say("\n".join([*total, closing]))
    elif markdown:
        print_lines([*tables.markdown(rows), "", *total, f"**{closing}**"])
    else:
        print_lines([*tables.aligned(rows), *total, closing])
    if any(judged.blocks for judged in judgements):
        raise typer.Exit(EXIT_FAILED)


def _fields(judged: Judgement) -> dict[str, object]:
    times = {"old_us": judged.old and judged.old.time_us, "new_us": judged.new and judged.new.time_us}
    return {name: getattr(judged, name) for name in ("name", "change", "verdict", "note", "count")} | times


def _cells(judged: Judgement) -> dict[str, object]:
    rates = {"old rate": judged.old and judged.old.rate, "new rate": judged.new and judged.new.rate}
    change = tables.figure(judged.change, "{:+.1%}")
    return {"name": judged.name, **rates, "change": change, "verdict": judged.verdict, "note": judged.note}
