"""`convtune run`."""

import os
import shutil
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

CONTEXT_SETTINGS = {"allow_interspersed_args": False}
_LAUNCHER = Path(__file__).parent.parent / "launcher"


def run(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND [ARGS...]", show_default=False)],
    is_module: Annotated[bool, typer.Option("-m", help="COMMAND is a module, as for python -m.")] = False,
    fuse: Annotated[bool, typer.Option("--fuse", help="As in tuner.torch.enable(fuse=True).")] = False,
    force: Annotated[bool, typer.Option("--force", help="As in tuner.torch.enable(force=True).")] = False,
) -> None:
    """Run a Python script or any program, with convtune enabled in each process that imports PyTorch."""
    if is_module or _is_python_script(Path(command[0])):
        program, command = sys.executable, [sys.executable, "-m" if is_module else "--", *command]
    else:
        program = _find_program(command[0])
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, (str(_LAUNCHER), os.environ.get("PYTHONPATH")))),
        "CONVTUNE_LAUNCHER": str(_LAUNCHER),  # for convtune.pth
        "CONVTUNE_RUN": f"{os.getpid()}{' force' * force}{' fuse' * fuse}",
    }
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:  # the program takes this process over, so its arguments, signals and exit status are its own
        os.execve(program, command, os.environ | variables)
    except OSError as error:
        advice = "make it executable, with a #! line, or name what runs it, as in `convtune run bash FILE`"
        raise ValueError(f"cannot start {command[0]} ({error.strerror}): {advice}") from None


def _is_python_script(path: Path) -> bool:
    if path.is_dir():
        return (path / "__main__.py").exists()
    if not path.is_file() or path.suffix in (".py", ".sh"):
        return path.exists() and path.suffix != ".sh"
    with path.open("rb") as file:
        first_line = file.readline(256)
    is_program = first_line.startswith((b"#!", b"\x7fELF"))
    return not is_program or (b"python" in first_line and not os.access(path, os.X_OK))


def _find_program(name: str) -> str:
    """convtune's own environment comes last, for when it is not activated."""
    folders = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    if found := os.path.abspath(name) if os.path.isfile(name) else shutil.which(name, path=folders):
        return found
    raise FileNotFoundError(f"there is no script or program called {name}")
