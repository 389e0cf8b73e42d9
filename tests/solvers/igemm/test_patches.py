"""Strided backward-data by depth-to-space."""

import pytest

from solvers.igemm.patches import DEPTH_TO_SPACE
from solvers.igemm.tiles import Misfit
from solvers.problem import Problem
from solvers.registry import select
from tests.emulator import H100, check, needs_compiler

# Each with whether w is read where it lies.
LAYERS = {
    "inverse STFT": ("fp16-NCHW-n2-c1-k18-g1-i1x1024-f1x512-p0x0-s1x128-d1x1", True),
    "a hop that does not divide the window": (
        "fp32-NCHW-n2-c1-k18-g1-i1x1040-f1x400-p0x200-s1x160-d1x1",
        False,
    ),
    "patches, with pixels left over": ("fp16-NHWC-n2-c3-k24-g1-i83x90-f40x40-p0x0-s40x40-d1x1", True),
    "patches of channels first": ("bf16-NCHW-n1-c3-k24-g1-i32x128-f4x8-p0x0-s4x8-d1x1", True),
    "an upsampler": ("fp16-NCHW-n1-c5-k16-g1-i1x72-f1x16-p0x4-s1x8-d1x1-bias-residual-relu", False),
    "groups, dilation and three axes": (
        "fp16-NDHWC-n1-c4-k10-g2-i7x6x11-f3x2x4-p1x0x5-s2x1x3-d1x2x2-bias",
        False,
    ),
    "patches that start with dx": ("fp16-NCHW-n2-c24-k16-g2-i7x16-f3x5-p1x3-s2x2-d1x1-bias", False),
    "dx within one patch": ("fp16-NCHW-n1-c2-k16-g1-i1x30-f1x200-p0x90-s1x200-d1x1", False),
}


@needs_compiler
@pytest.mark.parametrize("solver", select("igemm-v4r1-bwd-data"), ids=lambda solver: solver.name)
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, solver):
    key, in_place = LAYERS[name]
    problem = Problem.parse(f"bwd-data-{key}")
    assert solver.is_applicable(problem, H100)
    config = next(each for each in solver.candidates(problem, H100) if each["interleave"] == DEPTH_TO_SPACE)
    assert solver.tiling(problem, H100, config).gemm.b.is_packed != in_place
    check(solver, problem, H100, config)


@pytest.mark.parametrize(("window", "store_vector"), [("f3x3-p1x1", 2), ("f2x2-p0x0", 2), ("f4x4-p1x1", 1)])
def test_a_stride_of_two_stores_pairs_unless_that_takes_a_further_tap(window, store_vector):
    solver = select("igemm-v4r1-bwd-data")[0]
    problem = Problem.parse(f"bwd-data-fp16-NCHW-n2-c64-k64-g2-i16x16-{window}-s2x2-d1x1")
    config = next(each for each in solver.candidates(problem, H100) if each["interleave"] == DEPTH_TO_SPACE)
    assert solver.plan(problem, H100, config).steps[-1].params["output"]["store_vector"] == store_vector


def test_a_config_with_phases_says_why_it_does_not_fit_a_large_stride():
    solver, problem = select("igemm-v4r1-bwd-data")[0], Problem.parse(f"bwd-data-{LAYERS['inverse STFT'][0]}")
    with pytest.raises(Misfit, match="72 phases"):
        solver.tiling(problem, H100, {**solver.default_config(problem, H100), "interleave": 0})
