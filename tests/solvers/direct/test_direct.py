"""`direct` refuses nothing, so its table holds the problems at the edges of what is valid."""

import numpy as np
import pytest

from solvers import Problem
from solvers.cuda.params import pack_params
from solvers.device import CPU, NAMED_DEVICES
from solvers.direct.solver import Direct
from solvers.reference import compare, convolve
from tests.emulator import H100, check, run_plan

EDGES = {
    "padding and stride near 2^30": "fwd-fp16-NCHW-n1-c2-k2-g1-i3x3-f3x3-p1000000000x1-s1000000000x1-d1x1",
    "phase arithmetic past 2^31": "bwd-data-fp32-NCHW-n1-c1-k2-g1-i1x9-f1x3-p0x99993-s1x100003-d1x99991",
    "stride and dilation share a factor": "bwd-data-fp32-NHWC-n2-c6-k8-g2-i19x23-f4x5-p3x7-s4x6-d6x4-bias",
    "outputs past the input": "bwd-weights-bf16-NCHW-n2-c5-k6-g1-i4x5-f2x3-p0x1-s2x1-d1x1-o5x9",
    "pointers off by one": "fwd-int8-NHWC-n2-c16-k16-g1-i5x5-f3x3-p1x1-s1x1-d1x1-bias-residual-relu6-align1",
}


@pytest.mark.parametrize("device", [CPU, H100], ids=["cpu", "gpu"])
@pytest.mark.parametrize("key", EDGES.values(), ids=EDGES)
def test_edges_of_what_is_valid(key, device):
    check(Direct(), Problem.parse(key), device)


@pytest.mark.parametrize(
    "key",
    [
        "fwd-fp32-NCHW-n1-c1-k1-g1-i1x100003-f1x100000-p0x0-s1x1-d1x1",
        "bwd-weights-fp32-NCHW-n1-c1-k1-g1-i1x400000-f1x1-p0x0-s1x1-d1x1",
    ],
)
def test_long_sums_keep_fp32_accuracy(key):
    """Terms of one sign are the worst for a single chain of additions."""
    problem, generator = Problem.parse(key), np.random.default_rng(0)
    operands = {name: 1 + generator.random(problem.shape(name), np.float32) for name in problem.inputs}
    result = run_plan(Direct().plan(problem, H100, {"channels": 1, "lanes": 1}), problem, H100, operands)
    assert compare(problem, operands, result, convolve(problem, operands)).error < 3e-7


def test_split_sums_do_not_depend_on_the_order_of_threads():
    problem = Problem.parse("bwd-weights-fp32-NHWC-n4-c3-k5-g1-i20x20-f3x3-p1x1-s1x1-d1x1-deterministic")
    config = {"channels": 4, "lanes": 8}
    assert Direct().workspace_bytes(problem, H100, config) > 0
    check(Direct(), problem, H100, config)


def test_the_grid_covers_the_largest_result():
    problem = Problem(n=2**20, c=1, k=1, input=(2**10, 2**10), filter=(1, 1))
    (launch,) = Direct().plan(problem, NAMED_DEVICES["h100"], {"channels": 1, "lanes": 1}).steps
    assert launch.grid[0] < 2**31 and launch.grid[0] * launch.grid[1] * launch.threads >= 2**40
    assert (2**40).to_bytes(8, "little") in pack_params(launch).data
