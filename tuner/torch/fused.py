"""A convolution with its epilogue, as one call. It knows nothing of autograd or autocast."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from solvers.buffers import RESULTS
from tuner.runtime.arguments import FORWARD, TRANSPOSE, Function, Options
from tuner.runtime.call import Arrays, Call
from tuner.torch import convolutions, native
from tuner.torch.direct import FusedCall, restrided


class Geometry(NamedTuple):
    """In the order of `torch.convolution`'s arguments."""

    stride: Any
    padding: Any
    dilation: Any
    transposed: bool
    output_padding: Any
    groups: int
    padding_after: Any = None  # where the zeros at the end of an axis are not `padding`


def padded_evenly(x: Tensor, geometry: Geometry) -> tuple[Tensor, Geometry]:
    """The same convolution in a form that PyTorch takes."""
    if geometry.padding_after is None:
        return x, geometry
    ends = zip(reversed(geometry.padding), reversed(geometry.padding_after), strict=True)
    x = functional.pad(x, [width for pair in ends for width in pair])
    return x, geometry._replace(padding=(0,) * len(geometry.padding), padding_after=None)


def activate(y: Tensor, activation: str | None, negative_slope: float, in_place: bool = False) -> Tensor:
    if activation in ("gelu", "gelu_tanh"):
        return functional.gelu(y, approximate="tanh" if activation == "gelu_tanh" else "none")
    slope = [negative_slope] if activation == "leaky_relu" else []
    return getattr(functional, activation)(y, *slope, inplace=in_place) if activation else y


def _describe(fixed: tuple[Function, Options], arrays: Arrays) -> Call:
    """Under PyTorch's switches at this call."""
    (function, options), (x, w, *_), (tf32, deterministic) = fixed, arrays.values(), convolutions.switches()
    options = options._replace(tf32=tf32, deterministic=deterministic)
    return convolutions.describe(function, options, x, w, function is TRANSPOSE, arrays)


@dataclass
class Convolution:
    """activation(norm(convolution(x, w) * scale + bias) + residual), with the strides that PyTorch gives."""

    names: tuple[str, ...]  # of the tensors that a call passes: x, w, and the epilogue's as in `conv_forward`
    geometry: Geometry
    activation: str | None = None
    negative_slope: float = 0.01
    epsilon: float = 0.0
    late_residual: bool = False  # it is added after the activation
    gain: float = 1.0  # on the sum with the residual, in an activation's place
    restrides: bool = False  # see `restrided`

    def __post_init__(self) -> None:
        stride, padding, dilation, transposed, output_padding, groups, padding_after = self.geometry
        epilogue = self.activation, None, self.negative_slope, self.epsilon
        function = TRANSPOSE if transposed else FORWARD
        options = Options(
            stride, padding, dilation, groups, None, None, *epilogue, None, output_padding, padding_after
        )._replace(late_residual=self.late_residual, gain=self.gain)
        buffers = (*function.names, *self.names[2:]), [RESULTS[function.direction]]
        self._call = FusedCall(
            _describe, (function, options), *buffers, self.by_pytorch, native.REPLAY, self.restrides
        )

    def by_convtune(self, tensors: tuple[Tensor, ...]) -> Tensor | None:
        """None where no kernel is ready, or PyTorch's is faster."""
        return self._call(tensors)

    def by_pytorch(self, tensors: tuple[Tensor, ...]) -> Tensor:
        given = dict(zip(self.names, tensors, strict=True))
        x, geometry = padded_evenly(given["x"], self.geometry)
        y = torch.convolution(x, given["w"], None if "scale" in given else given.get("bias"), *geometry[:6])
        if "scale" in given:
            per_channel = (-1,) + (1,) * (y.dim() - 2)
            y *= given["scale"].view(per_channel)
            if "bias" in given:
                y += given["bias"].view(per_channel)
        if "mean" in given:
            affine = given.get("norm_weight"), given.get("norm_bias")
            y = functional.batch_norm(y, given["mean"], given["variance"], *affine, eps=self.epsilon)
        if self.late_residual:
            y = activate(y, self.activation, self.negative_slope, in_place=True)
        if (residual := given.get("residual")) is not None:
            y = y.add_(residual) if y.shape == residual.shape else y + residual
        if self.gain != 1:
            y *= self.gain
        elif not self.late_residual:
            y = activate(y, self.activation, self.negative_slope, in_place=True)
        return restrided(y) if self.restrides else y

    def __call__(self, *tensors: Tensor) -> Tensor:
        y = self.by_convtune(tensors)
        return self.by_pytorch(tensors) if y is None else y
