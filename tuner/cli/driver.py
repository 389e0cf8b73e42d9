"""`convtune driver`."""

from dataclasses import replace
from typing import Annotated

import typer

from tuner import settings
from tuner.cli.common import EXIT_FAILED, DbOption, DeviceOption, JsonOption, Tf32Option
from tuner.cli.output import print_json, print_table, say
from tuner.workloads.records import read_line
from tuner.workloads.text import as_typed

# All that is not one of the command's own options belongs to the driver's line.
CONTEXT_SETTINGS = {"ignore_unknown_options": True}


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
    from solvers.registry import all_solvers
    from tuner.devices import device_at, ordinals_named
    from tuner.runtime.find import find
    from tuner.tuning.measure import measure

    problems, notes = read_line(as_typed(" ".join(arguments)).strip())
    for note in notes:
        say(f"note: {note}")
    problems = [replace(problem, tf32=True) if tf32 else problem for problem in problems]
    ordinal = ordinals_named(device)[0]
    with settings.options(db=db):
        choices = [find(problem, device_at(ordinal))[0] for problem in problems]
        trials = list(measure([(c.problem, all_solvers()[c.solver], c.config) for c in choices], ordinal))

    rows = []
    for choice, trial in zip(choices, trials, strict=True):
        if trial.outcome != "ok":
            say(f"error: {choice.problem}: {trial.solver}: {trial.outcome}: {trial.detail}")
        if as_json:
            fields = ("solver", "config", "time_us", "error", "outcome", "workspace_bytes")
            measured = {name: getattr(trial, name) for name in fields}
            print_json({"key": choice.problem.key, **measured, "source": choice.source})
        time_us, error = trial.time_us and f"{trial.time_us:.1f}", trial.error and f"{trial.error:.1e}"
        check = "passed" if trial.outcome == "ok" else trial.outcome
        rows.append((choice.problem, trial.solver, time_us, error, check))
    if not as_json:
        print_table(("problem", "solver", "time (us)", "error", "check"), rows, right=("time (us)", "error"))
    if any(trial.outcome != "ok" for trial in trials):
        raise typer.Exit(EXIT_FAILED)
