"""The `convtune` command."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

import tuner
from tuner.cli.output import EXIT_BAD_INPUT, EXIT_FAILED, exit_statuses, explained, say
from tuner.log import log
from tuner.workloads import LimitError

# In the order of --help. Module `tuner.cli.NAME` holds `NAME`: a function, or a Typer of subcommands.
COMMANDS = "run problems solvers tune find compile driver bench compare report db doctor"
_BAD_INPUT = (ValueError, LimitError, FileNotFoundError, IsADirectoryError, NotADirectoryError)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"convtune {tuner.__version__}")
        raise typer.Exit


VersionOption = typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")


def _convtune(version: Annotated[bool, VersionOption] = False) -> None:
    """Find, check and store the fastest kernel for each convolution."""


def _application() -> typer.Typer:
    application = typer.Typer(
        callback=_convtune, no_args_is_help=True, add_completion=False, rich_markup_mode=None
    )
    for name in COMMANDS.split():
        module = import_module(f"tuner.cli.{name}")
        command = getattr(module, name)
        if isinstance(command, typer.Typer):
            application.add_typer(command, name=name, no_args_is_help=True)
        else:
            application.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(command)
    return application


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and give its exit status."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed, as by `>&-`
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may have letters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    exit_statuses.clear()
    words = sys.argv[1:] if arguments is None else arguments
    try:
        if {"-n", "-c", "-H"}.intersection(words) and words[0] not in ("run", "driver"):
            raise ValueError("put a whole driver line in quotes: 'conv -n 8 -c 16 ...'")
        typer.main.get_command(_application()).main(arguments, prog_name="convtune")
    except SystemExit as leaving:
        return max([int(leaving.code or 0), *exit_statuses])
    except (KeyError, IndexError):  # a fault in convtune, whose traceback is its only message
        raise
    except (*_BAD_INPUT, OSError, RuntimeError, LookupError, ImportError, MemoryError) as error:
        log.debug("the command failed", exc_info=error)
        say(f"error: {explained(error)}")
        return EXIT_BAD_INPUT if isinstance(error, _BAD_INPUT) else EXIT_FAILED
    return 0
