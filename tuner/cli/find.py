"""`convtune find`."""

import typer

import tuner
from tuner.cli.common import EXIT_FAILED, DbOption, DeviceOption, JsonOption, resolve_device, takes_workload
from tuner.cli.output import print_json, print_table, say
from tuner.runtime.find import NoSolverError
from tuner.workloads import Workload


@takes_workload
def find(
    workload: Workload, db: DbOption = None, device: DeviceOption = None, as_json: JsonOption = False
) -> None:
    """Show what a call would run for each problem, and where that choice comes from."""
    target, rows = resolve_device(device), []
    with tuner.options(db=db):
        for problem in workload.problems:
            try:
                best = tuner.find(problem, target)[0]
            except (tuner.NotTunedError, NoSolverError) as error:
                say(f"error: {error}")
                continue
            time = best.time_us and f"{best.time_us:.1f}"
            rows.append((problem, best.solver, time, best.source, best.config_text or None))
            if as_json:
                fields = ("solver", "config", "time_us", "source", "workspace_bytes")
                print_json({"key": problem.key, **{name: getattr(best, name) for name in fields}})
    if rows and not as_json:
        print_table(("problem", "solver", "time (us)", "source", "config"), rows, right=("time (us)",))
    if len(rows) < len(workload.problems):
        raise typer.Exit(EXIT_FAILED)
