"""The four convolutions, for NumPy, CuPy and PyTorch arrays. Meanings and shapes are PyTorch's."""

from collections.abc import Sequence
from typing import Any, TypeVar

from tuner.direct import convolve
from tuner.runtime.arguments import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, TRANSPOSE, Options

Array = TypeVar("Array")
PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]  # a pair pads an axis before and after


def conv_forward(
    x: Array,
    w: Array,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    scale: Array | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out_dtype: Any = None,
    tf32: bool = False,
    deterministic: bool = False,
    out: Array | None = None,
) -> Array:
    """activation(conv(x, w) * scale + bias + residual), for x (N, C, *spatial) and w (K, C / groups, ...).

    `activation` is "relu", "relu6", "silu", "gelu", "gelu_tanh", "hardswish" or "leaky_relu".
    `scale` is fp32. The result has the layout of x. 8-bit operands can choose its type with `out_dtype`.
    """
    options = Options(
        stride, padding, dilation, groups, tf32, deterministic, activation, out_dtype, negative_slope
    )
    return convolve(FORWARD, {"x": x, "w": w}, options, scale=scale, bias=bias, residual=residual, out=out)


def conv_backward_data(
    dy: Array,
    w: Array,
    x_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    tf32: bool = False,
    deterministic: bool = False,
    out: Array | None = None,
) -> Array:
    """The gradient of `conv_forward` with respect to x, in the layout of dy."""
    options = Options(stride, padding, dilation, groups, tf32, deterministic, result_shape=x_shape)
    return convolve(BACKWARD_DATA, {"y": dy, "w": w}, options, out=out)


def conv_backward_weights(
    x: Array,
    dy: Array,
    w_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    tf32: bool = False,
    deterministic: bool = False,
    out: Array | None = None,
) -> Array:
    """The gradient of `conv_forward` with respect to w, in the layout of x."""
    options = Options(stride, padding, dilation, groups, tf32, deterministic, result_shape=w_shape)
    return convolve(BACKWARD_WEIGHTS, {"x": x, "y": dy}, options, out=out)


def conv_transpose(
    x: Array,
    w: Array,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    bias: Array | None = None,
    tf32: bool = False,
    deterministic: bool = False,
    out: Array | None = None,
) -> Array:
    """The transposed convolution of x with w (C, K / groups, *filter), in the layout of x."""
    options = Options(stride, padding, dilation, groups, tf32, deterministic, output_padding=output_padding)
    return convolve(TRANSPOSE, {"y": x, "w": w}, options, bias=bias, out=out)
