"""`convtune bench`."""

from importlib.util import find_spec
from statistics import geometric_mean
from typing import Annotated

from tuner.cli.common import DeviceOption, JsonOption, TorchOption, option, takes_workload
from tuner.cli.output import fail, print_json, print_table, say
from tuner.devices import ordinals_named
from tuner.reports.benchmark import run_benchmark
from tuner.reports.rows import BenchRow, total_of
from tuner.reports.tables import figure
from tuner.workloads import Workload


@takes_workload
def bench(
    workload: Workload,
    repeats: Annotated[
        int, option("N", "Passes over the workload, which show the noise.", min=1, max=1000)
    ] = 5,
    torch: TorchOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check and time the current choices, beside PyTorch."""
    if torch and not find_spec("torch"):
        raise ValueError("--torch needs PyTorch: install convtune[torch]")
    ordinal, rows = ordinals_named(device)[0], []
    with_torch = ordinal is not None if torch is None else torch
    counted = workload.counted
    measured = run_benchmark([problem for problem, _ in counted], ordinal, repeats, with_torch)
    for fields, (_, count) in zip(measured, counted, strict=True):
        fields["count"] = count
        rows.append(row := BenchRow.of(fields))
        if row.failure:
            fail(f"{row.name}: {row.failure}")
        if as_json:
            print_json(fields)
    if rows:
        _print_summary(rows, as_json)


def _print_summary(rows: list[BenchRow], as_json: bool) -> None:
    speedups = [row.speedup for row in rows if row.speedup]

    def cells(row: BenchRow) -> dict[str, object]:
        check = "failed" if row.failure else "passed"
        named = {"problem": row.name, "count": row.count, "solver": row.solver, "check": check}
        timed = {"time (us)": figure(row.time_us), "noise": figure(row.noise, "{:.1%}"), "rate": row.rate}
        beside = {"PyTorch (us)": figure(row.torch_us), "speed-up": figure(row.speedup, "{:.2f}x")}
        return {**named, **timed, **(beside if speedups else {})}

    if not as_json:
        print_table(list(map(cells, rows)))
    closing = f"{rows[0].device}: {len(rows)} problem(s), {sum(bool(row.failure) for row in rows)} failed"
    if speedups:
        closing += f"; over PyTorch, geomean {geometric_mean(speedups):.2f}x, worst {min(speedups):.2f}x"
    say(f"{closing}\ntotal, weighted by the counts: {total_of(rows)}")
