"""The four functions on the CPU, against PyTorch in float64."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tuner
from tuner.runtime import call, table
from tuner.runtime.layout import suggests_channels_last
from tuner.select import misses

RANDOM = np.random.default_rng(0)


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def normal(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


def channels_last(array):
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


def gapped(array):
    return np.repeat(array, 2, axis=-1)[..., ::2]


def reversed_in_memory(array):
    return array[:, ::-1].copy()[:, ::-1]


def unaligned(array):
    memory = np.zeros(array.nbytes + 1, np.uint8)
    view = np.ndarray(array.shape, array.dtype, memory, offset=1)
    view[...] = array
    return view


VIEWS = (np.ascontiguousarray, channels_last, np.asfortranarray, gapped, reversed_in_memory, unaligned)


def assert_close(result, exact):
    np.testing.assert_allclose(result, exact.detach().numpy(), rtol=1e-4, atol=1e-4)


@st.composite
def layers(draw):
    rank, groups = draw(st.integers(1, 3)), draw(st.integers(1, 2))

    def axes(least, most):
        return tuple(draw(st.integers(least, most)) for _ in range(rank))

    taps, dilation = axes(1, 3), axes(1, 2)
    padding = draw(st.sampled_from(["same", "valid", axes(0, 2), 1]))
    sizes = [d * (f - 1) + more for f, d, more in zip(taps, dilation, axes(1, 4), strict=True)]
    n, c, k = (draw(st.integers(1, 3)) for _ in range(3))
    stride = 1 if padding == "same" else axes(1, 3)
    options = dict(stride=stride, padding=padding, dilation=dilation, groups=groups)
    views = [draw(st.sampled_from(VIEWS)) for _ in range(3)]
    return (n, c * groups, *sizes), (k * groups, c, *taps), options, views


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=60)
@given(layers())
def test_every_direction_matches_pytorch_for_any_views(torch, layer):
    x_shape, w_shape, options, (x_view, w_view, dy_view) = layer
    x, w = normal(*x_shape), normal(*w_shape)
    exact_x, exact_w = (torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in (x, w))
    y = getattr(torch, f"conv{x.ndim - 2}d")(exact_x, exact_w, **options)
    dy = normal(*y.shape)
    y.backward(torch.tensor(dy).double())
    x, w, dy = x_view(x), w_view(w), dy_view(dy)
    assert_close(tuner.conv_forward(x, w, **options), y)
    assert_close(tuner.conv_backward_data(dy, w, x_shape, **options), exact_x.grad)
    assert_close(tuner.conv_backward_weights(x, dy, w_shape, **options), exact_w.grad)


@pytest.mark.parametrize(
    "options",
    [
        dict(stride=2, padding=1, output_padding=1),
        dict(stride=(3, 1), padding=(0, 2), output_padding=(2, 0), groups=2),
        dict(stride=1, dilation=3, output_padding=2),
        dict(stride=4, padding=3),
    ],
)
def test_transpose_matches_pytorch(torch, options):
    arrays = normal(2, 4, 5, 6), normal(4, 3, 3, 2), normal(3 * options.get("groups", 1))
    exact = torch.conv_transpose2d(*(torch.tensor(each).double() for each in arrays), **options)
    assert_close(tuner.conv_transpose(*arrays[:2], bias=arrays[2], **options), exact)


@pytest.mark.parametrize("activation", ["relu", "relu6", "silu", "gelu"])
def test_epilogue_on_cpu_tensors(torch, activation):
    x, w, bias, residual = map(torch.randn, [(2, 3, 6, 6), (4, 3, 3, 3), (4,), (2, 4, 4, 4)])
    x = x.contiguous(memory_format=torch.channels_last)
    y = tuner.conv_forward(x, w, bias=bias, residual=residual, activation=activation)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_close(y, getattr(torch.nn.functional, activation)(torch.conv2d(x, w, bias) + residual))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_accumulate_in_fp32(dtype):
    y = tuner.conv_forward(np.ones((1, 4096, 1), dtype), np.ones((1, 4096, 1), dtype))
    assert y.dtype == dtype and y.item() == 4096


def test_int8_is_exact_with_an_int32_epilogue():
    x, w = np.full((1, 2000, 2), -128, np.int8), np.full((2, 2000, 1), -127, np.int8)
    bias, residual = np.array([1, -(2**30)], np.int32), np.full((1, 2, 2), 2, np.int32)
    y = tuner.conv_forward(x, w, bias=bias, residual=residual, activation="relu")
    assert y.dtype == np.int32 and y.tolist() == [[[2000 * 128 * 127 + 3] * 2, [0, 0]]]


@pytest.mark.parametrize("x_shape", [(2, 4, 5, 5), (2, 1, 5, 5), (2, 4, 1, 1), (2, 4, 3, 5, 5), (2, 4, 5)])
@pytest.mark.parametrize("layout", [np.ascontiguousarray, channels_last])
def test_results_have_the_activations_layout(x_shape, layout):
    x = layout(normal(*x_shape))
    w = normal(6, x_shape[1], *[3] * (x.ndim - 2))
    y = tuner.conv_forward(x, w, padding=2)
    dx = tuner.conv_backward_data(y, w, x_shape, padding=2)
    dw = tuner.conv_backward_weights(x, y, w.shape, padding=2)
    for result in (y, dx, dw):
        assert (np.moveaxis(result, 1, -1) if layout is channels_last else result).flags.c_contiguous


@settings(max_examples=200)
@given(st.lists(st.integers(1, 3), min_size=4, max_size=4), st.permutations(range(4)))
def test_ambiguous_strides_are_read_as_pytorch_does(torch, shape, order):
    tensor = torch.empty(shape).permute(order)
    ours = suggests_channels_last(tensor.shape, tensor.stride())
    assert ours == torch.ops.aten.is_strides_like_format(tensor, torch.channels_last)


@pytest.mark.parametrize("view", VIEWS)
def test_out_is_filled_and_returned(view):
    x, w = normal(2, 3, 5, 5), normal(4, 3, 3, 3)
    out = view(normal(2, 4, 3, 3))
    assert tuner.conv_forward(x, w, out=out) is out
    np.testing.assert_array_equal(out, tuner.conv_forward(x, w))


def test_out_that_overlaps_an_input_never_reaches_a_kernel(monkeypatch):
    seen, load = [], call.load

    def spying(*arguments):
        run = load(*arguments)
        return lambda addresses, stream: (seen.append(addresses), run(addresses, stream))

    monkeypatch.setattr(call, "load", spying)
    memory, w = normal(4, 4, 5, 5), normal(4, 4, 3, 3)
    x = memory[:2]
    for out, is_direct in ((memory[2:], True), (memory[1:3], False), (x, False)):
        expected = tuner.conv_forward(x, w, padding=1, residual=x)
        tuner.conv_forward(x, w, padding=1, residual=x, out=out)
        np.testing.assert_array_equal(out, expected)
        assert (seen[-1][2] == out.ctypes.data) == is_direct


def test_empty_batches():
    x, w, dy = normal(0, 3, 5, 5), normal(4, 3, 3, 3), normal(0, 4, 3, 3)
    assert tuner.conv_forward(x, w).shape == dy.shape
    assert tuner.conv_backward_data(dy, w, x.shape).shape == x.shape
    np.testing.assert_array_equal(tuner.conv_backward_weights(x, dy, w.shape), np.zeros_like(w))


X, W, Y = normal(2, 4, 6, 6), normal(8, 4, 3, 3), normal(2, 8, 4, 4)
INT8 = dict(x=X.astype(np.int8), w=W.astype(np.int8))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        (dict(x=X.tolist()), TypeError, "x must be a NumPy"),
        (dict(w=None), TypeError, "w must be a NumPy"),
        (dict(x=X.astype(float), w=W.astype(float)), TypeError, "x has dtype float64"),
        (dict(x=X.astype(">f4")), TypeError, "x has dtype float32 .byte-swapped"),
        (dict(w=W.astype(np.float16)), TypeError, "w has dtype fp16"),
        (dict(x=X[0, 0]), ValueError, "x must be .N, C"),
        (dict(w=W[0]), ValueError, "w .* as many axes as x"),
        (dict(x=X[:, :3]), ValueError, "x has 3 channels"),
        (dict(x=X[:, :, :0]), ValueError, "x .* is empty"),
        (dict(stride=0), ValueError, "stride"),
        (dict(stride=1.0), TypeError, "stride"),
        (dict(stride=([1], 1)), TypeError, "stride"),
        (dict(stride=(1, 1, 1)), ValueError, "stride"),
        (dict(groups=True), TypeError, "groups"),
        (dict(groups=3), ValueError, "groups"),
        (dict(padding=-1), ValueError, "padding"),
        (dict(padding="full"), ValueError, "padding"),
        (dict(padding="same", stride=2), ValueError, "padding.*stride"),
        (dict(dilation=3), ValueError, "dilation, is larger"),
        (dict(dilation=None), TypeError, "dilation"),
        (dict(bias=normal(4)), ValueError, "bias must have shape"),
        (dict(bias=1.0), TypeError, "bias must be a NumPy"),
        (dict(residual=Y[:1]), ValueError, "residual must have shape"),
        (dict(activation="tanh"), ValueError, "activation"),
        (dict(tf32="no"), TypeError, "tf32"),
        (dict(out=X), ValueError, "out must have shape"),
        (dict(out=Y.astype(np.float16)), TypeError, "out has dtype"),
        (dict(out=np.broadcast_to(Y, Y.shape)), ValueError, "out must be writable"),
        (dict(INT8, bias=normal(8)), TypeError, "bias has dtype fp32, but must be int32"),
        (dict(INT8, activation="gelu"), ValueError, "no integer meaning"),
    ],
)
def test_a_bad_argument_is_named_even_after_a_good_call(changes, error, words):
    tuner.conv_forward(X, W)
    with pytest.raises(error, match=words):
        tuner.conv_forward(**dict(x=X, w=W) | changes)


@pytest.mark.parametrize(
    ("attempt", "error", "words"),
    [
        (lambda: tuner.conv_backward_data(Y, W, (2, 4, 7, 7)), ValueError, "dy must have shape"),
        (lambda: tuner.conv_backward_data(Y, W, 6), TypeError, "x_shape"),
        (lambda: tuner.conv_backward_data(Y, W, (6, 6)), ValueError, "x_shape"),
        (lambda: tuner.conv_backward_weights(X, Y, (8, 2, 3, 3)), ValueError, "w_shape"),
        (lambda: tuner.conv_backward_weights(INT8["x"], Y, W.shape), TypeError, "forward only"),
        (lambda: tuner.conv_transpose(Y, W, output_padding=1), ValueError, "output_padding"),
        (lambda: tuner.conv_transpose(Y, W, padding=3), ValueError, "padding .* leaves no output"),
        (lambda: tuner.conv_transpose(X, W), ValueError, "x has 4 channels"),
    ],
)
def test_bad_arguments_of_the_other_directions(attempt, error, words):
    with pytest.raises(error, match=words):
        attempt()


def test_unbatched_input_and_one_element_tuples():
    x, dy, sizes = X[0], Y[0], dict(stride=(1,), padding=(0,), dilation=[1])
    for found, expected in (
        (tuner.conv_forward(x, W, residual=dy, **sizes), tuner.conv_forward(X, W, residual=Y)[0]),
        (tuner.conv_forward(x, W, out=np.empty_like(dy)), tuner.conv_forward(X, W)[0]),
        (tuner.conv_transpose(dy, W, output_padding=(0,)), tuner.conv_transpose(Y, W)[0]),
        (tuner.conv_backward_data(dy, W, x.shape), tuner.conv_backward_data(Y, W, X.shape)[0]),
        (tuner.conv_backward_weights(x, dy, W.shape), tuner.conv_backward_weights(X[:1], Y[:1], W.shape)),
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, strict=True)


def test_memory_that_is_not_the_values(torch):
    x, w = torch.tensor(X), torch.tensor(W)
    expected = tuner.conv_forward(x, w)
    for _ in range(2):
        torch.testing.assert_close(tuner.conv_forward(torch._neg_view(x), w), -expected)
        torch.testing.assert_close(tuner.conv_forward(torch.complex(x, x).conj().imag, w), -expected)
        np.testing.assert_allclose(tuner.conv_forward(np.ma.masked_array(X), W), expected, rtol=1e-6)
        with pytest.raises(TypeError, match="x has masked values"):
            tuner.conv_forward(np.ma.masked_greater(X, 0), W)
    with pytest.raises(ValueError, match="out has the negative bit"):
        tuner.conv_forward(x, w, out=torch._neg_view(expected))
    with pytest.raises(ValueError, match="out must be writable, with separate memory"):
        tuner.conv_forward(x, w, out=torch.zeros(999).as_strided(expected.shape, (128, 16, 2, 1)))


def test_tensors_without_plain_memory_are_refused(torch):
    x, w = torch.tensor(X), torch.tensor(W)
    with pytest.raises(TypeError, match="x must be a plain dense tensor"):
        tuner.conv_forward(x.to_sparse(), w)
    with pytest.raises(ValueError, match="w is on meta"):
        tuner.conv_forward(x, w.to("meta"))
    with pytest.raises(TypeError, match="w must be a PyTorch tensor"):
        tuner.conv_forward(x, W)


def test_arrays_and_a_driver_line_give_one_key(user_db):
    x, w = channels_last(normal(2, 4, 6, 6)), normal(4, 3, 2, 2)
    tuner.conv_transpose(x, w, stride=[2, np.int64(2)], output_padding=1)
    line = "conv -n 2 -c 4 -H 6 -W 6 -k 3 -y 2 -x 2 -u 2 -v 2 -m trans -Y 1 -X 1 -F 1"
    layouts = " --in_layout NHWC --fil_layout NHWC --out_layout NHWC"
    assert list(misses.read(user_db)["cpu"]) == [tuner.Problem.parse(line + layouts)]


def test_threads_share_a_bounded_cache(monkeypatch):
    monkeypatch.setattr(table, "MAX_ENTRIES", 3)

    def total(index):
        x = np.full((1, 1, 1 + index % 7), index, np.float32)
        return tuner.conv_forward(x, np.ones((1, 1, 1), np.float32)).sum()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, range(60))) == [index * (1 + index % 7) for index in range(60)]
    assert len(table.entries) == 3


def test_a_call_loads_no_heavy_library():
    program = (
        "import sys, numpy, tuner; ones = numpy.ones((1, 1, 1), 'f'); tuner.conv_forward(ones, ones);"
        "print(*{'optuna', 'cupy', 'torch'} & sys.modules.keys())"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout == b"\n"


def test_an_axis_can_be_padded_unevenly():
    x, w = np.ones((1, 1, 2, 5), np.float32), np.ones((1, 1, 1, 3), np.float32)
    y = tuner.conv_forward(x, w, padding=(0, (2, 0)))
    assert y[0, 0].tolist() == [[1, 2, 3, 3, 3]] * 2
    assert tuner.conv_backward_data(np.ones_like(y), w, x.shape, padding=[[0, 0], [2, 0]])[0, 0, 0, -1] == 1
    assert tuner.conv_backward_weights(x, np.ones_like(y), w.shape, padding=(0, (2, 0))).tolist() == [
        [[[6, 8, 10]]]
    ]
    assert tuner.conv_transpose(x, w, padding=(0, (0, 2)))[0, 0, 0].tolist() == [1, 2, 3, 3, 3]
    for padding in [(0, (1, 2, 3)), (0, (-1, 0)), ((0, 1),) * 3]:
        with pytest.raises(ValueError, match="padding"):
            tuner.conv_forward(x, w, padding=padding)
