"""`convtune tune`."""

import contextlib
from collections import Counter
from importlib.util import find_spec
from typing import Annotated, Any

import typer

from tuner.cli.common import JsonOption, TorchOption, option, takes_workload, tally
from tuner.cli.output import fail, print_json, print_table, say
from tuner.devices import ordinals_named
from tuner.reports.rows import rate_text, total_text
from tuner.reports.tables import figure
from tuner.tuning.measure.job import HANG_TIMEOUT_S
from tuner.tuning.search.job import DEFAULT_TRIALS
from tuner.tuning.search.request import Effort, Tuning, pickled_sampler
from tuner.tuning.sweep import sweep
from tuner.tuning.sweep.cluster import DaskWorkers
from tuner.tuning.sweep.local import LocalWorkers
from tuner.workloads import Workload

_RIVALS = {"what calls ran before": "before_us", "PyTorch": "torch_us"}


@takes_workload
def tune(
    workload: Workload,
    trials: Annotated[int, option("N", "The most for one problem.", min=1)] = DEFAULT_TRIALS,
    time_limit: Annotated[float | None, option("SECONDS", "The most time for one problem.")] = None,
    hang_timeout: Annotated[float, option("SECONDS", "When a candidate counts as hung.")] = HANG_TIMEOUT_S,
    retune: Annotated[bool, typer.Option("--retune", help="Start without the stored trials.")] = False,
    torch: TorchOption = None,
    sampler: Annotated[str, option("NAME", "default, tpe or random.")] = "default",
    scheduler: Annotated[str | None, option("ADDRESS", "Tune on the workers of this Dask scheduler.")] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, a model, or numbers such as 0,2. Default: every GPU, or cpu.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Search each problem's configs, and store the winners."""
    if torch and not scheduler and not find_spec("torch"):
        raise ValueError("--torch needs PyTorch: install convtune[torch]")
    limits: dict[str, Any] = {"trials": trials, "time_limit_s": time_limit, "hang_timeout_s": hang_timeout}
    effort = Effort(retune=retune, with_torch=torch, sampler=pickled_sampler(sampler), **limits)
    workers = LocalWorkers(ordinals_named(device)) if scheduler is None else DaskWorkers(scheduler, device)
    problems, done, models = workload.problems, [], set()
    try:
        with _progress_bar(as_json) as bar, contextlib.closing(sweep(problems, effort, workers)) as tunings:
            task = bar.add_task("tuning", total=len(problems))
            for tuning in tunings:
                done.append(tuning)
                models.add(tuning.device)
                bar.update(task, advance=1, total=len(problems) * len(models))
                if tuning.reason:
                    fail(f"{tuning.problem}: {tuning.reason}")
                if as_json:
                    fields = dict(vars(tuning))
                    print_json({"key": fields.pop("problem").key, **fields})
    finally:
        if not as_json:
            places = {problem: place for place, problem in enumerate(problems)}
            _print_summary(sorted(done, key=lambda tuning: places[tuning.problem]), workload)


def _progress_bar(is_hidden: bool) -> Any:
    from rich.console import Console  # slow to import, and only this command needs it
    from rich.progress import MofNCompleteColumn, Progress

    columns, console = (*Progress.get_default_columns(), MofNCompleteColumn()), Console(stderr=True)
    is_hidden |= not console.is_terminal
    return Progress(*columns, console=console, transient=True, disable=is_hidden, refresh_per_second=2)


def _print_summary(done: list[Tuning], workload: Workload) -> None:
    for model in dict.fromkeys(tuning.device for tuning in done):
        tunings = [tuning for tuning in done if tuning.device == model]
        print_table(list(map(_cells, tunings)))
        failures = sum((Counter(tuning.failed_trials) for tuning in tunings), Counter[str]())
        rejected = f"; rejected candidates: {tally(failures)}" if failures else ""
        say(f"{model}: {tally(Counter(tuning.status for tuning in tunings))}{rejected}")
        for rival, field in _RIVALS.items():
            timed = [(workload.counts[row.problem], row.time_us, getattr(row, field)) for row in tunings]
            if any(rival_us for *_, rival_us in timed):
                say(f"total, weighted by the counts: {total_text(timed, rival)}")


def _cells(tuning: Tuning) -> dict[str, object]:
    def gain(rival_us: float | None) -> str | None:
        return f"{rival_us / tuning.time_us:.2f}x" if rival_us and tuning.time_us else None

    return {
        "problem": tuning.problem,
        "status": tuning.status,
        "solver": tuning.solver,
        "time (us)": figure(tuning.time_us),
        "rate": tuning.time_us and rate_text(tuning.problem, tuning.time_us),
        "over before": gain(tuning.before_us),
        "over PyTorch": gain(tuning.torch_us),
        "trials": tuning.trials,
    }
