"""Keys are stored for good: no key in this file may ever change."""

import itertools
import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from solvers.buffers import DIRECTIONS
from solvers.ops.conv import ACTIVATIONS
from solvers.problem import Problem

LAYER = {"n": 8, "c": 16, "k": 32, "input": (14, 14), "filter": (3, 3)}
SHAPE = "n8-c16-k32-g1-i14x14-f3x3-p0x0-s1x1-d1x1"


def layer(**changes):
    return Problem(**LAYER | changes)


@st.composite
def descriptions(draw):
    rank = draw(st.integers(1, 3))
    groups = draw(st.integers(1, 2))
    direction = draw(st.sampled_from(DIRECTIONS))
    limits = {"input": (1, 6), "filter": (1, 3), "pad": (0, 2), "stride": (1, 4), "dilation": (1, 2)}
    fields = {name: draw(st.tuples(*[st.integers(*limit)] * rank)) for name, limit in limits.items()}
    axes = zip(*fields.values(), strict=True)
    output = tuple((i + 2 * p + draw(st.integers(0, 1)) - d * (f - 1) - 1) // s + 1 for i, f, p, s, d in axes)
    assume(min(output) > 0)
    return fields | {
        "output": output,
        "direction": direction,
        "dtype": draw(st.sampled_from(["fp32", "fp16", "bf16"])),
        "channels_last": draw(st.booleans()),
        "n": draw(st.integers(1, 2)),
        "c": groups * draw(st.integers(1, 2)),
        "k": groups * draw(st.integers(1, 2)),
        "groups": groups,
        "bias": direction != "bwd-weights" and draw(st.booleans()),
        "residual": direction == "fwd" and draw(st.booleans()),
        "activation": draw(st.sampled_from([None, *ACTIVATIONS])) if direction == "fwd" else None,
        "tf32": draw(st.booleans()),
        "deterministic": draw(st.booleans()),
        "alignment_bytes": draw(st.sampled_from([4, 8, 16])),
    }


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({}, f"fwd-fp32-NCHW-{SHAPE}"),
        ({"direction": "bwd-data", "dtype": "fp16", "channels_last": True}, f"bwd-data-fp16-NHWC-{SHAPE}"),
        ({"direction": "bwd-weights", "dtype": "bf16"}, f"bwd-weights-bf16-NCHW-{SHAPE}"),
        (
            {"dtype": "int8", "activation": "relu6", "alignment_bytes": 1},
            f"fwd-int8-NCHW-{SHAPE}-relu6-align1",
        ),
        (
            dict(
                bias=True, residual=True, activation="gelu", tf32=True, deterministic=True, alignment_bytes=4
            ),
            f"fwd-fp32-NCHW-{SHAPE}-bias-residual-gelu-tf32-deterministic-align4",
        ),
        (
            dict(groups=4, input=(9, 11), filter=(3, 2), pad=(1, 0), stride=(2, 3), dilation=(1, 2)),
            "fwd-fp32-NCHW-n8-c16-k32-g4-i9x11-f3x2-p1x0-s2x3-d1x2",
        ),
        (dict(input=(50,), filter=(5,), pad=(2,)), "fwd-fp32-NCHW-n8-c16-k32-g1-i1x50-f1x5-p0x2-s1x1-d1x1"),
        (
            dict(input=(4, 5, 6), filter=(1, 2, 3), channels_last=True),
            "fwd-fp32-NDHWC-n8-c16-k32-g1-i4x5x6-f1x2x3-p0x0x0-s1x1x1-d1x1x1",
        ),
        (dict(output=(13, 12), bias=True), f"fwd-fp32-NCHW-{SHAPE}-o13x12-bias"),
    ],
)
def test_keys_are_spelled_for_good(changes, key):
    assert layer(**changes).key == key
    assert Problem.parse(f" {key}\n") == layer(**changes)


@pytest.mark.parametrize(
    ("common", "idle"),
    [
        ({"dtype": "fp16"}, {"tf32": True}),
        ({"dtype": "int8"}, {"deterministic": True, "tf32": True}),
        ({"filter": (1, 1)}, {"dilation": (2, 5)}),
        ({"input": (3, 3)}, {"stride": (2, 7)}),
        ({"input": (1, 1), "filter": (1, 1)}, {"channels_last": True}),
        ({"c": 1, "k": 1}, {"channels_last": True}),
        ({}, {"output": (12, 12)}),
        ({}, {"input": (1, 14, 14), "filter": (1, 3, 3), "stride": (2, 1, 1), "dilation": (3, 1, 1)}),
        ({"input": (1, 14), "filter": (1, 3)}, {"input": (14,), "filter": (3,)}),
        ({}, {"n": np.int64(8), "input": [np.int32(14), 14], "filter": np.array([3, 3])}),
        ({"bias": True}, {"bias": 1}),
    ],
)
def test_what_makes_no_difference_gives_one_key(common, idle):
    plain, other = layer(**common), layer(**common | idle)
    assert (plain, plain.key, hash(plain)) == (other, other.key, hash(other))


