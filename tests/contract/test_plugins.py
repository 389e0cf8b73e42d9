"""Solvers from other packages: the example, broken ones, and the check that their authors call."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from solvers import Problem, registry
from solvers.device import CPU
from solvers.plugins import ENTRY_POINT_GROUP, with_plugins
from tests.contract.covering import covering_cases
from tests.emulator import H100, check
from tuner.contract import check_solver

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "channel-scale"
KEY = "fwd-fp32-NCHW-n2-c8-k8-g8-i9x9-f1x1-p0x0-s1x1-d1x1"
VARIANTS = """
from channel_scale import ChannelScale
from solvers import APPLICABLE

class NoSolver:
    name = "no-solver"

class Taken(ChannelScale):
    name = "direct"

class Shouting(ChannelScale):
    name = "A,B"

class Unversioned(ChannelScale):
    version = "1.0"

class Raising(ChannelScale):
    def cost_us(self, problem, device, config):
        raise KeyError("tile")

class Boastful(ChannelScale):
    def is_applicable(self, problem, device):
        return APPLICABLE if problem.has_epilogue else super().is_applicable(problem, device)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Offer one entry point, beside a module of faulty variants of the example."""
    (tmp_path / "variants.py").write_text(VARIANTS)
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.syspath_prepend(tmp_path)

    def offer(target):
        metadata = tmp_path / "variants-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Name: variants\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[{ENTRY_POINT_GROUP}]\noffered = {target}\n")
        return with_plugins(registry.select())

    return offer


def test_the_installed_example_is_tuned_and_its_record_is_found(tmp_path):
    site = tmp_path / "site"
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, EXAMPLE], check=True)
    assert (site / "channel_scale" / "channel_scale.cu").exists()

    def convtune(command, **environment):
        arguments = [sys.executable, "-m", "tuner", command, KEY, "--device", "cpu", "--json"]
        return json.loads(subprocess.check_output(arguments, cwd=ROOT, env=os.environ | environment))

    installed = {"PYTHONPATH": str(site), "CONVTUNE_FIND_ONLY_SOLVER": "channel-scale"}
    tuned, found = convtune("tune", **installed), convtune("find", **installed)
    assert (tuned["status"], tuned["solver"]) == ("tuned", "channel-scale")
    assert (found["source"], found["solver"], found["time_us"]) == ("user", "channel-scale", tuned["time_us"])
    assert convtune("find")["source"] == "predicted"  # without the plug-in its record is passed over


def test_the_example_keeps_the_contract_on_the_cpu_and_in_the_emulator(install):
    solver = install("channel_scale:ChannelScale")["channel-scale"]
    assert check_solver(solver, problems=20) == 20
    for case in covering_cases(solver, H100, 8, problems=10):
        check(solver, case.problem, H100, case.config)


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("missing_module:Solver", "ModuleNotFoundError"),
        ("variants:Missing", "AttributeError"),
        ("variants:NoSolver", "subclass of solvers.Solver"),
        ("variants:Taken", "already is a solver called direct"),
        ("variants:Shouting", "lower-case"),
        ("variants:Unversioned", "positive integer"),
    ],
)
def test_a_broken_plug_in_costs_a_warning(install, caplog, target, cause):
    assert install(target) == registry.all_solvers()
    (warning,) = caplog.messages
    assert target in warning and cause in warning


def test_a_plug_in_that_raises_refuses_the_problem_and_warns_once(install, caplog):
    solver = install("variants:Raising")["channel-scale"]
    for _ in range(2):
        assert "KeyError('tile')" in solver.is_applicable(Problem.parse(KEY), CPU).reason
    assert len(caplog.messages) == 1


def test_the_check_names_the_case_that_breaks_a_promise(install):
    solver = install("variants:Boastful")["channel-scale"]
    with pytest.raises(AssertionError, match=f"1 of 2 runs failed\nwrong: {KEY}-relu channel-scale"):
        check_solver(solver, problems=[Problem.parse(KEY), Problem.parse(f"{KEY}-relu")])


def test_the_check_does_not_pass_by_running_nothing():
    with pytest.raises(AssertionError, match="nothing to check"):
        check_solver(registry.all_solvers()["igemm-fwd"])
    with pytest.raises(AssertionError, match=r"refuses .* sm_80"):
        check_solver(registry.all_solvers()["igemm-fwd"], problems=[Problem.parse(KEY)])
