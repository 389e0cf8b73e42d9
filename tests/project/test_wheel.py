"""The wheel holds all that the packages read, and tunes away from the checkout."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

import tuner
from solvers.cuda.native.build import binary_name

KEY = "fwd-fp32-NCHW-n1-c4-k4-g1-i8x8-f1x1-p0x0-s1x1-d1x1"


@pytest.fixture(scope="module")
def wheel(pytestconfig, tmp_path_factory):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (path,) = builders.WheelBuilder(str(pytestconfig.rootpath)).build(
        directory=str(tmp_path_factory.mktemp("wheel")), versions=["standard"]
    )
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_it_holds_every_file_of_the_packages_and_no_other(wheel, pytestconfig):
    root = pytestconfig.rootpath
    files = [path for package in ("perfdb", "solvers", "tuner") for path in (root / package).rglob("*")]
    expected = {
        str(path.relative_to(root)) for path in files if path.is_file() and path.suffix not in (".pyc", ".so")
    }
    expected |= {
        f"{name}/{binary_name(root / name)}" for name in ("solvers/cuda/native", "tuner/torch/native")
    }
    expected ^= {"tuner/launcher/convtune.pth", "convtune.pth"}  # it moves to where Python looks
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
    assert {".cu", ".cuh", ".txt", ".jsonl"} <= {path.suffix for path in files}


def test_its_version_is_the_package_s(wheel):
    assert f"convtune-{tuner.__version__}.dist-info/METADATA" in wheel.namelist()


def test_it_tunes_once_outside_the_checkout(wheel, tmp_path):
    wheel.extractall(tmp_path / "site")
    command = [sys.executable, "-P", "-m", "tuner", "tune", KEY, "--device", "cpu", "--json"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    rows = [json.loads(subprocess.check_output(command, cwd=tmp_path, env=environment)) for _ in range(2)]
    assert [row["status"] for row in rows] == ["tuned", "cached"]
