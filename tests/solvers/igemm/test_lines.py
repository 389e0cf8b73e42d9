"""The filter's gradient from channels-first lines."""

import numpy as np
import pytest

from solvers.device import NAMED_DEVICES
from solvers.igemm.tiling import MAX_TENSOR_TERMS
from solvers.problem import Problem
from solvers.reference import compare, convolve, random_operands
from solvers.registry import all_solvers
from tests.emulator import A100, H100, needs_compiler, run_plan
from tests.solvers.runs import RUNNERS, device_and_run
from tuner.contract import Rule, check_rules

pytestmark = needs_compiler

LINES = all_solvers()["igemm-bwd-weights-lines"]
LAYERS = {
    "depth taps as rows": "bf16-NCDHW-n2-c32-k32-g1-i3x6x72-f3x3x3-p1x1x1-s1x1x1-d1x1x1",
    "a stride, in words of 8 and 4 bytes": "fp16-NCHW-n2-c72-k40-g1-i12x28-f3x3-p1x1-s2x2-d1x1",
    "merged groups of odd TF32 lines": "fp32-NCHW-n2-c64-k96-g16-i7x7-f3x3-p1x1-s1x1-d1x1-tf32",
    "a stem": "fp16-NCHW-n2-c3-k24-g1-i18x32-f7x7-p3x3-s2x2-d1x1",
    "dilation": "bf16-NCHW-n2-c24-k24-g1-i9x40-f2x5-p2x6-s1x1-d2x3",
}


def layer(geometry, kind="fp16-NCHW"):
    return f"bwd-weights-{kind}-n1-c16-k16-g1-{geometry}"


SMALL = "i4x8-f3x3-p1x1-s1x1-d1x1"
RULES = [
    Rule("computes bwd-weights", layer(SMALL), layer(SMALL).replace("bwd-weights", "fwd")),
    Rule("Hopper", layer(SMALL), layer(SMALL), H100, A100),
    Rule("channels first", layer(SMALL), layer(SMALL, "fp16-NHWC")),
    Rule("16 bits or TF32", layer(SMALL, "fp32-NCHW") + "-tf32", layer(SMALL, "fp32-NCHW")),
    Rule("multiples of 4 bytes", layer("i4x6-f3x3-p1x1-s1x1-d1x1"), layer("i4x7-f3x3-p1x1-s1x1-d1x1")),
    Rule("multiples of 4 bytes", layer("i4x8-f3x3-p1x1-s2x2-d1x1"), layer("i4x6-f3x3-p1x1-s2x2-d1x1")),
    Rule("multiples of 4 bytes", layer(SMALL) + "-align4", layer(SMALL) + "-align2"),
    Rule("9 taps", layer("i1x16-f1x9-p0x4-s1x1-d1x1"), layer("i1x16-f1x11-p0x5-s1x1-d1x1")),
    Rule("span 64", layer("i1x16-f1x3-p0x32-s1x1-d1x32"), layer("i1x16-f1x3-p0x33-s1x1-d1x33")),
    Rule("stride of 4", layer("i1x40-f1x4-p0x0-s1x4-d1x1"), layer("i1x40-f1x5-p0x0-s1x5-d1x1")),
    Rule("2^29", layer("i1024x524288-f1x3-p0x1-s1x1-d1x1"), layer("i1025x524288-f1x3-p0x1-s1x1-d1x1")),
    Rule("1x1", layer("i4x8-f3x1-p1x0-s1x1-d1x1"), layer("i4x8-f1x1-p0x0-s1x1-d1x1")),
]


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_rule(rule):
    check_rules(LINES, [rule])


@pytest.mark.parametrize("runner", RUNNERS[1:])
@pytest.mark.parametrize("name", LAYERS)
def test_each_arrangement_is_right(name, runner):
    problem, (device, run) = Problem.parse(f"bwd-weights-{LAYERS[name]}"), device_and_run(runner)
    if device.compute_capability != 90:
        pytest.skip("needs Hopper")
    operands = random_operands(problem)
    configs = {config["arrangement"]: config for config in reversed(LINES.candidates(problem, device))}
    assert len(configs) > 1
    for config in configs.values():
        result = run(LINES.plan(problem, device, config), problem, device, operands)["w"]
        assert compare(problem, operands, result, convolve(problem, operands)), config


def test_a_nan_that_no_window_covers_stays_out():
    problem = Problem.parse(layer("i6x18-f3x2-p0x0-s2x3-d1x1"))
    operands = random_operands(problem)
    operands["x"][..., 5, :] = operands["x"][..., 17] = np.nan
    plan = LINES.plan(problem, H100, LINES.default_config(problem, H100))
    assert np.isfinite(run_plan(plan, problem, H100, operands)).all()


def test_no_split_sums_more_products_than_tensor_cores_keep_accurate():
    device = NAMED_DEVICES["h100"]
    problem = Problem.parse("bwd-weights-bf16-NCHW-n64-c512-k512-g1-i256x256-f3x3-p1x1-s1x1-d1x1")
    for config in LINES.configs(problem, device)[::20]:
        launch, _ = LINES.plan(problem, device, config).steps
        assert launch.params["splits"] * MAX_TENSOR_TERMS >= 64 * 256 * 256
