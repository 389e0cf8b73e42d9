"""`convtune bench`."""

from statistics import geometric_mean
from typing import Annotated

import typer

from tuner import settings
from tuner.cli.common import EXIT_FAILED, DbOption, DeviceOption, JsonOption, takes_workload
from tuner.cli.output import print_json, print_table, say
from tuner.reports.rows import BenchRow, peer_name
from tuner.workloads import Workload


@takes_workload
def bench(
    workload: Workload,
    repeats: Annotated[
        int,
        typer.Option(
            min=1, max=1000, metavar="N", help="Passes over the workload; their spread is the noise."
        ),
    ] = 5,
    torch: Annotated[
        bool | None,
        typer.Option("--torch/--no-torch", help="Time PyTorch too. Default: on a GPU, if it is installed."),
    ] = None,
    db: DbOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check and time the current choices, beside cuDNN where PyTorch has it."""
    from importlib.util import find_spec

    from tuner.devices import ordinals_named
    from tuner.reports.benchmark import run_benchmark

    if torch and not find_spec("torch"):
        raise ValueError("--torch needs PyTorch: install convtune[torch]")
    ordinal, rows = ordinals_named(device)[0], []
    with_torch = ordinal is not None if torch is None else torch
    with settings.options(db=db):
        for fields in run_benchmark(workload.problems, ordinal, repeats, with_torch):
            row = BenchRow.of(fields)
            rows.append(row)
            if row.failure:
                say(f"error: {row.name}: {row.failure}")
            if as_json:
                print_json(fields)
    if rows and not as_json:
        _print_summary(rows)
    if any(row.failure for row in rows):
        raise typer.Exit(EXIT_FAILED)


def _print_summary(rows: list[BenchRow]) -> None:
    peer = peer_name(rows[0].device)
    columns = {
        "problem": [row.name for row in rows],
        "solver": [row.solver for row in rows],
        "check": ["failed" if row.failure else "passed" for row in rows],
        "time (us)": [row.time_us and f"{row.time_us:.1f}" for row in rows],
        "noise": [row.noise and f"{row.noise:.1%}" for row in rows],
        "rate": [row.rate for row in rows],
    }
    closing = f"{rows[0].device}: {len(rows)} problem(s), {sum(bool(row.failure) for row in rows)} failed"
    if speedups := [row.speedup for row in rows if row.speedup]:
        columns[f"{peer} (us)"] = [row.torch_us and f"{row.torch_us:.1f}" for row in rows]
        columns["speed-up"] = [row.speedup and f"{row.speedup:.2f}x" for row in rows]
        closing += f"; over {peer}, geomean {geometric_mean(speedups):.2f}x, worst {min(speedups):.2f}x"
    print_table(list(columns), zip(*columns.values(), strict=True), right=list(columns)[3:])
    say(closing)
