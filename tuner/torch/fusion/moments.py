"""Has a convolution write the moments of its result, so that the norm after it reads that result once."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from tuner import settings
from tuner.runtime.arguments import FORWARD, Options
from tuner.runtime.call import Arrays, Call, Dense
from tuner.torch import fused, native
from tuner.torch.direct import FusedCall
from tuner.torch.fusion import aliasing, layouts, patterns
from tuner.torch.fusion.graph import value_of
from tuner.torch.fusion.patterns import Chain

# Of the result. A smaller one is largely read from L2, and its step may be waiting for the host.
_MIN_BYTES = 2**60


def wanted(chain: Chain) -> str | None:
    """The kind of moments that a norm would take from this convolution's chain."""
    last, geometry, y = chain.nodes[-1], chain.options["geometry"], value_of(chain.head)
    # A single input channel is the depthwise solver's.
    is_dense = geometry.groups == 1 and not geometry.transposed and value_of(chain.operands["w"]).shape[1] > 1
    if not is_dense or y.nbytes < _MIN_BYTES:
        return None
    if not layouts.is_faster_channels_last(chain.head.meta["device"], y.dtype):
        return None
    norms = (norm for norm in map(patterns.start_norm, last.users) if norm and norm.operands["x"] is last)
    return None if aliasing.is_written_after(last, last) else next(filter(None, map(taken_by, norms)), None)


def taken_by(norm: Chain) -> str | None:
    kinds = {
        "batch": "batch" if norm.options.get("training") else None,
        "group": "image",
        "instance": "image",
    }
    return kinds.get(norm.options["kind"])


def start_in_training(head: fx.Node) -> Chain | None:
    """PyTorch's backward pass must get the operands and the padding that it would have got."""
    chain = patterns.start_convolution(head) if head.meta.get("needs_gradient") else None
    is_plain = chain and chain.nodes == [head] and not chain.options["geometry"].padding_after
    return chain if chain and is_plain and wanted(chain) else None


def _describe(fixed: tuple[Options, str], arrays: Arrays) -> Call:
    call: Any = fused.describe((FORWARD, fixed[0]), arrays)
    problem = replace(call.problem, moments=fixed[1])
    # db-only runs nothing but the problems that a survey lists, and those have no moments.
    is_allowed = settings.current().find_mode != "db-only"
    if not (is_allowed and problem.channels_last and problem.size_bytes("y") >= _MIN_BYTES):
        raise ValueError("the norm sums for itself")
    moments = Dense(problem.shape("moments"), False, "fp32")
    return replace(call, problem=problem, results={**call.results, "moments": moments})


class WithMoments:
    """Calling it gives the convolution's result, and puts the moments in a list if a kernel wrote them."""

    def __init__(self, plain: fused.Convolution, kind: str, needs_gradient: bool) -> None:
        self._plain, self._kind, self._needs_gradient = plain, kind, needs_gradient
        fixed, results = (plain.options, kind), ("y", "moments")
        self._call = FusedCall(
            _describe, fixed, plain.names, results, self._by_pytorch, native.REPLAY_PAIR, plain.restrides
        )

    def _by_pytorch(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        y = self._plain.by_pytorch(tensors)
        axes = [0, *range(2, y.dim())][self._kind == "image" :]
        return y, torch.stack(torch.std_mean(y, axes, correction=0)[::-1], -1).float().view(-1, 2)

    def __call__(self, *tensors: Tensor, moments: list[Tensor]) -> Tensor:
        if not (results := self._call(tensors)):
            return self._plain.by_pytorch(tensors) if self._needs_gradient else self._plain(*tensors)
        moments.append(results[1])
        return _attach(self._plain.geometry, results, *tensors) if self._needs_gradient else results[0]


class _Attach(torch.autograd.Function):
    """Gives the result the backward pass that `torch.convolution` would have given it."""

    @staticmethod
    def forward(
        ctx: Any, geometry: fused.Geometry, results: Any, x: Tensor, w: Tensor, *bias: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, w)
        ctx.set_materialize_grads(False)
        ctx.geometry = geometry
        return results[0]

    @staticmethod
    def backward(ctx: Any, *dy: Any) -> Any:
        if dy[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        (x, w), needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        gradients = _backward(*dy, x, w, w.shape[:1], *ctx.geometry[:6], (*needed, False)[:3])
        return None, None, *gradients[: len(needed)]


_attach = super(torch.autograd.Function, _Attach).apply  # type: ignore[misc]  # as in fused_norm.py
_backward = torch.ops.aten.convolution_backward.default
