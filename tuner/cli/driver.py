"""`convtune driver`."""

from dataclasses import replace
from typing import Annotated

import typer

import tuner
from solvers.ops.conv import Conv
from solvers.registry import all_solvers
from tuner.cli.common import DbOption, DeviceOption, JsonOption, Tf32Option
from tuner.cli.output import fail, print_json, print_table, say
from tuner.devices import device_at, ordinals_named
from tuner.reports.tables import figure
from tuner.tuning.measure import measure
from tuner.workloads.rows import read_one
from tuner.workloads.text import as_typed

# All that is not one of the command's own options belongs to the driver's line.
CONTEXT_SETTINGS = {"ignore_unknown_options": True}
_FIELDS = ("solver", "config", "time_us", "error", "outcome", "workspace_bytes")


def driver(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="ARGS...", help="A MIOpenDriver or test_conv2d command line, or a key."),
    ],
    db: DbOption = None,
    device: DeviceOption = None,
    tf32: Tf32Option = False,
    as_json: JsonOption = False,
) -> None:
    """Run, check and time what a call would run, for each direction of one command line."""
    problems, notes, *_ = read_one(as_typed(" ".join(arguments)).strip())
    for note in notes:
        say(f"note: {note}")
    problems = [replace(p, tf32=True) if tf32 and isinstance(p, Conv) else p for p in problems]
    ordinal, rows = ordinals_named(device)[0], []
    choices = [tuner.find(problem, device_at(ordinal))[0] for problem in problems]
    trials = measure([(best.problem, all_solvers()[best.solver], best.config) for best in choices], ordinal)
    for best, trial in zip(choices, trials, strict=True):
        if trial.outcome != "ok":
            fail(f"{best.problem}: {trial.solver}: {trial.outcome}: {trial.detail}")
        if as_json:
            measured = {name: getattr(trial, name) for name in _FIELDS}
            print_json({"key": best.problem.key, **measured, "source": best.source})
        else:
            row = {"problem": best.problem, "solver": trial.solver, "time (us)": figure(trial.time_us)}
            check = "passed" if trial.outcome == "ok" else trial.outcome
            rows.append(row | {"error": figure(trial.error, "{:.1e}"), "check": check})
    print_table(rows)
