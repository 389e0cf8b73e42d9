"""Opens what users saved with the first release: models with classes of ours, and exported custom ops."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from tuner.torch import fusion, layers, override, scope
from tuner.torch.inductor.operator import FUSED_CONVOLUTION, describe
from tuner.torch.native import operators

sys.modules["tuner.torch.classes"] = sys.modules[__name__]  # where the pickles look for `_new`


def _new(marker: Any, original: type) -> Any:
    """A pickle calls this with a marker for converted or fused, and with the module's real class."""

    def set_state(module: Any, state: dict[str, Any]) -> None:
        module.__class__ = original
        is_forced = state.pop("convtune_force", False)
        module.__setstate__(state)
        if marker is layers._converted_class:
            layers.convert(module, scope.FORCED if is_forced else scope.ON)
        else:
            fusion.fuse(module)

    return object.__new__(type(original.__name__, (original,), {"__setstate__": set_state}))


_HOW = (
    "bool channels_last, bool force,"
    " int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups"
)


def _in_layout(result: Tensor, channels_last: bool) -> Tensor:
    last = torch.channels_last if result.dim() == 4 else torch.channels_last_3d
    return result.contiguous(memory_format=last if channels_last else torch.contiguous_format)


def _forward(x: Tensor, w: Tensor, bias: Any, residual: Any, activation: Any, *how: Any) -> Tensor:
    channels_last, force, *geometry = how
    operands = [tensor for tensor in (x, w, bias, residual) if tensor is not None]
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
    is_transformed = forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    with override.at_least(scope.FORCED if force else scope.ON):
        # In one kernel, as when it was exported: its database has a record of that problem.
        if (activation or residual is not None) and not (needs_gradient or is_transformed):
            y = FUSED_CONVOLUTION(x, w, bias, residual, describe(geometry, activation))
            return _in_layout(y, channels_last)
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
