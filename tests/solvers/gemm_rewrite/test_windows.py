"""Layers with larger filters that are plain GEMMs."""

import itertools

import numpy as np
import pytest

from solvers.buffers import DIRECTIONS
from solvers.device import CPU
from solvers.gemm_rewrite.gemm import windows_are_runs
from solvers.problem import Problem
from solvers.registry import all_solvers
from tests.emulator import H100, check, needs_compiler

SOLVER = all_solvers()["gemm-rewrite"]
LAYERS = (
    "bf16-NCDHW-n9-c3-k8-g1-i2x4x4-f2x4x4-p0x0x0-s2x4x4-d1x1x1",
    "fp32-NHWC-n5-c3-k8-g1-i3x4-f3x4-p0x0-s1x1-d1x1",
    "fp16-NHWC-n2-c3-k8-g1-i3x20-f1x4-p0x0-s1x4-d1x1",
    "fp16-NCHW-n3-c1-k6-g1-i1x40-f1x8-p0x0-s1x8-d1x1",
)


@needs_compiler
@pytest.mark.parametrize("device", [CPU, H100], ids=["cpu", "h100"])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layer", LAYERS)
def test_layer(layer, direction, device):
    problem = Problem.parse(f"{direction}-{layer}")
    assert SOLVER.is_applicable(problem, device)
    check(SOLVER, problem, device)


def test_the_rule_agrees_with_where_the_windows_lie():
    axes = [
        (size, taps, stride) for size in (1, 2, 4) for taps in (1, 2, 4) for stride in (1, 2) if taps <= size
    ]
    for last, c, height, width in itertools.product((False, True), (1, 2), axes, axes):
        size, taps, stride = zip(height, width, strict=True)
        problem = Problem(channels_last=last, n=1, c=c, k=2, input=size, filter=taps, stride=stride)
        places = np.arange(problem.elements("x"))
        x = places.reshape(*size, c) if last else places.reshape(c, *size).transpose(1, 2, 0)
        windows = np.lib.stride_tricks.sliding_window_view(x, (*taps, c))[:: stride[0], :: stride[1], 0]
        in_order = windows if last else windows.transpose(0, 1, 4, 2, 3)
        assert windows_are_runs(problem) == np.array_equal(in_order.ravel(), places), problem


def test_a_transposed_layer_with_a_bias_is_left_to_others_on_a_gpu():
    assert SOLVER.is_applicable(Problem.parse(f"fwd-{LAYERS[2]}-bias"), H100)
    assert "each tap" in SOLVER.is_applicable(Problem.parse(f"bwd-data-{LAYERS[2]}-bias"), H100).reason
