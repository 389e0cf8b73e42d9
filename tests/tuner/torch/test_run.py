"""`convtune run` leaves a program as it is, and sums up."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import sys
assert "torch" not in sys.modules
{imports}
import torch
if __name__ == "__main__":
    print(sys.argv[1:])
    x, w = torch.ones(1, 1, 4), torch.ones(1, 1, 2)
    print(torch.conv1d(x, w).sum().item(), torch.conv1d(x.double(), w.double()).sum().item())
    sys.exit(7)
"""


@pytest.fixture
def run(tmp_path, pytestconfig):
    def start(*arguments):
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(pytestconfig.rootpath)]))
        command = [sys.executable, "-P", "-m", "tuner", "run", *arguments]
        environment = os.environ | {"PYTHONPATH": paths}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return start


@pytest.mark.parametrize(("how", "imports"), [(["train.py"], ""), (["-m", "train"], "import tuner.torch")])
def test_a_program_keeps_its_arguments_and_status(how, imports, run, tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM.format(imports=imports))
    done = run("--force", *how, "--help", "-m", "a b")
    assert (done.returncode, done.stdout) == (7, "['--help', '-m', 'a b']\n6.0 6.0\n")
    assert "served 1 of 2 convolution calls" in done.stderr and "tune --misses" in done.stderr
    assert "1 stayed with PyTorch: x has dtype float64" in done.stderr


def test_the_ranks_that_a_launcher_starts_are_reached(run, tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM.format(imports=""))
    launch = "import os, sys; os.system(f'RANK=3 {sys.executable} train.py')"
    (tmp_path / "launch.py").write_text(launch)
    assert "convtune (rank 3): served 1 of 2" in run("--force", "launch.py").stderr


@pytest.mark.parametrize("file", ["solvers.py", "perfdb/loose.py"])
def test_a_namesake_of_our_packages_is_named_and_left_alone(file, run, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("MINE = 1")
    imports = "from solvers import MINE" if file == "solvers.py" else ""
    (tmp_path / "train.py").write_text(PROGRAM.format(imports=imports))
    done = run("train.py")
    assert done.returncode == 7 and file in done.stderr and "runs without convtune" in done.stderr


def test_a_namesake_that_comes_onto_the_path_later_is_named(run, tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/solvers.py").write_text("MINE = 1")
    (tmp_path / "train.py").write_text("import sys, torch; sys.path.insert(0, 'source'); import solvers")
    assert "has hidden the module 'solvers'" in run("train.py").stderr


def test_a_python_that_cannot_load_convtune_runs_without_it(run, tmp_path):
    imports = "sys.modules['platformdirs'] = None"
    (tmp_path / "train.py").write_text(PROGRAM.format(imports=imports))
    done = run("--force", "train.py")
    assert done.returncode == 7 and "cannot load" in done.stderr and "platformdirs" in done.stderr


def test_a_missing_script_is_named(run):
    done = run("nothing.py")
    assert done.returncode == 2 and "nothing.py" in done.stderr
