"""A norm's key, its operands, and MIOpenDriver's lines for it."""

import pickle
from dataclasses import fields, replace
from random import Random

import pytest

from solvers import Norm, Problem
from solvers.device import named_device
from solvers.problem import CLOSE_DISTANCE
from solvers.reference import NormReference

BATCH = Norm(dtype="bf16", n=8, c=16, pixels=49, weight=True, bias=True, running=True)
SHAPE = "-n 8 -c 16 -H 7 -W 7"


def test_a_key_holds_every_field():
    for problem in (NormReference.random_problem(Random(seed)) for seed in range(500)):
        for copy in (Problem.parse(problem.key), pickle.loads(pickle.dumps(problem))):
            assert all(getattr(copy, field.name) == getattr(problem, field.name) for field in fields(Norm))


def test_keys_stay_as_they_are_stored():
    assert BATCH.key == "norm-fwd-bf16-NCHW-batch-n8-c16-i49-weight-bias-running"
    assert (
        replace(BATCH, training=False).key == "norm-fwd-bf16-NCHW-batch-n8-c16-i49-eval-weight-bias-running"
    )
    full = replace(
        BATCH, direction="bwd", kind="group", groups=4, running=False, channels_last=True, residual=True,
        activation="silu", parameter_gradients=True, parameter_dtype="bf16", statistics_dtype="bf16",
        out_dtype="fp32", alignment_bytes=4,
    )  # fmt: skip
    suffixes = "weight-bias-residual-silu-gradients-parambf16-statbf16-outfp32-align4"
    assert full.key == f"norm-bwd-bf16-NHWC-group-n8-c16-g4-i49-{suffixes}"


@pytest.mark.parametrize(
    ("common", "unseen"),
    [
        ({"n": 1, "running": False}, {"kind": "group", "groups": 16}),
        ({"pixels": 1}, {"channels_last": True}),
        ({}, {"parameter_gradients": True, "out_dtype": "bf16"}),
        ({"direction": "bwd"}, {"residual": True, "bias": False, "running": False}),
        ({"direction": "bwd", "residual": True, "activation": "relu"}, {"bias": False}),
        ({"weight": False, "bias": False, "running": False}, {"parameter_dtype": "bf16"}),
    ],
)
def test_equal_norms_are_equal_problems(common, unseen):
    assert replace(BATCH, **common | unseen) == replace(BATCH, **common)


@pytest.mark.parametrize(
    ("changes", "inputs", "written"),
    [
        ({}, "x weight bias", "y mean inverse_deviation running_mean running_variance"),
        ({"training": False}, "x weight bias running_mean running_variance", "y mean inverse_deviation"),
        ({"kind": "pixel", "running": False}, "x weight bias", "y"),
        (
            {"direction": "bwd", "parameter_gradients": True},
            "x dy weight mean inverse_deviation",
            "dx dweight dbias",
        ),
        ({"direction": "bwd", "training": False}, "x dy weight running_mean running_variance", "dx"),
        (
            {"direction": "bwd", "residual": True, "activation": "relu"},
            "x dy y weight mean inverse_deviation",
            "dx dresidual",
        ),
        (
            {"direction": "bwd", "residual": True, "activation": "silu"},
            "x dy residual weight affine mean inverse_deviation",
            "dx dresidual",
        ),
    ],
)
def test_operands(changes, inputs, written):
    problem = replace(BATCH, **changes)
    assert (problem.inputs, problem.written) == (tuple(inputs.split()), tuple(written.split()))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"parameter_dtype": "fp16"}, "parameter_dtype must be one of"),
        ({"out_dtype": "fp16"}, "out_dtype must be one of"),
        ({"c": 0}, "c must be between"),
        ({"kind": "group"}, "no running statistics"),
        ({"kind": "group", "running": False, "groups": 5}, "must divide"),
        ({"kind": "pixel", "running": False, "direction": "bwd"}, "forward only"),
        ({"n": 1, "pixels": 1}, "more than one value"),
        ({"n": 2**20, "pixels": 2**20}, "2\\^40 elements"),
        ({"alignment_bytes": 1}, "alignment_bytes must be"),
    ],
)
def test_bad_fields_are_named(changes, cause):
    with pytest.raises(ValueError, match=cause):
        replace(BATCH, **changes)


@pytest.mark.parametrize(
    ("line", "key"),
    [
        (
            f"./bin/MIOpenDriver bnormfp16 {SHAPE} -m 1 --forw 1 -b 0 -s 1 -r 1",
            "fwd-fp16-NCHW-batch-n8-c16-i49-weight-bias-running",
        ),
        (
            f"bnormbfp16 {SHAPE} -m 1 --forw 0 -b 1 -r 1 --layout NHWC",
            "bwd-bf16-NHWC-batch-n8-c16-i49-weight-gradients",
        ),
        (
            f"bnorm {SHAPE} -D 3 -m 1 --forw 2 -b 0 -s 1",
            "fwd-fp32-NCHW-batch-n8-c16-i147-eval-weight-bias-running",
        ),
        (
            f"bnorm {SHAPE} -b 1 -t 1",
            "bwd-fp32-NCHW-batch-n8-c784-i1-weight-gradients",
        ),  # the driver's defaults
    ],
)
def test_driver_lines(line, key):
    assert Problem.parse(line).key == f"norm-{key}"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"MIOpenDriver bnormint8 {SHAPE}", "first word must be"),
        (f"bnorm {SHAPE} -k 4", "unknown flag '-k'"),
        (f"bnorm {SHAPE} 4", "stray word '4'"),
        (f"bnorm {SHAPE} -m", "-m has no value"),
        (f"bnorm {SHAPE} --forw 3", "--forw 3 is not supported"),
        (f"bnorm {SHAPE} -H -7 -W -7", "must be at least 1"),
        (f"bnorm {SHAPE} -L CHWN", "layout must be one of"),
        ("bnorm -m 1", "no shape flag"),
        ("norm-fwd-fp16-NCHW-group-n8-c16-i49", "not a norm's key"),
    ],
)
def test_bad_texts_are_named(text, cause):
    with pytest.raises(ValueError, match=cause):
        Problem.parse(text)


def test_the_floor_reads_a_large_x_twice_and_a_small_one_once():
    h100 = named_device("h100")
    for n, passes in ((2**13, 2), (2**23, 3)):
        problem = replace(BATCH, n=n)
        assert problem.floor_us(h100) == pytest.approx(
            passes * problem.size_bytes("x") / h100.bytes_per_us, 0.01
        )


def test_another_batch_is_close_and_another_layout_is_not():
    def distance(**changes):
        here, there = (Norm.position(problem.key) for problem in (BATCH, replace(BATCH, **changes)))
        return sum(abs(a - b) for a, b in zip(here, there, strict=True))

    assert distance(n=16) == pytest.approx(1)
    assert distance(channels_last=True) > CLOSE_DISTANCE
    assert replace(BATCH, n=16, pixels=64).without_sizes == BATCH.without_sizes
