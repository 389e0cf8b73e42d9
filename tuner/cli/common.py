"""What the commands share: options, workloads and devices."""

import contextlib
import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from solvers.cuda.driver import gpu_count, probe_device
from solvers.device import CPU, NAMED_DEVICES, Device, named_device
from solvers.problem import OPERATIONS, Problem
from tuner import settings
from tuner.cli.output import EXIT_BAD_INPUT, fail, say
from tuner.devices import device_at, ordinals_named
from tuner.select import misses
from tuner.workloads import Workload, read_workload, suite_names


def _use_db(context: typer.Context, path: Path | None) -> Path | None:
    """The option becomes the setting, for as long as the command runs."""
    if path:
        context.with_resource(settings.options(db=path))
    return path


def option(metavar: str, help_text: str, *names: str, **details: Any) -> Any:
    """One that takes a value."""
    return typer.Option(*names, metavar=metavar, help=help_text, **details)


_DB_HELP = "The database. Default: CONVTUNE_DB, or the user's own."
_DEVICE_HELP = f"A GPU's number, or one of {', '.join(NAMED_DEVICES)}. Default: this machine's GPU, or cpu."
DbOption = Annotated[Path | None, option("FILE", _DB_HELP, callback=_use_db)]
DeviceOption = Annotated[str | None, option("DEVICE", _DEVICE_HELP, "--device")]
StoredDeviceOption = Annotated[str | None, option("DEVICE", "Only this device's rows.", "--device")]
ShippedOption = Annotated[
    bool, typer.Option("--shipped", help="Show the records that ship with convtune, and not the database.")
]
TorchOption = Annotated[
    bool | None,
    typer.Option("--torch/--no-torch", help="Time PyTorch too. Default: on a GPU, if it is installed."),
]
Tf32Option = Annotated[bool, typer.Option("--tf32", help="Let fp32 problems use TF32.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON Lines, and nothing else, on stdout.")]


def tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


def _parsed_shapes(texts: Sequence[str]) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for text in texts:
        name, _, sizes = map(str.strip, text.rpartition("="))
        words = re.split("[xX\u00d7,]", sizes.strip("[]() "))
        if not name or not all(re.fullmatch(r"[1-9][0-9]{0,8}", word.strip()) for word in words):
            raise ValueError(
                f"--shape must be a tensor's name and sizes, as in input=1x3x224x224, not {text!r}"
            )
        if shapes.setdefault(name, shape := list(map(int, words))) != shape:
            raise ValueError(f"--shape gives {name!r} two shapes")
    return shapes


def _models_meant(options: Mapping[str, Any], noted: Collection[str]) -> list[str]:
    """The models of device that a command works on, given those that have noted misses."""
    if name := options.get("device"):
        with contextlib.suppress(ValueError):
            return [model for model in noted if model.lower() == name.lower()] or [named_device(name).name]
    elif options.get("scheduler"):  # only the workers know what they are
        return [model for model in noted if model != CPU.name] or [CPU.name]
    return list(dict.fromkeys(device_at(ordinal).name for ordinal in ordinals_named(name)))


def _add_misses(workload: Workload, options: Mapping[str, Any]) -> None:
    db = settings.current().db
    noted = misses.read(db)
    models = _models_meant(options, list(filter(None, noted)))
    counts: Counter[Problem] = sum((noted.pop(model, Counter()) for model in (None, *models)), Counter())
    for problem, count in counts.items():
        workload.add("--misses", [problem], count=count)
    if not counts:
        say(f"note: no call has noted a miss on {' or '.join(models)} beside {db}")
    for model, others in noted.items():
        say(f"note: {len(others):,} miss(es) on {model} are left out: run this there, or give --device")


def _load_workload(
    own_options: Mapping[str, Any],
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="WORKLOAD",
            help=f"A file, - for stdin, a key, a quoted driver line, or a suite: {', '.join(suite_names())}.",
        ),
    ] = None,
    missed: Annotated[
        bool, typer.Option("--misses", help="Add the problems that this device's calls found no record for.")
    ] = False,
    operation: Annotated[
        str | None, option("NAME", f"Keep only one operation: {' or '.join(OPERATIONS)}.")
    ] = None,
    tf32: Tf32Option = False,
    fused: Annotated[
        str | None, option("PARTS", "Take the forward problems, fused: such as bias,residual,relu.")
    ] = None,
    batch: Annotated[int | None, option("N", "The batch of ONNX models that leave it open.", min=1)] = None,
    shapes: Annotated[
        list[str] | None, option("NAME=1x3x224x224", "The sizes of an ONNX input or inner tensor.", "--shape")
    ] = None,
    db: DbOption = None,
) -> Workload:
    if not sources and not missed:
        suites = ", ".join(suite_names())
        raise ValueError(f"give a WORKLOAD: a file, a key, a driver line or one of {suites}")
    if operation not in (None, *OPERATIONS):
        raise ValueError(f"--operation must be {' or '.join(OPERATIONS)}, not {operation!r}")
    workload = read_workload(sources or [], batch=batch, shapes=_parsed_shapes(shapes or []))
    if missed:
        _add_misses(workload, own_options)
    for problem in [problem for problem in workload.counts if operation not in (None, problem.operation)]:
        workload.skipped[problem.operation] += 1
        del workload.counts[problem]
    for error in workload.errors:
        fail(error, EXIT_BAD_INPUT)
    if workload.skipped:
        say(f"note: skipped {tally(workload.skipped)}")
    if workload.errors and not workload.counts:
        raise typer.Exit
    if tf32:
        workload.change_convolutions(tf32=True)
    if fused is not None:
        workload.fuse(fused)
    for note, place in workload.notes.items():
        say(f"note: {place}: {note}")
    return workload


def takes_workload(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's first parameter, a Workload, into WORKLOAD... and the options that shape it.

    Lines that cannot be read are reported first. The command runs on the rest, and the status is then 2.
    """
    shared = dict(list(inspect.signature(_load_workload).parameters.items())[1:])
    own = list(inspect.signature(command, eval_str=True).parameters.values())[1:]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        shaping = {name: arguments.pop(name) for name in shared}
        command(_load_workload(arguments, **shaping), **arguments)

    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *shared.values())]
    run.__dict__["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def resolve_device(name: str | None) -> Device:
    """The device that --device names. It need not be present."""
    if name is None:
        return probe_device(0) if gpu_count() else CPU
    with contextlib.suppress(ValueError):
        return named_device(name)
    return device_at(ordinals_named(name)[0])
