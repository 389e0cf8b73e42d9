"""`convtune find`."""

from typing import Annotated

import typer

import tuner
from tuner.cli.common import DeviceOption, JsonOption, resolve_device, takes_workload
from tuner.cli.output import fail, print_json, print_table
from tuner.reports.tables import figure
from tuner.select.choice import NoSolverError
from tuner.workloads import Workload

_FIELDS = ("solver", "config", "time_us", "source", "workspace_bytes")


@takes_workload
def find(
    workload: Workload,
    is_all: Annotated[bool, typer.Option("--all", help="Show every solution, best first.")] = False,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show our choice of kernel for each problem, and its source. A PyTorch layer may keep its own."""
    target, rows = resolve_device(device), []
    for problem in workload.problems:
        try:
            solutions = tuner.find(problem, target)
        except (tuner.NotTunedError, NoSolverError) as error:
            fail(error)
            continue
        for solution in solutions if is_all else solutions[:1]:
            if as_json:
                print_json({"key": problem.key, **{name: getattr(solution, name) for name in _FIELDS}})
            else:
                row = {"problem": problem, "solver": solution.solver, "time (us)": figure(solution.time_us)}
                rows.append(row | {"source": solution.source, "config": solution.config_text or None})
    print_table(rows)