def test_each_real_difference_gives_another_key():
    changes = [
        {}, {"direction": "bwd-data"}, {"direction": "bwd-weights"}, {"dtype": "fp16"}, {"dtype": "bf16"},
        {"dtype": "int8"}, {"channels_last": True}, {"n": 16}, {"c": 32}, {"k": 16}, {"c": 32, "k": 16},
        {"groups": 2}, {"bias": True}, {"residual": True}, {"tf32": True}, {"deterministic": True},
        {"alignment_bytes": 8}, {"output": (13, 12)}, {"output": (11, 12)},
        *({"activation": name} for name in ACTIVATIONS),
        *({name: sizes} for name in ("filter", "pad", "stride", "dilation") for sizes in ((1, 2), (2, 1))),
        {"input": (1, 14, 14), "filter": (1, 3, 3), "pad": (1, 0, 0)},
        {"c": 1}, {"c": 1, "channels_last": True},
    ]  # fmt: skip
    assert len({layer(**change).key for change in changes}) == len(changes)


@given(descriptions())
def test_a_problem_survives_its_key_a_copy_and_a_pickle(fields):
    problem = Problem(**fields)
    for twin in (Problem.from_key(problem.key), replace(problem), pickle.loads(pickle.dumps(problem))):
        assert (twin, twin.key) == (problem, problem.key)


def taps_read(fields, axis):
    _, taps, pad, stride, dilation, output = (
        fields[name][axis] for name in ("input", "filter", "pad", "stride", "dilation", "output")
    )
    return [o * stride + t * dilation - pad for o, t in itertools.product(range(output), range(taps))]


@given(descriptions())
def test_normalising_keeps_the_elements_read_and_their_addresses(fields):
    problem = Problem(**fields)
    for axis in range(-len(fields["input"]), 0):
        assert taps_read(vars(problem), axis) == taps_read(fields, axis)
    for operand in "xwy":
        shape = problem.shape(operand)
        order = (0, 2, 3, 4, 1) if fields["channels_last"] else range(5)
        offsets = np.arange(problem.elements(operand)).reshape([shape[i] for i in order])
        expected = offsets.transpose(np.argsort(order))
        assert (np.tensordot(problem.strides(operand), np.indices(shape), 1) == expected).all()


def test_sizes():
    problem = layer(dtype="int8", groups=2, stride=(2, 2), bias=True)
    assert problem.shape("y") == (8, 32, 1, 6, 6)
    assert problem.flops == 2 * 8 * 32 * 36 * 9 * 8
    assert problem.total_bytes == 8 * 16 * 196 + 32 * 8 * 9 + 4 * 8 * 32 * 36 + 4 * 32
    assert layer(direction="bwd-data", bias=True).shape("bias") == (16,)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"n": 0}, "n must be between"),
        ({"k": 2**31}, "k must be between"),
        ({"n": 1.0}, "n must be an integer"),
        ({"c": True}, "c must be an integer"),
        ({"groups": 3}, "must divide"),
        ({"stride": (0, 1)}, "stride must be between"),
        ({"pad": (-1, 0)}, "pad must be between"),
        ({"pad": (1,)}, "pad must have 2 entries"),
        ({"filter": ()}, "filter must have 2 entries"),
        ({"input": (1, 1, 1, 1)}, "one to three"),
        ({"dilation": (7, 1)}, "larger than the padded input"),
        ({"pad": (2**30, 0)}, "padded input must be at most"),
        ({"n": 2**30}, "2\\^40 elements"),
        ({"dtype": "fp64"}, "dtype"),
        ({"direction": "bwd"}, "direction"),
        ({"activation": "tanh"}, "activation"),
        ({"dtype": "int8", "direction": "bwd-data"}, "forward only"),
        ({"dtype": "int8", "activation": "gelu"}, "integer"),
        ({"dtype": "fp8", "direction": "bwd-weights"}, "fp8 is forward only"),
        ({"direction": "bwd-weights", "residual": True}, "residual has no meaning"),
        ({"direction": "bwd-weights", "scale": True}, "scale has no meaning"),
        ({"dtype": "fp16", "out_dtype": "fp32"}, "out_dtype must be fp16 for fp16, not 'fp32'"),
        ({"dtype": "fp8", "out_dtype": "int8"}, "out_dtype must be fp32 or fp16 or bf16 or fp8"),
        ({"dtype": "int8", "scale": True, "out_dtype": "int32"}, "for int8 with a scale, not 'int32'"),
        ({"dtype": "int8", "activation": "hardswish"}, "neither a scale nor an out_dtype"),
        ({"direction": "bwd-weights", "bias": True}, "bias"),
        ({"alignment_bytes": 2}, "alignment_bytes"),
    ],
)
def test_an_impossible_problem_is_named(changes, words):
    with pytest.raises((ValueError, TypeError), match=words):
        layer(**changes)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "fwd",
        f"fwd-fp32-NCDHW-{SHAPE}",
        f"fwd-fp32-NCHW-{SHAPE}-relu-bias",
        f"fwd-fp32-NCHW-{SHAPE}-align0",
        f"fwd-fp32-NCHW-{SHAPE}-o0x0",
        f"fwd-fp32-NCHW-{SHAPE}x1",
        f"fwd-fp32-NCHW-{SHAPE}".replace("n8", "n\u0668"),
        f"fwd-fp32-NCHW-{SHAPE}".replace("n8", "n" + "9" * 5000),
        "conv -n 8 -c 16",
    ],
    ids=range(10),
)
def test_text_that_is_not_one_problem_is_refused(text):
    with pytest.raises(ValueError, match=r"."):
        Problem.parse(text)
