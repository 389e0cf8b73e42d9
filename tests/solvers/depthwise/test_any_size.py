"""A layer whose sizes keep changing needs one depthwise binary, and `direct` never more than one."""

from dataclasses import replace
from random import Random

import pytest

from solvers import Problem, registry
from solvers.buffers import DIRECTIONS
from solvers.reference import compare, convolve, random_operands
from tests.contract.covering import covering_cases
from tests.emulator import H100, run_plan

DEPTHWISE, DIRECT = (registry.all_solvers()[name] for name in ("depthwise", "direct"))
LAYERS = [
    "fwd-fp16-NCHW-n2-c96-k96-g96-i1x700-f1x7-p0x3-s1x1-d1x1",
    "fwd-bf16-NCHW-n8-c96-k96-g96-i56x56-f3x3-p1x1-s1x1-d1x1",
    "fwd-fp16-NHWC-n8-c192-k192-g192-i56x56-f5x5-p2x2-s2x2-d1x1",
]


@pytest.mark.parametrize("solver", [DEPTHWISE, DIRECT], ids=lambda solver: solver.name)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("key", LAYERS)
def test_new_sizes_bring_no_new_kernel(key, direction, solver):
    layer, chance = replace(Problem.parse(key), direction=direction), Random(0)
    config, kernels = solver.default_config(layer, H100), set()
    for _ in range(40):
        sizes = [size if size == 1 else chance.randrange(size // 2, 2 * size) for size in layer.input]
        kernels.add(solver.plan_for_any_size(replace(layer, input=sizes, output=()), H100, config).kernels[0])
    assert len(kernels) == 1


def test_the_kernels_for_any_size_are_right():
    for problem, _, config in covering_cases(DEPTHWISE, H100, 10, problems=30):
        operands, plan = random_operands(problem), DEPTHWISE.plan_for_any_size(problem, H100, config)
        result = run_plan(plan, problem, H100, operands)
        assert compare(problem, operands, result, convolve(problem, operands)), f"{problem} {config}"
