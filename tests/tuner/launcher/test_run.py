"""`convtune run` leaves a program as it is, and sums up."""

import os
import re
import shutil
import signal
import subprocess
import sys
import venv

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
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=90
        )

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
def test_a_module_with_the_name_of_ours_is_named_and_left_alone(file, run, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("MINE = 1")
    imports = "from solvers import MINE" if file == "solvers.py" else ""
    (tmp_path / "train.py").write_text(PROGRAM.format(imports=imports))
    done = run("train.py")
    assert done.returncode == 7 and file in done.stderr and "runs without convtune" in done.stderr


def test_such_a_module_that_comes_onto_the_path_later_is_named(run, tmp_path):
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


def write(path, text, mode=0o755):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


@pytest.mark.parametrize(
    ("file", "text", "mode", "command"),
    [
        ("bin/train", f"#!{sys.executable}\nprint('ran')", 0o755, ["train"]),
        ("train/notes", "", 0o644, ["python", "-c", "print('ran')"]),
        ("job.sh", f"#!/bin/sh\nexec {sys.executable} -c \"print('ran')\"", 0o755, ["./job.sh"]),
        ("job.sh", f"exec {sys.executable} -c \"print('ran')\"", 0o644, ["sh", "job.sh"]),
        ("train.py", "#!/missing/python\nprint('ran')", 0o755, ["train.py"]),
        ("train", "#!/missing/python\nprint('ran')", 0o644, ["train"]),
        ("train/__main__.py", "print('ran')", 0o644, ["train"]),
    ],
)
def test_any_program_starts(run, tmp_path, monkeypatch, file, text, mode, command):
    write(tmp_path / file, text, mode)
    (tmp_path / "python").mkdir()  # a folder does not hide a program
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.path.dirname(sys.executable)}", prepend=os.pathsep)
    done = run(*command)
    assert (done.returncode, done.stdout) == (0, "ran\n") and "never imported PyTorch" in done.stderr


def test_a_shell_script_that_cannot_start_gets_advice(run, tmp_path):
    write(tmp_path / "job.sh", "#!/bin/sh\necho ran", 0o644)
    done = run("job.sh")
    assert done.returncode == 2 and "convtune run bash" in done.stderr


def test_a_shells_pipes_end_as_usual(run):
    assert run("sh", "-c", "yes | head -1").stderr == ""


def test_a_script_that_replaces_the_python_path_is_reached(run, tmp_path, pytestconfig):
    venv.create(tmp_path / "env", symlinks=True)
    shutil.copy(
        pytestconfig.rootpath / "tuner/launcher/convtune.pth", *tmp_path.glob("env/lib/*/site-packages")
    )
    assert "never imported PyTorch" in run("sh", "-c", "PYTHONPATH=. exec env/bin/python -c pass").stderr


def test_import_hooks_and_the_environments_sitecustomize_stay(run, tmp_path, monkeypatch):
    hooks = """
import sys
from importlib.machinery import PathFinder

class Asking:
    def find_spec(self, *arguments):
        specs = (other.find_spec(*arguments) for other in sys.meta_path if other is not self)
        return next(filter(None, specs), None)

class Direct:
    def find_spec(self, name, *arguments):
        return PathFinder.find_spec(name) if name == "torch" else None

sys.meta_path[:0] = Asking(), Direct()
from sitecustomize import CLUSTER
"""
    write(tmp_path / "site/sitecustomize.py", "CLUSTER = 'north'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    write(tmp_path / "train.py", PROGRAM.format(imports=hooks))
    assert "served 1 of 2" in run("--force", "train.py").stderr


# Each case ends a forked child, so that PyTorch is imported only once.
ENDINGS = """
import multiprocessing, os, pickle, signal, sys, time, torch

def convolve(calls):
    for _ in range(calls):
        torch.conv1d(torch.ones(1, 1, 4), torch.ones(1, 1, 2))

def terminated():
    os.kill(os.getpid(), signal.SIGTERM)
    print("survived", flush=True)

def stuck_in_native_code():
    os.system(f"(sleep 0.5; kill {os.getpid()}) &")
    sum(range(10**15))

def handled_like_lightning():
    found = signal.signal(signal.SIGTERM, lambda *_: os._exit(3 if found == signal.SIG_DFL else 4))
    terminated()

def default_restored():
    signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, signal.SIG_IGN))
    terminated()

convolve(100)
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and pickle.dumps([signal.signal, os._exit])
endings = int, terminated, handled_like_lightning, default_restored, stuck_in_native_code
for calls, end in enumerate(endings, start=1):
    worker = multiprocessing.get_context("fork").Process(target=lambda: (convolve(calls), end()))
    worker.start()
    worker.join(30)
    print(worker.exitcode, flush=True)
    worker.kill()
terminated()
"""


def test_each_process_sums_up_its_own_calls_and_ends_as_it_would(run, tmp_path, convtune):
    write(tmp_path / "train.py", ENDINGS)
    done = run("--force", "train.py")
    assert (done.returncode, done.stdout.split()) == (-signal.SIGTERM, ["0", "-15", "3", "-15", "-15"]), (
        done.stderr
    )
    assert re.findall(r"served (\d+) of \1 ", done.stderr) == ["1", "2", "3", "4", "100"]
    assert convtune("problems", "--misses", "--device", "cpu", "--json").rows[0]["count"] == 110


def test_fuse_reaches_the_programs_models(run, tmp_path, convtune):
    program = """
import torch
from torch import nn
with torch.no_grad():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval()
    for _ in range(4):
        model(torch.ones(1, 2, 6, 6))
"""
    write(tmp_path / "infer.py", program)
    assert run("--fuse", "--force", "infer.py").returncode == 0
    assert "-relu" in convtune("problems", "--misses", "--device", "cpu").out
