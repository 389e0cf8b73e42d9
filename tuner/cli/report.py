"""`convtune report`."""

from pathlib import Path
from typing import Annotated

from tuner import settings
from tuner.cli.common import DbOption, JsonOption, ShippedOption, StoredDeviceOption, option
from tuner.cli.db import shown_records, solver_versions, stored_device_name
from tuner.cli.output import check_name, print_json, print_lines, write_whole
from tuner.reports.digest import digest_entries, digest_rows
from tuner.reports.rows import read_rows
from tuner.select.records import SHIPPED


def report(
    bench: Annotated[Path | None, option("FILE", "Also show this file from `bench --json`.")] = None,
    output: Annotated[
        Path, option("FILE", "The page, or a .svg of its first plot.", "--output", "-o")
    ] = Path("convtune-report.html"),
    db: DbOption = None,
    shipped: ShippedOption = False,
    device: StoredDeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write one self-contained HTML page about the database and, if given, a benchmark."""
    from tuner.reports import page, plots  # which need the report extra

    check_name(output, "an HTML page or an SVG plot", ("text/html", "image/svg+xml"))
    if bench and output.resolve() == bench.resolve():
        raise ValueError(f"{output} is the benchmark file: choose another name for the output")
    digests = digest_rows(read_rows(bench)) if bench else []
    if db or shipped or not bench or settings.current().db.exists():
        database = shown_records(db, shipped)
        entries = database.entries(device and stored_device_name(database, device))
        digests += digest_entries(entries, solver_versions(), "Shipped" if database is SHIPPED else "Tuning")
        if not digests:
            raise ValueError(f"{database.path} is empty: run `convtune tune` first")
    if output.suffix.lower() == ".svg":
        headline = next((digest for digest in digests if digest.baselines), None)
        if headline is None:
            raise ValueError("no speed-up to plot: nothing was timed beside PyTorch or the untuned choice")
        write_whole(output, [plots.speedups(headline, headline.baselines[0])])
    else:
        write_whole(output, page.page_lines(digests))
    if as_json:
        print_json({"output": str(output)})
    else:
        print_lines([f"wrote {output}"])
