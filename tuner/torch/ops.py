"""The differentiable convolution that converted layers call.

Eager mode goes straight to the kernels, since a custom op costs more host time than a whole convolution.
Under torch.compile the same forward and backward passes are custom ops.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from solvers.cuda.driver import probe_device
from solvers.problem import output_size
from tuner.runtime.arguments import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, TRANSPOSE
from tuner.runtime.layout import dense_strides
from tuner.runtime.libraries import library_of
from tuner.runtime.memo import Memo
from tuner.settings import Settings, current
from tuner.torch.routes import Route, is_promising, pytorch_layout, route, survey

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_PLAIN_TYPES = (Tensor, nn.Parameter)
_TENSORS: Any = library_of(Tensor)
_Inputs = tuple[Tensor, Tensor, Any, Any]  # x, w, bias and residual


class Geometry(NamedTuple):
    """In the order of `torch.convolution`'s arguments."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int


def finish(y: Tensor, residual: Any, activation: str | None) -> Tensor:
    """The epilogue as PyTorch's own operations."""
    if residual is not None:
        y = y + residual
    return getattr(nn.functional, activation)(y) if activation else y


def _arithmetic(dtype: torch.dtype) -> tuple[bool, bool]:
    """Whether PyTorch's settings allow TF32, and whether they ask for determinism."""
    cudnn = torch.backends.cudnn
    tf32 = dtype is torch.float32 and cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return tf32, cudnn.deterministic or torch.are_deterministic_algorithms_enabled()


def _options(geometry: Geometry, dtype: torch.dtype, extra: Any) -> tuple[Any, ...]:
    return geometry.stride, geometry.padding, geometry.dilation, geometry.groups, *_arithmetic(dtype), extra


def inference_circumstances(conv: Any, x: Tensor, residual: Any, activation: str | None) -> object:
    """All but the filter and the bias that a layer's route depends on. None if no route may be reused."""
    if torch.is_grad_enabled() or survey.get() is not None:
        return None
    try:
        operands = _TENSORS.signature((x, residual))
    except (AttributeError, RuntimeError):  # a residual that is a number, or has no strides
        return None
    sizes = conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode
    return current(), operands, sizes, conv.convtune_force, activation, _arithmetic(x.dtype)


def _like_ours(like: Tensor, channels_last: bool) -> Tensor:
    return like.new_empty_strided(like.shape, dense_strides(like.shape, channels_last))


def _in_layout(result: Tensor, channels_last: bool) -> Tensor:
    last = torch.channels_last if result.dim() == 4 else torch.channels_last_3d
    return result.contiguous(memory_format=last if channels_last else torch.contiguous_format)


def forward_route(
    layer: nn.Module | None,
    arrays: _Inputs,
    geometry: Geometry,
    activation: str | None,
    channels_last: bool | None,
    force: bool,
    needs_grad: bool = False,
) -> Route:
    function, extra = (TRANSPOSE, geometry.output_padding) if geometry.transposed else (FORWARD, activation)
    options = _options(geometry, arrays[0].dtype, extra)
    return route(layer, function, (*arrays, None), options, channels_last, force, current(), needs_grad)


def _forward(found: Route, arrays: _Inputs, geometry: Geometry, activation: str | None) -> Tensor:
    if found.call:
        return found.call((*arrays, None))
    x, w, bias, residual = arrays
    y = finish(torch.convolution(x, w, bias, *geometry), residual, activation)
    return _in_layout(y, found.channels_last)


def _pytorch_gradient(ctx: Any, dy: Tensor, x: Tensor, w: Tensor, of_x: bool) -> Tensor:
    dx, dw, _ = torch.ops.aten.convolution_backward(dy, x, w, None, *ctx.geometry, [of_x, not of_x, False])
    return dx if of_x else dw


