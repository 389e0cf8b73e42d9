"""What the norms' solvers promise beyond the contract suite's random values."""

from dataclasses import replace

import numpy as np
import pytest

from solvers import Norm, registry
from solvers.device import NAMED_DEVICES
from solvers.ops.conv import ACTIVATIONS
from solvers.reference import NormReference, compare, random_operands
from tests.solvers.runs import RUNNERS, device_and_run
from tuner.contract import Rule, check_rules

BATCH = Norm(n=6, c=16, pixels=400, weight=True, bias=True, running=True)
GROUP = replace(BATCH, kind="group", groups=4, running=False)
PIXEL = replace(BATCH, kind="pixel", running=False)
BIAS = Norm(direction="bwd", kind="bias", n=6, c=16, pixels=400)
BACKWARD = {"direction": "bwd", "parameter_gradients": True}
VIEWS = {
    "planes": BATCH,
    "channels last": replace(BATCH, channels_last=True),
    "odd planes": replace(BATCH, n=40, pixels=49),
    "groups of planes": GROUP,
    "groups in channels last": replace(GROUP, channels_last=True),
}
SHARED_RULES = [
    Rule("needs a GPU", BATCH, BATCH, refused_device="cpu"),
    Rule("no batch or group norm", GROUP, PIXEL),
    Rule("2^30 channels", replace(GROUP, n=2**26, pixels=1), replace(GROUP, n=2**26 + 1, pixels=1)),
]
RULES = {
    "norm-numpy": [Rule("runs on the CPU", PIXEL, PIXEL, "cpu", "h100")],
    "norm-split": [
        *SHARED_RULES,
        Rule("2^30 values", replace(BATCH, n=2**15, pixels=2**15), replace(BATCH, n=2**15 + 1, pixels=2**15)),
    ],
    "norm-on-chip": [
        *SHARED_RULES,
        Rule("nothing to sum", replace(BATCH, **BACKWARD, training=False), replace(BATCH, training=False)),
        Rule(
            "more than 2 MB", replace(BATCH, n=2**9, pixels=2**10), replace(BATCH, n=2**9 + 1, pixels=2**10)
        ),
        Rule(
            "whole group",
            replace(GROUP, c=512, groups=1, pixels=4),
            replace(GROUP, c=513, groups=1, pixels=4),
        ),
    ],
    "norm-bias": [
        Rule("needs a GPU", BIAS, BIAS, refused_device="cpu"),
        Rule("not a bias's gradient", BIAS, BATCH),
        Rule("2^30", replace(BIAS, n=2**15, pixels=2**15), replace(BIAS, n=2**15 + 1, pixels=2**15)),
    ],
    "norm-pixels": [
        Rule("needs a GPU", PIXEL, PIXEL, refused_device="cpu"),
        Rule("not over each pixel's channels", PIXEL, GROUP),
        Rule("2^30 pixels", replace(PIXEL, n=2**15, pixels=2**15), replace(PIXEL, n=2**15 + 1, pixels=2**15)),
        Rule("4096 channels", replace(PIXEL, c=4096, pixels=4), replace(PIXEL, c=4097, pixels=4)),
    ],
}


def runs(runner, problem, operands):
    """What each solver writes, in each view that it has, and with the merging launch."""
    device, run = device_and_run(runner)
    for solver in registry.applicable(problem, device):
        kinds = {}
        for config in solver.ranked(problem, device, solver.configs(problem, device)):
            kinds.setdefault((config.get("by_rows"), config.get("merges")), config)
            if "merges" in config and solver.is_valid(problem, device, config | {"merges": 1}):
                kinds.setdefault((config["by_rows"], 1), config | {"merges": 1})
        for config in kinds.values():
            yield (
                f"{solver.name} {config}",
                run(solver.plan(problem, device, config), problem, device, operands),
            )


def check_values(runner, problem, operands):
    exact, cases = NormReference(problem).exact(operands), list(runs(runner, problem, operands))
    assert cases
    for case, written in cases:
        for name, values in written.items():
            verdict = compare(problem, operands, values, exact[name], name)
            assert verdict, f"{name} of {problem} by {case}: {verdict}"


