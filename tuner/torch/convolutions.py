"""PyTorch's convolution operators, as calls of our four functions."""

import math
import operator
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from solvers.ops.norm import Norm
from solvers.problem import FULL_ALIGNMENT_BYTES
from tuner.runtime.arguments import (
    BACKWARD_DATA,
    BACKWARD_WEIGHTS,
    FORWARD,
    TRANSPOSE,
    Function,
    Options,
    describe_convolution,
)
from tuner.runtime.call import Arrays, Call, Dense
from tuner.runtime.layout import dense_strides, suggests_channels_last
from tuner.runtime.libraries import describe as describe_arrays
from tuner.torch.kernels import Operator, Part


def _allows_tf32(pytorch_allows: bool) -> bool:
    """NVIDIA's libraries obey this variable behind PyTorch's back."""
    return pytorch_allows and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def switches() -> tuple[bool, bool]:
    """Whether PyTorch's settings allow TF32, and whether they ask for determinism."""
    tf32 = _allows_tf32(torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32")
    return tf32, torch._C._get_cudnn_deterministic() or torch._C._get_deterministic_algorithms()


def _is_channels_last(x: Tensor, w: Tensor, transposed: bool, options: Options, is_cudnns: bool) -> bool:
    """Whether PyTorch's own result would be channels last. Later `view` calls and Inductor rely on it."""
    if x.dim() != w.dim() or x.dim() < 3:
        raise ValueError("x and w must have the same number of axes, at least three")
    if x.dim() == 3:  # PyTorch makes x contiguous, and gives both a height of one
        (k, c, taps), (k_stride, c_stride, step) = w.shape, w.stride()
        if suggests_channels_last((k, c, 1, taps), (k_stride, c_stride, taps * step, step)):
            raise ValueError("a one-dimensional filter is channels last")
        return False
    if not (suggests_channels_last(x.shape, x.stride()) or suggests_channels_last(w.shape, w.stride())):
        return False
    if is_cudnns or (x.is_cuda and options.groups == 1 and not transposed):  # with no need to ask
        return True
    sizes = (options.stride, options.padding, options.dilation, options.output_padding)
    stride, padding, dilation, output_padding = (
        [size] * (x.dim() - 2) if isinstance(size, int) else size for size in sizes
    )
    try:
        backend = torch._C._select_conv_backend(
            x, w, None, stride, padding, dilation, transposed, output_padding, options.groups, None
        )
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    return torch._C._conv_determine_backend_memory_format(x, w, backend) != torch.contiguous_format


def _is_gradient_channels_last(is_last: bool, x: Tensor, transposed: bool, dy: Tensor, other: Tensor) -> bool:
    """On cuDNN, a gradient is channels last if dy or the other operand is.

    PyTorch first gives x and w the layer's layout, and dy the one that x then shows. But a tensor with one
    channel or pixel is dense in both, and keeps its strides. Only an ordinary layer's dy does not.
    """

    def reads_last(tensor: Tensor, is_made_last: bool, may_keep: bool = True) -> bool:
        last = torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
        is_dense = tensor.is_contiguous(memory_format=last if is_made_last else torch.contiguous_format)
        strides = tensor.stride() if may_keep and is_dense else dense_strides(tensor.shape, is_made_last)
        return suggests_channels_last(tensor.shape, strides)

    return reads_last(other, is_last) or reads_last(dy, reads_last(x, is_last), may_keep=transposed)


def describe(
    function: Function,
    options: Options,
    x: Tensor,
    w: Tensor,
    transposed: bool,
    arrays: Arrays,
    gradient_from: tuple[Tensor, Tensor] | None = None,
    is_cudnns: bool = False,
) -> Call:
    """`x` and `w` are those of the layer's forward pass. A gradient comes from dy and one of them."""
    if x.dtype.itemsize == 1:
        raise TypeError(f"PyTorch's convolutions do not take {x.dtype}")
    channels_last = _is_channels_last(x, w, transposed, options, is_cudnns)
    if (
        gradient_from
        and x.is_cuda
        and gradient_from[0].dim() == x.dim() > 3
        and (channels_last or transposed)
    ):
        channels_last = _is_gradient_channels_last(channels_last, x, transposed, *gradient_from)
    # Depthwise layers and filter banks have no products for tensor cores, so PyTorch's are exact.
    if w.shape[1] == 1 or (transposed and len(w) == options.groups):
        options = options._replace(tf32=False)
    return describe_convolution(function, arrays, options, channels_last)


def _forward_parts(x: Tensor, w: Tensor, bias: Tensor | None, *others: Any) -> list[Part | None]:
    stride, padding, dilation, transposed, output_padding, groups, _, deterministic, uses_cudnn, tf32 = others
    if not (transposed or not any(output_padding)) or uses_cudnn < torch._C._get_cudnn_enabled():
        return [None]
    # A traced model carries the switches of its tracing, as it does for PyTorch's kernels.
    flags = _allows_tf32(tf32), deterministic or switches()[1]
    options = Options(stride, padding, dilation, groups, *flags, output_padding=output_padding)
    function, source, result = (TRANSPOSE, "y", "x") if transposed else (FORWARD, "x", "y")
    return [Part(partial(describe, function, options, x, w, transposed), (source, "w", "bias"), (result,))]


def _cudnn_parts(x: Tensor, w: Tensor, *others: Any) -> list[Part | None]:
    padding, stride, dilation, groups, _, deterministic, tf32 = others
    if x.dim() < 4:  # cuDNN refuses it
        return [None]
    options = Options(stride, padding, dilation, groups, _allows_tf32(tf32), deterministic or switches()[1])
    return [Part(partial(describe, FORWARD, options, x, w, False, is_cudnns=True), ("x", "w"), ("y",))]


def _describe_bias_gradient(arrays: Arrays) -> Call:
    library, given = describe_arrays(arrays, {"dy": "dy"})
    dy = given["dy"]
    (n, c, *sizes), channels_last = dy.shape, bool(dy.certain_layout)
    copied = {} if dy.is_dense(channels_last) else {"dy": Dense(dy.shape, channels_last, dy.dtype)}
    problem = Norm(
        direction="bwd",
        kind="bias",
        dtype=dy.dtype,
        parameter_dtype=dy.dtype,
        channels_last=channels_last,
        n=n,
        c=c,
        pixels=math.prod(sizes),
        alignment_bytes=FULL_ALIGNMENT_BYTES if copied else dy.alignment_bytes,
    )
    results = {"dbias": Dense((c,), False, dy.dtype)}
    return Call(problem, library, given, results, copied, is_deterministic=switches()[1])


def _backward_parts(dy: Tensor, x: Tensor, w: Tensor, *others: Any) -> list[Part | None]:
    """dx, dw and dbias. A transposed layer is an ordinary one with x and y exchanged."""
    _, stride, padding, dilation, transposed, output_padding, groups, wanted = others
    options = Options(stride, padding, dilation, groups, *switches(), output_padding=output_padding)

    def part(function: Function, result: Tensor, arguments: Sequence[str], results: Sequence[str]) -> Part:
        sized = options._replace(result_shape=result.shape)
        layer = partial(
            describe, function, sized, x, w, transposed, gradient_from=(dy, x if results[1] else w)
        )
        return Part(layer, arguments, results)

    if not transposed:
        of_x = part(BACKWARD_DATA, x, ("y", "", "w"), ("x", "", ""))
        of_w = part(BACKWARD_WEIGHTS, w, ("y", "x"), ("", "w", ""))
    # Output padding of a stride or more makes the ordinary convolution of dy larger than x.
    elif max(output_padding) < min(stride) or (
        len(output_padding) == len(stride) and all(map(operator.lt, output_padding, stride))
    ):
        of_x = part(FORWARD, x, ("x", "", "w"), ("y", "", ""))
        of_w = part(BACKWARD_WEIGHTS, w, ("x", "y"), ("", "w", ""))
    else:
        return [None, None, None]
    of_bias = Part(_describe_bias_gradient, ("dy",), ("", "", "dbias"), is_companion=True)
    return [of_x if wanted[0] else None, of_w if wanted[1] else None, of_bias if wanted[2] else None]


def _other_gradients(pytorch: Callable[..., Any], arguments: Sequence[Any], ours: Sequence[Any]) -> Any:
    dy, *others, wanted = arguments
    theirs = [wanted[0] and not ours[0], wanted[1] and not ours[1], wanted[2] and not ours[2]]
    if theirs[0] or theirs[1] or not any(ours):
        return pytorch(dy, *others, theirs)
    return None, None, dy.sum([0, *range(2, dy.dim())]) if theirs[2] else None


OPERATORS = (
    # Every forward convolution comes down to this one, and traced models call it directly.
    Operator(
        "_convolution",
        _forward_parts,
        "_ZN2at6native12_convolutionERKNS_6TensorES3_RKSt8optionalIS1_EN3c108ArrayRefIlEESA_SA_bSA_lbbbb",
        x=0,
        w=1,
    ),
    # Some programs call it directly, to choose cuDNN for themselves.
    Operator(
        "cudnn_convolution",
        _cudnn_parts,
        "_ZN2at4cuda17cudnn_convolutionERKNS_6TensorES3_N3c108ArrayRefIlEES6_S6_lbbb",
        x=0,
        w=1,
    ),
    Operator(
        "convolution_backward",
        _backward_parts,
        "aoti_torch_{device}_convolution_backward",
        x=1,
        w=2,
        fallback=_other_gradients,
    ),
)
