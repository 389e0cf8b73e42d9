"""The custom ops in programs that earlier releases exported, as PyTorch's own operations."""

from typing import Any

import torch
from torch import Tensor, nn

from tuner.runtime.torch_link import operators
from tuner.torch import override, scope

_HOW = (
    "bool channels_last, bool force,"
    " int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups"
)


def _in_layout(result: Tensor, channels_last: bool) -> Tensor:
    last = torch.channels_last if result.dim() == 4 else torch.channels_last_3d
    return result.contiguous(memory_format=last if channels_last else torch.contiguous_format)


def _forward(x: Tensor, w: Tensor, bias: Any, residual: Any, activation: Any, *how: Any) -> Tensor:
    channels_last, force, *geometry = how
    with override.at_least(scope.FORCED if force else scope.ON):
        y = torch.convolution(x, w, bias, *geometry)
    y = y if residual is None else y + residual
    return _in_layout(getattr(nn.functional, activation)(y) if activation else y, channels_last)


def _gradient(dy: Tensor, x: Tensor, w: Tensor, of_x: bool, *how: Any) -> Tensor:
    channels_last, _force, *geometry = how
    dx, dw, _ = torch.ops.aten.convolution_backward(dy, x, w, None, *geometry, [of_x, not of_x, False])
    return _in_layout(dx if of_x else dw, channels_last)


_FORWARD = "Tensor x, Tensor w, Tensor? bias, Tensor? residual, str? activation"
for _name, _arguments, _run in (
    ("convolution", _FORWARD, _forward),
    ("convolution_no_grad", _FORWARD, _forward),
    ("convolution_gradient", "Tensor dy, Tensor x, Tensor w, bool of_x", _gradient),
):
    operators.define(f"{_name}({_arguments}, {_HOW}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    operators.impl(_name, _run, "CompositeImplicitAutograd")
