"""`convtune run`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

CONTEXT_SETTINGS = {"allow_interspersed_args": False}
_LAUNCHER = Path(__file__).parent.parent / "launcher"


def run(
    command: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS...]", show_default=False)],
    is_module: Annotated[
        bool, typer.Option("-m", help="SCRIPT is a module's name, as for python -m.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="As in tuner.torch.enable(force=True).")] = False,
) -> None:
    """Run an unchanged PyTorch program, and the Python processes that it starts, with convtune enabled."""
    if not is_module and not os.path.exists(command[0]):
        raise FileNotFoundError(f"there is no script called {command[0]}")
    # Python itself runs the program, so its arguments, signals and exit status are its own.
    paths = os.pathsep.join(filter(None, (str(_LAUNCHER), os.environ.get("PYTHONPATH"))))
    marks = {"PYTHONPATH": paths, "CONVTUNE_RUN": f"{os.getpid()}{',force' if force else ''}"}
    os.execve(sys.executable, [sys.executable, "-m" if is_module else "--", *command], os.environ | marks)