def _gradient(ctx: Any, dy: Tensor, x: Tensor, w: Tensor, of_x: bool) -> Tensor:
    """Of x or of w. A transposed layer is an ordinary one with x and y exchanged."""
    geometry = ctx.geometry
    if geometry.transposed:
        function, pair, extra = (FORWARD, (dy, w), None) if of_x else (BACKWARD_WEIGHTS, (dy, x), w.shape)
    elif of_x:
        function, pair, extra = BACKWARD_DATA, (dy, w), x.shape
    else:
        function, pair, extra = BACKWARD_WEIGHTS, (x, dy), w.shape
    # Output padding of a stride or more makes the ordinary convolution of dy larger than x.
    if not geometry.transposed or all(map(operator.lt, geometry.output_padding, geometry.stride)):
        arrays, options = (*pair, None, None, None), _options(geometry, x.dtype, extra)
        found = route(ctx.layer, function, arrays, options, ctx.channels_last, ctx.force, ctx.settings)
        if found.call:
            return found.call(arrays)
    return _in_layout(_pytorch_gradient(ctx, dy, x, w, of_x), ctx.channels_last)


def _backward(ctx: Any, dy: Tensor, gradient: Callable[..., Tensor]) -> tuple[Tensor | None, ...]:
    """The gradients of x, w, the bias and the residual."""
    x, w, *after_relu = ctx.saved_tensors
    if after_relu:
        dy = torch.ops.aten.threshold_backward(dy, after_relu[0], 0)
    needs_x, needs_w, needs_bias, needs_residual = ctx.needs_input_grad[:4]
    return (
        gradient(ctx, dy, x, w, True) if needs_x else None,
        gradient(ctx, dy, x, w, False) if needs_w else None,
        dy.sum([0, *range(2, dy.dim())]) if needs_bias else None,
        dy if needs_residual else None,
    )


def _is_transformed() -> bool:
    """Whether something watches or rewrites PyTorch's operations, and so must see the convolution."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or forward_ad._current_level >= 0
    )


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Any, residual: Any, how: tuple[Any, ...]) -> Tensor:
        ctx.layer, found, ctx.geometry, activation, ctx.force = how
        ctx.channels_last, ctx.settings = found.channels_last, current()
        y = _forward(found, (x, w, bias, residual), ctx.geometry, activation)
        ctx.save_for_backward(x, w, *([y] if activation else []))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        is_watched = torch.is_grad_enabled() or _is_transformed()  # a gradient of this gradient may follow
        return *_backward(ctx, dy, _pytorch_gradient if is_watched else _gradient), None


# A compiled backward pass cannot be handed Python objects, so it takes the settings of the latest forward
# pass with its shapes.
_forward_settings: Memo[Settings] = Memo(4096)
_HOW = (
    "bool channels_last, bool force,"
    " int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups"
)


class _Saved(NamedTuple):
    """What `_gradient` reads from an autograd context."""

    geometry: Geometry
    channels_last: bool
    force: bool
    settings: Settings
    layer: None = None


def _op(name: str, arguments: str, run: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Any:
    """Not `torch.library.custom_op`, whose Python layers take the host twice as long as the call itself."""
    torch.library.define(
        f"convtune::{name}", f"({arguments}, {_HOW}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag]
    )
    torch.library.impl(f"convtune::{name}", "default", run)
    torch.library.register_fake(f"convtune::{name}", fake)
    return getattr(torch.ops.convtune, name).default


def _run_forward(x: Tensor, w: Tensor, bias: Any, residual: Any, activation: Any, *how: Any) -> Tensor:
    channels_last, force, *sizes = how
    arrays, geometry = (x, w, bias, residual), Geometry(*sizes)
    _forward_settings.remember((x.shape, w.shape), current())
    found = forward_route(None, arrays, geometry, activation, channels_last, force)
    return _forward(found, arrays, geometry, activation)


def _fake_forward(x: Tensor, w: Tensor, bias: Any, residual: Any, activation: Any, *how: Any) -> Tensor:
    channels_last, _force, *sizes = how
    return _like_ours(torch.convolution(x, w, bias, *sizes), channels_last)


def _run_gradient(dy: Tensor, x: Tensor, w: Tensor, of_x: bool, *how: Any) -> Tensor:
    channels_last, force, *sizes = how
    settings = _forward_settings.get((x.shape, w.shape)) or current()
    return _gradient(_Saved(Geometry(*sizes), channels_last, force, settings), dy, x, w, of_x)


def _fake_gradient(dy: Tensor, x: Tensor, w: Tensor, of_x: bool, channels_last: bool, *_: Any) -> Tensor:
    return _like_ours(x if of_x else w, channels_last)


_FORWARD = "Tensor x, Tensor w, Tensor? bias, Tensor? residual, str? activation"
_convolution_op = _op("convolution", _FORWARD, _run_forward, _fake_forward)
_no_grad_op = _op("convolution_no_grad", _FORWARD, _run_forward, _fake_forward)  # spared autograd's layer
_gradient_op = _op(
    "convolution_gradient", "Tensor dy, Tensor x, Tensor w, bool of_x", _run_gradient, _fake_gradient
)


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, _bias, _residual, activation, *ctx.how = inputs
    ctx.geometry = Geometry(*ctx.how[2:])
    ctx.save_for_backward(x, w, *([output] if activation else []))


def _backward_of_op(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    def by_op(ctx: Any, *operands: Any) -> Tensor:
        return _gradient_op(*operands, *ctx.how)

    gradients = _backward(ctx, dy, _pytorch_gradient if torch.is_grad_enabled() else by_op)
    return *gradients, *[None] * (1 + len(ctx.how))


torch.library.register_autograd(_convolution_op, _backward_of_op, setup_context=_save_for_op)


@torch.compiler.assume_constant_result
def _is_worth_an_op(ordinal: int) -> bool:
    """An op that only ever falls back would hide PyTorch's convolution from the compiler."""
    return is_promising(probe_device(ordinal), current())


