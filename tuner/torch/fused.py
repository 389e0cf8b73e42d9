"""A convolution with its epilogue, as one call. It knows nothing of autograd or autocast."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuner.runtime import direct, table, torch_link
from tuner.runtime.arguments import FORWARD, TRANSPOSE, Function, Options
from tuner.runtime.binding import Binding
from tuner.runtime.call import Arrays
from tuner.settings import Settings
from tuner.torch import routes, scope


class Geometry(NamedTuple):
    """In the order of `torch.convolution`'s arguments."""

    stride: Any
    padding: Any
    dilation: Any
    transposed: bool
    output_padding: Any
    groups: int
    padding_after: Any = None  # where the zeros at the end of an axis are not `padding`


def with_padding(geometry: Geometry, widths: Sequence[Any]) -> Geometry | None:
    """`F.pad` lists both ends of the last axis first. It must pad only spatial axes, and not crop."""
    count = 2 * len(geometry.padding)
    if (
        geometry.transposed
        or any(type(each) is not int or each < 0 for each in widths)
        or any(widths[count:])
    ):
        return None
    widths = (*widths, *(0,) * count)[:count]
    before = tuple(map(sum, zip(geometry.padding, widths[-2::-2], strict=True)))
    after = tuple(map(sum, zip(geometry.padding_after or geometry.padding, widths[::-2], strict=True)))
    return geometry._replace(padding=before, padding_after=None if after == before else after)


def padded_evenly(x: Tensor, geometry: Geometry) -> tuple[Tensor, Geometry]:
    """The same convolution in a form that PyTorch takes."""
    if geometry.padding_after is None:
        return x, geometry
    ends = zip(reversed(geometry.padding), reversed(geometry.padding_after), strict=True)
    x = torch.nn.functional.pad(x, [width for pair in ends for width in pair])
    return x, geometry._replace(padding=(0,) * len(geometry.padding), padding_after=None)


class Norm(NamedTuple):
    """An eval-mode batch norm's live tensors."""

    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor
    variance: Tensor
    epsilon: float


def _entry(
    level: int, function: Function, arrays: Arrays, options: Options, settings: Settings, has_earned: bool
) -> table.Entry:
    if not torch._C._get_cudnn_enabled():
        return table.Entry([Binding(None, most_calls=0)], None)
    x, w = (arrays[name] for name in function.names)
    tf32, deterministic = routes.switches()
    options = options._replace(tf32=tf32, deterministic=deterministic)
    layer = routes.Layer(x, w, function is TRANSPOSE)
    binding, site = routes.route(function, arrays, options, layer, level, settings, has_earned)
    # What is left to PyTorch comes back unfused, and is counted then.
    return table.Entry([binding if binding.call else binding._replace(use=None)], site)


_MAKERS = [partial(_entry, level) for level in range(scope.SURVEY + 1)]


def convolve(
    x: Tensor,
    w: Tensor,
    geometry: Geometry,
    level: int,
    *,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor | None:
    """activation(norm(conv * scale + bias) + residual), with the strides that PyTorch would give.

    None where the caller should run PyTorch's own operations.
    """
    if level == scope.OFF:
        return None
    stride, padding, dilation, transposed, output_padding, groups, padding_after = geometry
    arrays = {"y": x, "w": w} if transposed else {"x": x, "w": w}
    if bias is not None:
        arrays["bias"] = bias
    if scale is not None:
        arrays["scale"] = scale
    if residual is not None:
        arrays["residual"] = residual
    epsilon = 0.0
    if norm is not None:
        norm_weight, norm_bias, arrays["mean"], arrays["variance"], epsilon = norm
        if norm_weight is not None:
            arrays["norm_weight"] = norm_weight
        if norm_bias is not None:
            arrays["norm_bias"] = norm_bias
    # The C library puts PyTorch's switches in every key. Without it, they must be among the options.
    flags = None if torch_link.linked() else torch_link.flags()
    epilogue = activation, None, negative_slope, epsilon
    options = Options(
        stride, padding, dilation, groups, flags, None, *epilogue, None, output_padding, padding_after
    )
    return direct.run(TRANSPOSE if transposed else FORWARD, arrays, options, _MAKERS[level])
