"""The CPU solvers' rules, and what random problems do not reach."""

import math

import numpy as np
import pytest

from solvers import Problem, registry
from solvers.cpu.im2col import Im2colGemm
from solvers.device import CPU
from tests.emulator import H100, check, run_plan
from tuner.contract import Rule, check_rules

SMALL = "fwd-fp32-NCHW-n2-c3-k4-g1-i5x5-f3x3-p1x1-s1x1-d1x1"


def test_im2col_runs_on_the_cpu_only():
    check_rules(Im2colGemm(), [Rule("CPU only", SMALL, SMALL, device=CPU, refused_device=H100)])


@pytest.mark.parametrize("direction", ["fwd", "bwd-data", "bwd-weights"])
@pytest.mark.parametrize(
    "shape",
    [
        "NCHW-n7-c16-k4-g2-i13x13-f3x3-p1x1-s1x1-d1x1",
        "NHWC-n2-c16-k4-g1-i47x45-f3x3-p2x1-s2x1-d1x2",
        "NCHW-n1-c64-k2-g1-i2x700-f2x5-p1x3-s1x2-d1x1",
        "NDHWC-n1-c8-k2-g1-i9x10x10-f3x3x3-p1x1x1-s1x1x1-d1x1x1",
    ],
    ids=["images", "rows", "columns", "depths"],
)
def test_im2col_blocks_meet_along_each_axis(direction, shape):
    check(Im2colGemm(), Problem.parse(f"{direction}-fp32-{shape}"), CPU, {"block_kib": 256})


@pytest.mark.parametrize(
    "key",
    [
        "bwd-weights-fp32-NCHW-n4-c1-k1-g1-i512x512-f1x1-p0x0-s1x1-d1x1",
        "fwd-fp32-NCHW-n1-c1-k2-g1-i1x4100-f1x4096-p0x0-s1x1-d1x1",
        "fwd-int8-NHWC-n1-c20000-k4-g1-i2x2-f1x1-p0x0-s1x1-d1x1",
        "fwd-fp32-NCHW-n1-c2-k2-g1-i3x3-f3x3-p1000000000x1-s1000000000x1-d1x1",
    ],
)
def test_long_sums_and_vast_padding(key):
    problem = Problem.parse(key)
    for solver in registry.applicable(problem, CPU):
        check(solver, problem, CPU)


def test_gelu_is_the_exact_one_also_in_its_tail():
    values = np.linspace(-9, 9, 181, dtype=np.float32)
    problem = Problem(n=1, c=1, k=1, input=(values.size,), filter=(1,), activation="gelu")
    expected = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in values.tolist()]
    for solver in registry.applicable(problem, CPU):
        plan = solver.plan(problem, CPU, solver.default_config(problem, CPU))
        result = run_plan(plan, problem, CPU, {"x": values, "w": 1})
        np.testing.assert_allclose(result.ravel(), expected, rtol=3e-7)
