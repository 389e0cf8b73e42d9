"""A NaN reaches just the results that depend on it, in dense and depthwise layers and in separate patches."""

import numpy as np
import pytest

from solvers import Problem, registry
from solvers.reference import convolve, random_operands
from tests.emulator import H100, needs_compiler, run_plan

pytestmark = needs_compiler

LAYERS = {
    "patches": "fwd-bf16-NCHW-n2-c3-k16-g1-i28x42-f14x14-p0x0-s14x14-d1x1",
    "padded patches": "fwd-bf16-NCHW-n2-c3-k16-g1-i14x22-f4x4-p1x1-s4x4-d1x1",
    "patches with gaps": "fwd-bf16-NHWC-n2-c3-k16-g1-i12x20-f3x3-p0x0-s4x4-d1x1",
    "the gradient of patches": "bwd-data-bf16-NCHW-n2-c3-k16-g1-i14x22-f4x4-p1x1-s4x4-d1x1",
    "the gradient of patches with gaps": "bwd-data-bf16-NCHW-n2-c3-k16-g1-i12x20-f3x3-p0x0-s4x4-d1x1",
    "the filter's gradient": "bwd-weights-bf16-NCHW-n2-c3-k16-g1-i12x20-f3x3-p0x0-s4x4-d1x1",
    "strided, channels first": "fwd-bf16-NCHW-n2-c16-k16-g1-i12x20-f3x3-p1x1-s2x2-d1x1",
    "its gradient": "bwd-data-bf16-NCHW-n2-c16-k16-g1-i12x20-f3x3-p1x1-s2x2-d1x1",
    "depthwise": "fwd-bf16-NHWC-n2-c16-k16-g16-i12x60-f3x17-p1x8-s1x1-d1x1",
    "frames of a signal": "fwd-fp32-NCHW-n2-c1-k8-g1-i1x400-f1x17-p0x0-s1x20-d1x1",
}


def plans(problem):
    """Each solver's best-ranked config for each way of lowering the problem."""
    for solver in registry.applicable(problem, H100):
        configs = solver.ranked(problem, H100, solver.configs(problem, H100))
        ways = {(config.get("windows"), config.get("interleave")): config for config in reversed(configs)}
        yield from ((solver.name, config, solver.plan(problem, H100, config)) for config in ways.values())


@pytest.mark.parametrize("name", LAYERS)
def test_a_nan_does_not_spread(name):
    problem = Problem.parse(LAYERS[name])
    operands = random_operands(problem)
    spoiled = operands["y" if problem.direction == "bwd-data" else "x"]
    stride = 1 if problem.direction == "bwd-data" else problem.stride[2]
    for image, column in enumerate((stride, 2 * stride - 1)):  # at both ends of a patch
        spoiled[image, 0, 0, min(1, spoiled.shape[3] - 1), column] = np.nan
    expected = np.isnan(convolve(problem, operands))
    assert 0 < expected.mean() < 0.5
    for solver, config, plan in plans(problem):
        found = np.isnan(run_plan(plan, problem, H100, operands).astype(np.float32))
        assert (found == expected).all(), (solver, config)
