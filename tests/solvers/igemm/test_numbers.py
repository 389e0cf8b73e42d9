"""What splitting fp32 into TF32 parts must not change."""

import numpy as np
import pytest

import tuner
from solvers.problem import Problem
from solvers.reference import convolve, random_operands
from solvers.registry import select
from tests.emulator import H100, needs_compiler, run_plan

pytestmark = needs_compiler


@pytest.mark.parametrize("solver", select("igemm-fwd"), ids=lambda solver: solver.name)
@pytest.mark.parametrize("suffix", ["", "-tf32"])
@pytest.mark.parametrize("operand", ["x", "w"])
def test_infinities_and_nans_come_out_as_in_plain_arithmetic(solver, suffix, operand):
    problem = Problem.parse(f"fwd-fp32-NHWC-n4-c4-k4-g1-i2x2-f1x1-p0x0-s1x1-d1x1{suffix}")
    operands = random_operands(problem)
    operands["x"][:, 1] = operands["w"][:, 1] = 0.5  # their low parts are zero
    all_ones_nan = np.array(0x7FFFFFFF, np.uint32).view(np.float32)  # rounding would carry into its sign
    for index, value in enumerate([np.inf, -np.inf, all_ones_nan]):
        operands[operand][index, index % 2] = value
    plan = solver.plan(problem, H100, solver.default_config(problem, H100))
    result = run_plan(plan, problem, H100, operands)
    with np.errstate(invalid="ignore"):
        exact = convolve(problem, operands)
    assert np.isinf(exact).any() and np.isnan(exact).any()
    np.testing.assert_allclose(result, exact, atol=1e-2)


@pytest.mark.gpu
def test_tf32_is_rounded_and_keeps_infinities_and_nans_on_the_gpu():
    import cupy

    values = [np.inf, -np.inf, np.array(0x7FFFFFFF, np.uint32).view(np.float32), 1 + 0.75 * 2**-10]
    x = np.zeros((1, 8, 8, 32), np.float32)
    x[0, 0, :4, 0] = values
    with tuner.options(only_solver="igemm"):
        y = tuner.conv_forward(
            cupy.asarray(x).transpose(0, 3, 1, 2), cupy.ones((32, 32, 1, 1), "f"), tf32=True
        )
    np.testing.assert_array_equal(y[0, 0, 0, :4].get(), [np.inf, -np.inf, np.nan, 1 + 2**-10])
