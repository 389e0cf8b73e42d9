"""The four convolutions, for NumPy, CuPy and PyTorch arrays. Meanings and shapes are PyTorch's."""

from collections.abc import Sequence
from typing import TypeVar

from tuner.runtime.arguments import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, TRANSPOSE
from tuner.runtime.call import convolve

Array = TypeVar("Array")
PerAxis = int | Sequence[int]


def conv_forward(
    x: Array,
    w: Array,
    *,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    bias: Array | None = None,
    residual: Array | None = None,
    activation: str | None = None,
    tf32: bool = False,
    deterministic: bool = False,
    out: Array | None = None,
) -> Array:
    """activation(conv(x, w) + bias + residual), for x (N, C, *spatial) and w (K, C / groups, *filter).

    `activation` is "relu", "relu6", "silu" or "gelu". The result has the layout of x; for int8 it is int32.
    """
    options = (stride, padding, dilation, groups, tf32, deterministic, activation)
    return convolve(FORWARD, (x, w, bias, residual, out), options)


def conv_backward_data(
    dy: Array,
    w: Array,
    x_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    tf32: bool = False,
    deterministic: bool = False,
    out: Array | None = None,
) -> Array:
    """The gradient of `conv_forward` with respect to x, in the layout of dy."""
    options = (stride, padding, dilation, groups, tf32, deterministic, x_shape)
    return convolve(BACKWARD_DATA, (dy, w, None, None, out), options)


def conv_backward_weights(
    x: Array,
    dy: Array,
    w_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    tf32: bool = False,
    deterministic: bool = False,
    out: Array | None = None,
) -> Array:
    """The gradient of `conv_forward` with respect to w, in the layout of x."""
    options = (stride, padding, dilation, groups, tf32, deterministic, w_shape)
    return convolve(BACKWARD_WEIGHTS, (x, dy, None, None, out), options)


def conv_transpose(
    x: Array,
    w: Array,
    *,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    bias: Array | None = None,
    tf32: bool = False,
    deterministic: bool = False,
    out: Array | None = None,
) -> Array:
    """The transposed convolution of x with w (C, K / groups, *filter), in the layout of x."""
    options = (stride, padding, dilation, groups, tf32, deterministic, output_padding)
    return convolve(TRANSPOSE, (x, w, bias, None, out), options)
