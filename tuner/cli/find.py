"""`convtune find`."""

import tuner
from tuner.cli.common import DeviceOption, JsonOption, resolve_device, takes_workload
from tuner.cli.output import fail, print_json, print_table
from tuner.reports.tables import figure
from tuner.select.choice import NoSolverError
from tuner.workloads import Workload

_FIELDS = ("solver", "config", "time_us", "source", "workspace_bytes")


@takes_workload
def find(workload: Workload, device: DeviceOption = None, as_json: JsonOption = False) -> None:
    """Show what a call would run for each problem, and where that choice comes from."""
    target, rows = resolve_device(device), []
    for problem in workload.problems:
        try:
            best = tuner.find(problem, target)[0]
        except (tuner.NotTunedError, NoSolverError) as error:
            fail(error)
            continue
        if as_json:
            print_json({"key": problem.key, **{name: getattr(best, name) for name in _FIELDS}})
        else:
            row = {"problem": problem, "solver": best.solver, "time (us)": figure(best.time_us)}
            rows.append(row | {"source": best.source, "config": best.config_text or None})
    print_table(rows)
