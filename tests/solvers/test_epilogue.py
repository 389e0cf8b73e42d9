"""Scales, live batch norms and call-time scalars, in every solver that finishes its own results."""

from dataclasses import replace

import numpy as np
import pytest

from solvers import Plan, Problem
from solvers.norm import with_norm
from solvers.reference import NUMPY_DTYPES, compare, convolve, random_operands
from tests.solvers.runs import RUNNERS, results

LAYERS = {
    "pointwise": "fwd-fp16-NHWC-n2-c32-k40-g1-i7x9-f1x1-p0x0-s1x1-d1x1-bias-residual-scale-leaky_relu",
    "depthwise": "fwd-bf16-NHWC-n2-c24-k24-g24-i9x9-f3x3-p1x1-s1x1-d1x1-bias-scale-hardswish",
    "planes": "fwd-fp32-NCHW-n1-c6-k12-g3-i9x10-f3x3-p1x1-s2x2-d1x1-bias-scale-relu",
    "transposed": "bwd-data-fp16-NCHW-n2-c4-k24-g1-i12x16-f4x4-p1x1-s2x2-d1x1-bias-residual-scale-gelu_tanh",
    "long sums": "fwd-bf16-NHWC-n1-c512-k24-g1-i4x4-f3x3-p1x1-s1x1-d1x1-bias-scale",
}
LATE = [
    "fwd-fp16-NHWC-n2-c32-k40-g1-i7x9-f1x1-p0x0-s1x1-d1x1-bias-residual-relu-lateresidual",
    "fwd-bf16-NHWC-n2-c24-k24-g24-i9x9-f3x3-p1x1-s1x1-d1x1-bias-residual-scale-hardswish-lateresidual",
    "fwd-fp32-NCHW-n1-c64-k64-g1-i4x4-f3x3-p1x1-s1x1-d1x1-bias-residual-scale-silu-lateresidual",
    "fwd-bf16-NHWC-n2-c24-k24-g24-i9x9-f3x3-p1x1-s1x1-d1x1-bias-residual-latescale",
    "bwd-data-fp16-NCHW-n2-c4-k24-g1-i12x16-f4x4-p1x1-s2x2-d1x1-residual-latescale",
]


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("key", LATE)
def test_a_late_step(runner, key):
    problem = Problem.parse(key)
    operands = random_operands(problem) | {"gain": -1.5}
    exact = convolve(replace(problem, residual=False), operands) + operands["residual"]
    exact *= -1.5 if problem.late_scale else 1
    np.testing.assert_allclose(convolve(problem, operands), exact)
    for name, result in results(runner, problem, operands):
        assert (verdict := compare(problem, operands, result, exact)), f"{name}: {verdict}"
    assert problem.key == key and problem.plainer_problems()[0].key == key.rpartition("-")[0]


def folded(norm):
    """In float64."""
    exact = {name: np.asarray(values, np.float64) for name, values in norm.items()}
    scale = exact.get("norm_weight", 1) / np.sqrt(exact["variance"] + exact["epsilon"])
    return {
        "scale": scale,
        "bias": (exact.get("bias", 0) - exact["mean"]) * scale + exact.get("norm_bias", 0),
    }


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_norm_is_applied_from_its_own_tensors(runner, layer):
    problem = Problem.parse(LAYERS[layer])
    channels, generator = problem.shape("bias"), np.random.default_rng(0)
    operands = random_operands(replace(problem, scale=False, bias=False)) | {"negative_slope": 0.3}
    for dtypes in (
        dict.fromkeys(("bias", "norm_weight", "norm_bias", "mean", "variance"), problem.dtype),
        {
            "bias": problem.dtype,
            "norm_weight": "fp32",
            "norm_bias": "fp32",
            "mean": "fp32",
            "variance": "fp32",
        },
        {"mean": "fp32", "variance": problem.dtype},
    ):
        norm = {
            name: generator.uniform(-2 * (name != "variance"), 2, channels).astype(NUMPY_DTYPES[dtype])
            for name, dtype in dtypes.items()
        } | {"epsilon": 0.25}
        equivalent = operands | folded(norm)
        exact = convolve(problem, equivalent)
        for name, result in results(runner, problem, operands | norm, dtypes):
            assert (verdict := compare(problem, equivalent, result, exact)), f"{name} {dtypes}: {verdict}"


@pytest.mark.parametrize("runner", RUNNERS)
def test_the_shift_is_not_rounded_to_16_bits(runner):
    problem = Problem.parse("fwd-bf16-NHWC-n1-c16-k16-g16-i4x4-f1x1-p0x0-s1x1-d1x1-bias-scale")
    operands = {"x": np.full(problem.shape("x"), 1000), "w": np.ones(problem.shape("w")), "epsilon": 0}
    operands |= {"mean": np.full(16, 999.25, np.float32), "variance": np.ones(16, np.float32)}
    for name, result in results(runner, problem, operands, {"mean": "fp32", "variance": "fp32"}):
        assert (result == 0.75).all(), name


@pytest.mark.parametrize(
    ("fields", "dtypes", "cause"),
    [
        ({"scale": False}, {"mean": "fp32", "variance": "fp32"}, "takes the place of a scale"),
        ({}, {"mean": "fp32"}, "a mean and a variance"),
        ({}, {"mean": "fp32", "variance": "fp32", "scale": "fp32"}, "at most"),
        ({}, {"mean": "bf16", "variance": "fp32"}, "mean must be fp32"),
    ],
)
def test_a_norm_that_does_not_fit_is_refused(fields, dtypes, cause):
    problem = replace(Problem.parse(LAYERS["pointwise"]), **fields)
    with pytest.raises((ValueError, TypeError), match=cause):
        with_norm(Plan(()), problem, dtypes)
