"""Solvers from other packages: the example, broken ones, and the check that their authors call."""

import itertools
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tuner
from solvers import Problem, registry
from solvers.device import CPU
from solvers.plugins import ENTRY_POINT_GROUP, with_plugins
from tests.emulator import needs_compiler
from tuner.contract import Rule, check_rules, check_solver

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

class Careless(ChannelScale):
    def is_applicable(self, problem, device):
        return APPLICABLE

class Scaling(Careless):
    understands = ("scale",)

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

    built_in = registry.select()  # listed before the entry point exists

    def offer(target):
        metadata = tmp_path / "variants-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Name: variants\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[{ENTRY_POINT_GROUP}]\noffered = {target}\n")
        return with_plugins(built_in)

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


@pytest.fixture
def example_tests(tmp_path, monkeypatch):
    """The example's own tests, on a copy of it in which one piece of text is replaced."""

    def planted(right="", wrong=""):
        package = shutil.copytree(EXAMPLE / "channel_scale", tmp_path / "channel_scale")
        texts = {path: path.read_text() for path in (package / "__init__.py", package / "channel_scale.cu")}
        assert any(right in text for text in texts.values())
        for path, text in texts.items():
            path.write_text(text.replace(right, wrong))
        monkeypatch.syspath_prepend(tmp_path)
        sys.modules.pop("channel_scale", None)
        return runpy.run_path(EXAMPLE / "test_channel_scale.py")

    yield planted
    sys.modules.pop("channel_scale", None)


@needs_compiler
@pytest.mark.parametrize("test", ["test_on_the_cpu", "test_the_kernel", "test_the_rules"])
def test_the_example_passes_its_own_tests(example_tests, test):
    example_tests()[test]()


@needs_compiler
@pytest.mark.parametrize(
    ("right", "wrong", "test", "complaint"),
    [
        (
            "i >= p.elements",
            "i > p.elements",
            "kernel",
            r"out-of-bounds.*\n.*channel_scale.cu:14",
        ),
        ("any(problem.pad) or ", "", "rules", "should refuse .*-p0x1-.* accepts it"),
        (" or problem.has_epilogue", "", "kernel", "wrong result"),
        (">= 2**31", ">= 2**40", "rules", "should refuse .* '32 bits', and accepts it"),
        ("indexes in 32 bits", "too large", "rules", "and says 'too large'"),
        ("u32 elements,", "this is not CUDA; u32 elements,", "kernel", r"g\+\+ refuses channel_scale"),
        ('"element.cuh"', '"missing.cuh"', "kernel", "missing.cuh"),
        ("struct Params", "#include <climits>\nstruct Params", "kernel", "does not compile for sm_90a"),
        ('extern "C" ', "", "kernel", 'must be declared extern "C"'),
        ("__global__ ", "", "kernel", "must be declared .* __global__"),
        ("const u32 i", "const float* __restrict__ q; const u32 i", "kernel", "may be moved above"),
        ('"channels": problem.c,', "", "kernel", "differ in {'channels'}"),
        ("Pointer(name)", 'Pointer(name.replace("w", "workspace"))', "kernel", "out-of-bounds|misaligned"),
        ("if not device.is_gpu:", "if True:", "kernel", "Launches on a GPU"),
    ],
)
def test_the_example_s_tests_catch_a_planted_fault(example_tests, right, wrong, test, complaint):
    with pytest.raises(AssertionError, match=complaint):
        example_tests(right, wrong)[f"test_the_{test}"]()


def test_a_rule_too_large_to_run_must_still_fit_the_kernel_s_params(example_tests):
    solver = example_tests(">= 2**31", ">= 2**33")["ChannelScale"]()
    keys = [KEY.replace("n2-", f"n{n}-") for n in (2**23, 2**24)]
    with pytest.raises(AssertionError, match="do not fit struct Params"):
        check_rules(solver, [Rule("32 bits", *keys)])


@pytest.mark.parametrize("device", ["h100", "a100"])
def test_the_untuned_example_is_not_predicted_ahead_of_the_built_in_solvers(install, monkeypatch, device):
    solver = install("channel_scale:ChannelScale")["channel-scale"]
    monkeypatch.setitem(registry.all_solvers(), solver.name, solver)
    for dtype, is_last, n, c in itertools.product(("fp32", "bf16"), (False, True), (1, 64), (3, 512)):
        sizes = {"n": n, "c": c, "k": c, "groups": c, "input": (56, 56), "filter": (1, 1)}
        first, *others = tuner.find(Problem(dtype=dtype, channels_last=is_last, **sizes), device)
        assert solver.name in [other.solver for other in others], first.problem


def test_the_plug_in_page_shows_the_example_as_it_is():
    page = (ROOT / "docs" / "plugins.md").read_text()
    for name in ("channel_scale/__init__.py", "channel_scale/channel_scale.cu"):
        assert (EXAMPLE / name).read_text() in page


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


@pytest.mark.parametrize(
    ("key", "feature"),
    [
        (f"{KEY}-scale", "scale"),
        (f"{KEY}-bias-hardswish", "hardswish"),
        (f"{KEY}-leaky_relu", "leaky_relu"),
        (f"{KEY}-gelu_tanh", "gelu_tanh"),
        (KEY.replace("fwd", "bwd-data") + "-relu", "transposed_epilogue"),
        (KEY.replace("fwd", "bwd-data") + "-residual", "transposed_epilogue"),
        (KEY.replace("fp32", "fp8"), "fp8"),
        (KEY.replace("fp32", "int8") + "-outint8", "out_dtype"),
    ],
)
def test_a_plug_in_is_not_offered_what_it_could_not_know_to_refuse(install, key, feature):
    solver = install("variants:Careless")["channel-scale"]
    assert solver.is_applicable(Problem.parse(f"{KEY}-bias-residual-gelu"), CPU)
    assert feature in solver.is_applicable(Problem.parse(key), CPU).reason


def test_a_plug_in_is_offered_what_it_understands(install):
    solver = install("variants:Scaling")["channel-scale"]
    assert solver.is_applicable(Problem.parse(f"{KEY}-bias-scale"), CPU)
    assert not solver.is_applicable(Problem.parse(f"{KEY}-scale-hardswish"), CPU)


def test_the_check_names_the_case_that_breaks_a_promise(install):
    solver = install("variants:Boastful")["channel-scale"]
    with pytest.raises(AssertionError, match=f"1 of 2 runs failed\nwrong: {KEY}-relu channel-scale"):
        check_solver(solver, problems=[Problem.parse(KEY), f"{KEY}-relu"])


def test_the_check_does_not_pass_by_running_nothing():
    with pytest.raises(AssertionError, match="nothing to check"):
        check_solver(registry.all_solvers()["igemm-fwd"])
    with pytest.raises(AssertionError, match=r"refuses .* sm_80"):
        check_solver(registry.all_solvers()["igemm-fwd"], problems=KEY)
    with pytest.raises(AssertionError, match="nothing to check"):
        check_rules(registry.all_solvers()["igemm-fwd"], [])
