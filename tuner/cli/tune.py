"""`convtune tune`."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tuner import settings
from tuner.cli.common import EXIT_FAILED, DbOption, JsonOption, takes_workload
from tuner.cli.output import print_json, print_table, say
from tuner.workloads import Workload

if TYPE_CHECKING:
    from tuner.tuning.search.request import Tuning

_COLUMNS = ("problem", "status", "solver", "time (us)", "rate", "gain", "trials")


def _seconds(help_text: str) -> Any:
    return typer.Option(metavar="SECONDS", help=help_text)


@takes_workload
def tune(
    workload: Workload,
    trials: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The most trials for one problem. Default: 48.")
    ] = None,
    time_limit: Annotated[float | None, _seconds("The most time for one problem.")] = None,
    hang_timeout: Annotated[float | None, _seconds("When a candidate counts as hung. Default: 10.")] = None,
    retune: Annotated[
        bool, typer.Option("--retune", help="Start afresh, without the stored trials.")
    ] = False,
    torch: Annotated[bool, typer.Option("--torch", help="Also time PyTorch's own kernel.")] = False,
    sampler: Annotated[str, typer.Option(metavar="NAME", help="default, tpe or random.")] = "default",
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Tune on the workers of this Dask scheduler.")
    ] = None,
    db: DbOption = None,
    device: Annotated[
        str | None,
        typer.Option(
            "--device",
            metavar="DEVICE",
            help="cpu, a model, or numbers such as 0,2. Default: every GPU, or cpu.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Search each problem's configs, and store the winners."""
    from importlib.util import find_spec

    from tuner.devices import ordinals_named
    from tuner.tuning.search.request import Effort, pickled_sampler
    from tuner.tuning.sweep import sweep
    from tuner.tuning.sweep.cluster import DaskWorkers
    from tuner.tuning.sweep.local import LocalWorkers

    if torch and not scheduler and not find_spec("torch"):
        raise ValueError("--torch needs PyTorch: install convtune[torch]")
    limits: dict[str, Any] = {"trials": trials, "time_limit_s": time_limit, "hang_timeout_s": hang_timeout}
    limits = {name: value for name, value in limits.items() if value is not None}
    effort = Effort(retune=retune, with_torch=torch, sampler=pickled_sampler(sampler), **limits)
    workers = LocalWorkers(ordinals_named(device)) if scheduler is None else DaskWorkers(scheduler, device)
    done = []
    try:
        with (
            settings.options(db=db),
            _progress(len(workload.problems), shown=not as_json) as advance,
            contextlib.closing(sweep(workload.problems, effort, workers)) as tunings,
        ):
            for tuning in tunings:
                done.append(tuning)
                advance(tuning)
                if tuning.reason:
                    say(f"error: {tuning.problem}: {tuning.reason}")
                if as_json:
                    fields = dict(vars(tuning))
                    print_json({"key": fields.pop("problem").key, **fields})
    finally:
        if done and not as_json:
            places = {problem: place for place, problem in enumerate(workload.problems)}
            _print_summary(sorted(done, key=lambda tuning: places[tuning.problem]))
    if any(tuning.status == "failed" for tuning in done):
        raise typer.Exit(EXIT_FAILED)


@contextlib.contextmanager
def _progress(problems: int, shown: bool) -> Iterator[Callable[["Tuning"], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, models = Console(stderr=True), set()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    hidden = not (shown and console.is_terminal)
    with Progress(*columns, console=console, transient=True, disable=hidden, refresh_per_second=2) as bar:
        task = bar.add_task("tuning", total=problems)

        def advance(tuning: "Tuning") -> None:
            models.add(tuning.device)
            bar.update(task, advance=1, total=problems * len(models))

        yield advance


def _print_summary(done: list["Tuning"]) -> None:
    from tuner.reports.rows import rate_text

    for model in dict.fromkeys(tuning.device for tuning in done):
        tunings = [tuning for tuning in done if tuning.device == model]
        rows = [
            (
                each.problem,
                each.status,
                each.solver,
                each.time_us and f"{each.time_us:.1f}",
                each.time_us and rate_text(each.problem, each.time_us),
                each.time_us and each.default_us and f"{each.default_us / each.time_us:.2f}x",
                each.trials,
            )
            for each in tunings
        ]
        print_table(_COLUMNS, rows, right=_COLUMNS[3:])
        statuses = Counter(tuning.status for tuning in tunings)
        failures = sum((Counter(tuning.failed_trials) for tuning in tunings), Counter[str]())
        rejected = f"; rejected candidates: {_counted(failures)}" if failures else ""
        say(f"{model}: {_counted(statuses)}{rejected}")


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())
