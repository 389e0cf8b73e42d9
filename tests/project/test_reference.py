"""docs/reference.md lists all that is public, as it is."""

import dataclasses
import inspect
import re
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest
import typer

from tuner import cli, settings
from tuner.cli import output

PAGE = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()
SECTIONS = dict(re.findall(r"^## `?([\w.]+)`?\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL))


def signature_text(name, member):
    if not (inspect.isroutine(member) or (inspect.isclass(member) and dataclasses.is_dataclass(member))):
        return name
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(member).parameters.values()]
    return name + str(inspect.Signature(parameters)).replace("'", '"')


@pytest.mark.parametrize("module_name", ["tuner", "tuner.torch", "solvers", "tuner.contract"])
def test_every_public_name_has_its_signature(module_name):
    if module_name == "tuner.torch":
        pytest.importorskip("torch")
    module = import_module(module_name)
    listed = {text.split("(")[0]: text for text in re.findall(r"^- `(.*?)`", SECTIONS[module_name], re.M)}
    assert {name.split(".")[0] for name in listed} - {"__version__"} == set(module.__all__)
    assert listed == {name: signature_text(name, attrgetter(name)(module)) for name in listed}


def commands(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def test_every_command_has_its_options():
    text, listed = SECTIONS["Commands"], {}
    (of_workloads,) = re.findall(r"brings `(.*?)`", text)
    for name, arguments, options in re.findall(r"^\| \[?`([a-z ]+)(.*?)`.*?\|(.*)\|$", text, re.M):
        words = f"{options.replace('`', '')} {of_workloads if 'WORKLOAD' in arguments else ''}"
        listed[name.strip()] = {*words.split(), *([] if name.strip() == "run" else ["--json"])}
    assert listed == {
        name: {word for p in command.params for word in (*p.opts, *p.secondary_opts) if word.startswith("-")}
        for name, command in commands(typer.main.get_command(cli._application()))
    }


def test_every_exit_status_is_listed():
    statuses = {value for name, value in vars(output).items() if name.startswith("EXIT_")}
    assert set(map(int, re.findall(r"`(\d+)`", SECTIONS["Commands"]))) == {0, *statuses, 130}


def test_every_setting_has_its_variable():
    listed = dict(re.findall(r"^\| `(\w+)` \| `(\w+)` \|", SECTIONS["Settings"], re.M))
    assert listed == {name: variable for name, (variable, _) in settings._SOURCES.items()}
    variables = re.compile(r"CONVTUNE_[A-Z_]+")
    assert set(variables.findall(PAGE)) == set(variables.findall(inspect.getsource(settings)))
