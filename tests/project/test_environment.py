"""scripts/environment.py, with pip and venv replaced by stand-ins."""

import importlib.util
import re
import shutil
import subprocess
import sys

import pytest


@pytest.fixture
def script(pytestconfig, tmp_path, monkeypatch):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "pyproject.toml").write_text("first")
    path = shutil.copy(pytestconfig.rootpath / "scripts" / "environment.py", tmp_path / "scripts")
    spec = importlib.util.spec_from_file_location("environment", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.steps = []

    def create(folder, **options):
        module.steps.append("create")
        (folder / "bin").mkdir()
        (folder / "bin" / "python").touch()

    def set_up(*extras, pip=lambda command, **options: module.steps.append(command[-1])):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["environment.py", *extras])
            patch.setattr(subprocess, "run", pip)
            module.main()

    monkeypatch.setattr(module.venv, "create", create)
    module.driver_cuda_version, module.set_up = lambda: 12040, set_up
    return module


@pytest.mark.parametrize(
    ("version", "extras"),
    [(0, []), (11080, []), (12000, ["cuda12"]), (13010, ["cuda13"]), (14000, ["cuda13"])],
)
def test_the_cuda_extra_fits_the_driver(script, version, extras):
    assert list(script.cuda_extras(version)) == extras


def test_pip_runs_only_when_something_is_missing(script):
    for extras in (["onnx"], ["onnx"], ["onnx", "dev"], ["onnx"]):
        script.set_up(*extras)
    (script.ROOT / "pyproject.toml").write_text("second")
    script.set_up("onnx")
    assert script.steps == ["create", ".[cuda12,onnx]", ".[cuda12,dev,onnx]", ".[cuda12,onnx]"]


def test_nvrtc_alone_is_installed_for_tests_on_a_machine_without_a_driver(script):
    script.driver_cuda_version = lambda: 0
    script.set_up("onnx")
    script.set_up("dev")
    assert script.steps == ["create", ".[onnx]", ".[dev,nvrtc]"]


@pytest.mark.parametrize(
    ("version", "has_torch", "pins"),
    [
        (0, False, ["torch==2.13.0"]),
        (12040, False, ["torch==2.10.0"]),
        (13000, False, ["torch==2.13.0"]),
        (13000, True, []),
    ],
)
def test_the_tests_get_a_pytorch_that_fits_the_driver(script, pytestconfig, version, has_torch, pins):
    script.driver_cuda_version, commands = lambda: version, []
    script.set_up()
    if has_torch:
        (script.VENV / "lib/python3.11/site-packages/torch-2.9.1.dist-info").mkdir(parents=True)
    (extras,) = re.findall("environment.py (.*)", (pytestconfig.rootpath / "scripts" / "test").read_text())
    script.set_up(*extras.split(), pip=lambda command, **options: commands.extend(map(str, command)))
    assert [word for word in commands if word.startswith("torch")] == pins


def test_an_interrupted_first_set_up_starts_again(script):
    def interrupted(command, **options):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        script.set_up(pip=interrupted)
    script.set_up()
    assert script.steps == ["create", "create", ".[cuda12]"]


def test_an_environment_of_the_user_s_own_is_kept(script):
    script.PYTHON.parent.mkdir(parents=True)
    script.PYTHON.write_text("theirs")
    script.set_up()
    assert (script.steps, script.PYTHON.read_text()) == ([".[cuda12]"], "theirs")