@pytest.mark.parametrize("name", RULES)
def test_rules(name):
    check_rules(registry.all_solvers()[name], RULES[name])


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("problem", VIEWS.values(), ids=VIEWS)
class TestHardValues:
    @pytest.mark.parametrize("offset", [60, 1e4])
    def test_the_variance_survives_a_large_mean(self, runner, problem, offset):
        operands = random_operands(problem)
        operands["x"] += np.float32(offset)  # 100 and 17,000 deviations
        check_values(runner, problem, operands)

    @pytest.mark.parametrize("place", [0, -1])
    def test_the_variance_survives_an_outlier_where_a_sum_starts(self, runner, problem, place):
        operands = random_operands(problem)
        operands["x"][place, :, place] = 1e6
        check_values(runner, problem, operands)

    def test_equal_values_give_exactly_the_bias(self, runner, problem):
        operands = random_operands(problem)
        operands["x"][...] = 12345.678
        for case, written in runs(runner, problem, operands):
            assert (written["y"] == operands["bias"][:, None]).all(), case

    @pytest.mark.parametrize("direction", ["fwd", "bwd"])
    def test_nan_and_infinity_stay_among_the_values_of_their_own_mean(self, runner, problem, direction):
        problem = replace(problem, direction=direction, parameter_gradients=True)
        operands = random_operands(problem)
        operands["x"][0, 1, 0], operands["x"][-1, 14, -1] = np.nan, np.inf
        with np.errstate(invalid="ignore"):
            exact = NormReference(problem).exact(operands)
        for case, written in runs(runner, problem, operands):
            for name, values in written.items():
                assert (np.isfinite(values) == np.isfinite(exact[name])).all(), f"{name} by {case}"

    def test_the_scalars_are_the_calls(self, runner, problem):
        check_values(runner, problem, random_operands(problem) | {"epsilon": 0.5, "momentum": 0.75})


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activations_gradient(runner, activation):
    problem = replace(VIEWS["channels last"], **BACKWARD, activation=activation, pixels=20)
    check_values(runner, problem, random_operands(problem) | {"negative_slope": 0.25})


@pytest.mark.parametrize("runner", RUNNERS)
def test_both_directions_put_a_value_on_the_same_side_of_a_relus_kink(runner):
    forward = replace(VIEWS["channels last"], activation="relu", training=False)
    operands = random_operands(forward)
    scale = operands["weight"] / np.sqrt(operands["running_variance"] + np.float32(1e-5))
    kinks = operands["running_mean"] - operands["bias"] / scale
    operands["x"][...] = kinks[:, None] * (1 + np.linspace(-1e-6, 1e-6, forward.pixels))
    (_, written), *_ = runs(runner, forward, operands)
    assert 0.2 < (written["y"] > 0).mean() < 0.8
    for case, gradients in runs(
        runner, replace(forward, **BACKWARD), operands | {"dy": np.ones_like(written["y"])}
    ):
        assert ((gradients["dx"] != 0) == (written["y"] > 0)).all(), case


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_pixel_norm_takes_its_gain_and_leaves_an_empty_pixel_its_bias(runner, channels_last):
    problem = replace(PIXEL, channels_last=channels_last, c=24)
    operands = random_operands(problem) | {"gain": 3.0, "epsilon": 1e-12}
    operands["x"][2, :, 7] = 0
    check_values(runner, problem, operands)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(("channels_last", "pixels"), [(True, 49), (False, 49), (False, 48), (False, 1)])
def test_a_biass_gradient_is_split_where_there_are_many_images(runner, channels_last, pixels):
    problem = replace(BIAS, dtype="bf16", n=2**16 // pixels, c=8, pixels=pixels, channels_last=channels_last)
    check_values(runner, problem, random_operands(problem))


def test_only_the_last_launch_moves_the_running_statistics():
    """So a call that fails on the way can be made again."""
    h100 = NAMED_DEVICES["h100"]
    for solver in registry.applicable(BATCH, h100):
        for config in solver.configs(BATCH, h100):
            *earlier, last = solver.plan(BATCH, h100, config).steps
            assert last.params["running_mean"] and not any(
                step.params.get("running_mean") for step in earlier
            )


def test_other_sizes_need_no_other_binary():
    h100, kernels = NAMED_DEVICES["h100"], set()
    for n, c, pixels in [(2, 8, 4), (64, 512, 49), (256, 64, 12544), (3, 2048, 1001)]:
        problem = replace(VIEWS["channels last"], n=n, c=c, pixels=pixels)
        for solver in registry.applicable(problem, h100):
            kernels.update(solver.plan(problem, h100, solver.default_config(problem, h100)).kernels)
    assert sorted(kernel.name for kernel in kernels) in (["norm_passes"], ["norm_merge", "norm_passes"])