def may_run(x: Any, w: Any, force: bool) -> bool:
    """Whether `convolution` takes these tensors. It may still leave the work to PyTorch."""
    if not (type(x) in _PLAIN_TYPES and type(w) in _PLAIN_TYPES and x.dtype in _DTYPES and not x.is_nested):
        return False
    if torch.compiler.is_compiling():
        return (force or _is_worth_an_op(x.device.index)) if x.is_cuda else force and x.device.type == "cpu"
    return (x.is_cuda or (x.is_cpu and (force or survey.get() is not None))) and not _is_transformed()


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _cast(tensor: Any, dtype: torch.dtype) -> Any:
    return tensor.to(dtype) if tensor is not None and tensor.dtype in _DTYPES else tensor


def takes_residual(x: Tensor, w: Tensor, geometry: Geometry, residual: Any) -> bool:
    """Whether a kernel can add it: it must be just like the result."""
    sizes = map(output_size, x.shape[2:], w.shape[2:], geometry.padding, geometry.stride, geometry.dilation)
    return (
        type(residual) in _PLAIN_TYPES
        and not geometry.transposed
        and residual.dtype == (autocast_dtype(x) or x.dtype)
        and residual.shape == (x.shape[0], w.shape[0], *sizes)
    )


def convolution(
    layer: nn.Module,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    force: bool,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """activation(conv + bias + residual) for tensors that `may_run` and `takes_residual` accept."""
    if dtype := autocast_dtype(x):
        x, w, bias = _cast(x, dtype), _cast(w, dtype), _cast(bias, dtype)
    arrays = x, w, bias, residual
    needs_grad = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in arrays)
    # Only ReLU's gradient can be had from the result alone.
    if activation and (geometry.transposed or (needs_grad and activation != "relu")):
        return finish(convolution(layer, x, w, bias, geometry, force, residual), None, activation)
    if torch.compiler.is_compiling():
        # An exported program may be trained later, whatever the gradient mode is now.
        op = _convolution_op if needs_grad or torch.compiler.is_exporting() else _no_grad_op
        return op(*arrays, activation, pytorch_layout(x, w), force, *geometry)
    found = forward_route(layer, arrays, geometry, activation, None, force, needs_grad)
    if found.is_hopeless:
        return finish(torch.convolution(x, w, bias, *geometry), residual, activation)
    if needs_grad:
        return _Eager.apply(*arrays, (layer, found, geometry, activation, force))
    return _forward(found, arrays, geometry, activation)
