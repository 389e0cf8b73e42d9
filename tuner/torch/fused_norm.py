"""A norm with its residual and activation, as one operator with a backward pass of its own."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.nn import functional

from solvers.dtypes import short_name
from tuner.torch import native, norms, scope
from tuner.torch.direct import FusedCall, restrided
from tuner.torch.fused import activate

_DIFFERENTIABLE = ("x", "weight", "bias", "residual")
_RESULTS = {
    "fwd": ("y", "mean", "inverse_deviation", "affine"),
    "bwd": ("dx", "dweight", "dbias", "dresidual"),
}


@dataclass
class Norm:
    """activation(norm(x) + residual). The result is dense, and channels last if x is."""

    names: tuple[str, ...]  # of the tensors that a call passes, as `solvers.ops.norm.Norm` has them
    kind: str  # "batch", "group", "instance" or "pixel"
    epsilon: float
    dtype: torch.dtype  # in which PyTorch computes the norm
    out_dtype: torch.dtype
    needs_gradients: tuple[str, ...] = ()
    groups: int = 0  # 0 stands for one to each channel
    training: bool = True
    momentum: float = 0.0
    gain: float = 1.0
    activation: str | None = None
    negative_slope: float = 0.01
    restrides: bool = False  # see `restrided`

    def __post_init__(self) -> None:
        self._forward = self._call("fwd", self.names)
        self._has_asked_for_backward = self._is_asking = False
        given, has_residual = set(self.names), "residual" in self.names and self.activation is not None
        # What the backward kernel reads besides x and dy. A ReLU takes its mask from y after a residual,
        # and after running statistics, which may have moved by then.
        statistics = ("mean", "inverse_deviation") if self.training else ("running_mean", "running_variance")
        reads_y = self.activation == "relu" and (has_residual or not self.training)
        mask = ("y",) if reads_y else ("residual",) if has_residual else ()
        affine = ("affine",) if self.activation and not reads_y and given & {"weight", "bias"} else ()
        saved = ("x", *given & {"weight"}, *statistics, *mask, *affine)
        self._saved_at = [(*self.names, *_RESULTS["fwd"]).index(name) for name in saved]
        # The bias only receives a gradient. PyTorch lets it change, so autograd must not check its version.
        self._bias_at = [self.names.index(name) for name in given & {"bias"}]
        self._saved = (*saved, *given & {"bias"})
        self._backward = self._call("bwd", (*self._saved, "dy"))
        # Without an activation, the residual's gradient is dy, which is put after the kernel's four results.
        order = ("x", "weight", "bias", "residual" if has_residual else "", "residual")
        self._gradient_at = [order.index(name) for name in self.needs_gradients]
        self._sources_at = [self.names.index(name) for name in self.needs_gradients]

    def _call(self, direction: str, names: tuple[str, ...]) -> Any:
        options = norms.NormOptions(
            direction=direction,
            kind="group" if self.kind == "instance" else self.kind,
            groups=self.groups,
            training=self.training,
            activation=self.activation,
            negative_slope=self.negative_slope,
            epsilon=self.epsilon,
            gain=self.gain,
            parameter_gradients="weight" in self.needs_gradients or "bias" in self.needs_gradients,
            out_dtype=short_name(self.out_dtype),
        )
        is_backward = direction == "bwd"
        by_pytorch = self._backward_by_pytorch if is_backward else self.by_pytorch
        replay, restrides = native.REPLAY_NORM[is_backward], self.restrides and not is_backward
        return FusedCall(norms.describe, options, names, _RESULTS[direction], by_pytorch, replay, restrides)

    def by_convtune(self, tensors: tuple[Tensor, ...]) -> Any:
        """y and the statistics, or None where no kernel is ready, or PyTorch's is faster."""
        return self._forward(tensors, self.momentum)

    def _normalise(self, given: dict[str, Tensor]) -> Tensor:
        x, weight, bias = given["x"], given.get("weight"), given.get("bias")
        x = x + given["shift"] if "shift" in given else x
        if x.dtype not in (self.dtype, torch.float64):  # a job checks kernels against fp64
            x = x.to(self.dtype)
        if self.kind == "pixel":
            y = functional.normalize(x, dim=1, eps=self.epsilon).to(self.out_dtype) * self.gain
            per_channel = (-1,) + (1,) * (y.dim() - 2)
            y = y if weight is None else y.mul_(weight.view(per_channel))
            return y if bias is None else y.add_(bias.view(per_channel))
        if x.dtype is torch.float32:
            weight, bias = (None if vector is None else vector.float() for vector in (weight, bias))
        if self.kind == "group":
            return functional.group_norm(x, self.groups, weight, bias, self.epsilon)
        if self.kind == "instance":
            return functional.instance_norm(x, weight=weight, bias=bias, eps=self.epsilon)
        running = given.get("running_mean"), given.get("running_variance")
        return functional.batch_norm(x, *running, weight, bias, self.training, self.momentum, self.epsilon)

    def by_pytorch(self, tensors: tuple[Tensor, ...]) -> Tensor:
        given = dict(zip(self.names, tensors, strict=True))
        with scope.paused():  # a kernel for the norm alone would be compiled for nothing
            y = self._normalise(given)
        if "residual" in given:
            y = y.to(self.out_dtype) + given["residual"]
        in_place = not self.needs_gradients or self.activation in ("relu", "relu6")
        y = activate(y, self.activation, self.negative_slope, in_place).to(self.out_dtype)
        return restrided(y) if self.restrides else y

    def __call__(self, *tensors: Tensor) -> Tensor:
        results = self.by_convtune(tensors)
        if results is None:
            y = self.by_pytorch(tensors)
            if self.needs_gradients and not self._has_asked_for_backward:
                self._ask_for_backward(tensors, y)
            return y
        if not self.needs_gradients:
            return results[0]
        return self._attached(tensors, results)

    def surveyed(self, tensors: tuple[Tensor, ...]) -> Tensor:
        """Lists the backward call only if that pass runs, which then is PyTorch's and needs no statistics."""
        self.by_convtune(tensors)
        with torch.no_grad():
            y = self.by_pytorch(tensors).contiguous(memory_format=suggest_memory_format(tensors[0]))
        return self._attached(tensors, (y, *self._made_up(tensors))) if self.needs_gradients else y

    def _made_up(self, tensors: tuple[Tensor, ...]) -> list[Tensor]:
        """The results after y. The tensor after x is a parameter, if there is any."""
        (images, channels, *_), parameter = tensors[0].shape, tensors[:2][-1]
        shape = (channels,) if self.kind == "batch" else (images, self.groups or channels)
        return [*[parameter.new_ones(shape, dtype=torch.float32)] * 2, parameter.new_ones(2, channels)]

    def _attached(self, tensors: tuple[Tensor, ...], results: Any) -> Tensor:
        return _attach(self, (*tensors, *results), *[tensors[at] for at in self._sources_at])

    def _ask_for_backward(self, tensors: tuple[Tensor, ...], y: Tensor) -> None:
        """So that its kernel is compiled beside the forward pass's. No result is used."""
        self._has_asked_for_backward = self._is_asking = True
        available = (*tensors, y, *self._made_up(tensors))
        try:
            self._backward([*[available[at] for at in self._saved_at + self._bias_at], y])
        finally:
            self._is_asking = False

    def _backward_by_pytorch(self, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        """For a job to measure against: the kernel's four results, as far as they are needed."""
        if self._is_asking:
            raise RuntimeError("its statistics are made up")
        found = self._gradients_by_pytorch(dict(zip(self._saved, tensors, strict=False)), tensors[-1])
        return list(map(dict(zip(self.needs_gradients, found, strict=True)).get, _DIFFERENTIABLE))

    def gradients(self, saved: tuple[Tensor, ...], dy: Tensor) -> list[Tensor]:
        # Gradients are on in a backward pass that is to be differentiated in its turn.
        is_plain = not torch.is_grad_enabled() and type(dy) is Tensor and not _is_transformed(dy)
        if is_plain and (results := self._backward((*saved, dy))) is not None:
            results = (*results, dy)
            return [results[at] for at in self._gradient_at]
        return self._gradients_by_pytorch(dict(zip(self._saved, saved, strict=True)), dy)

    def _gradients_by_pytorch(self, given: dict[str, Tensor], dy: Tensor) -> list[Tensor]:
        """Computes the norm again, with no running statistics to move, and has autograd differentiate it."""
        is_recorded = torch.is_grad_enabled()
        if "y" in given:
            dy = torch.ops.aten.threshold_backward(dy, given["y"], 0)
        with torch.enable_grad(), scope.paused():
            # New tensors, so that a gradient is of this use alone, and no hook on a parameter runs twice.
            for name in given.keys() & self.needs_gradients:
                given[name] = (
                    given[name].view_as(given[name]) if is_recorded else given[name].detach().requires_grad_()
                )
            # The CPU's group norm has no batched backward pass for channels last.
            operands = given | {"x": given["x"].contiguous()} if self.kind == "group" else given
            y = self._normalise(operands)
            if "affine" in given:  # the activation must see what it saw in the forward pass
                with torch.no_grad():
                    earlier = dict(zip(("weight", "bias"), given["affine"], strict=True))
                    y.data.copy_(self._normalise(operands | earlier))
            if "y" not in given:
                y = y.to(self.out_dtype) + given["residual"] if "residual" in given else y
                y = activate(y, self.activation, self.negative_slope)
            y = y.to(self.out_dtype)
            names = [name for name in self.needs_gradients if name in given]
            sources = [given[name] for name in names]
            found = torch.autograd.grad(y, sources, dy, create_graph=is_recorded) if names else ()
        return [dict(zip(names, found, strict=True)).get(name, dy) for name in self.needs_gradients]


def _is_transformed(dy: Tensor) -> bool:
    """As in a vectorised Jacobian, or under a mode that should see PyTorch's own operations."""
    C: Any = torch._C
    is_batched = C._functorch.is_legacy_batchedtensor(dy) or C._are_functorch_transforms_active()
    return is_batched or C._len_torch_dispatch_stack() > 0 or torch.autograd.forward_ad._current_level >= 0


class _Attach(torch.autograd.Function):
    """Gives a result that a kernel has already computed its place in autograd's graph."""

    @staticmethod
    def forward(ctx: Any, norm: Norm, available: tuple[Tensor, ...], *sources: Tensor) -> Tensor:
        ctx.save_for_backward(*[available[at] for at in norm._saved_at])
        ctx.set_materialize_grads(False)
        ctx.norm, ctx.level, ctx.bias = norm, scope.thread.level, [available[at] for at in norm._bias_at]
        return available[len(norm.names)]

    @staticmethod
    def backward(ctx: Any, *dy: Any) -> Any:
        if dy[0] is None:  # zeros in its place would have an optimiser step parameters that it skips
            return (None,) * len(ctx.needs_input_grad)
        # A converted model's level is its thread's, and autograd has threads of its own.
        with scope.at_least(ctx.level) if ctx.level > scope.level() else contextlib.nullcontext():
            return None, None, *ctx.norm.gradients((*ctx.saved_tensors, *ctx.bias), *dy)


# `Function.apply` spends microseconds on looking for transforms, under which no program runs.
_attach = super(torch.autograd.Function, _Attach).apply  # type: ignore[misc]
