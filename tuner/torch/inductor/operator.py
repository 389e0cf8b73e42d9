"""The custom op that stands for a convolution with its epilogue in a compiled graph."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tuner.runtime.torch_link import operators
from tuner.torch import fused, scope

operators.define(
    "fused_convolution(Tensor x, Tensor w, Tensor? bias, Tensor? residual, int[] stride, int[] padding,"
    " int[] dilation, bool transposed, int[] output_padding, int groups, int[]? padding_after,"
    " str? activation, float negative_slope, bool channels_last) -> Tensor",
    tags=[torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag],
)
FUSED_CONVOLUTION = torch.ops.convtune.fused_convolution.default


def activate(y: Tensor, activation: str, negative_slope: float) -> Tensor:
    if activation == "leaky_relu":
        return functional.leaky_relu(y, negative_slope)
    if activation == "gelu_tanh":
        return functional.gelu(y, approximate="tanh")
    return getattr(functional, activation)(y)


def _by_pytorch(x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None, *others: Any) -> Tensor:
    *sizes, activation, negative_slope, _ = others
    x, geometry = fused.padded_evenly(x, fused.Geometry(*sizes))
    y = torch.convolution(x, w, bias, *geometry[:6])
    if residual is not None:
        y += residual
    return activate(y, activation, negative_slope) if activation else y


def _run(x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None, *others: Any) -> Tensor:
    *sizes, activation, slope, _ = others
    geometry, level = fused.Geometry(*sizes), scope.level()
    y = fused.convolve(
        x, w, geometry, level, bias=bias, residual=residual, activation=activation, negative_slope=slope
    )
    return _by_pytorch(x, w, bias, residual, *others) if y is None else y


operators.impl("fused_convolution", _run, "CompositeExplicitAutograd")
torch.library.register_fake(FUSED_CONVOLUTION, _by_pytorch, lib=operators)
