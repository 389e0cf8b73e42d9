"""Folds a batch norm into the convolution before it. The model's own parameters never change."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from tuner.runtime.call import Call


@dataclass
class Folded:
    stamp: list[Any] | None  # of the tensors that it was made from
    weight: Tensor
    bias: Tensor
    # The circumstances of the latest inference with them, and its call. The next is nearly always the same.
    latest: tuple[object, Call | None] = (None, None)


_kept: WeakKeyDictionary[nn.Module, dict[tuple[int, torch.dtype], Folded]] = WeakKeyDictionary()


def outdate(conv: nn.Module) -> None:
    """For changes that no version counter shows. The memory stays, since a captured graph may read it."""
    for folded in _kept.get(conv, {}).values():
        folded.stamp = None


def fold(conv: Any, norm: Any, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The filter and bias that give norm(conv(x))."""
    scale = torch.rsqrt(norm.running_var.float() + norm.eps)
    if norm.weight is not None:
        scale = scale * norm.weight
    mean = norm.running_mean.float()
    bias = (-mean if conv.bias is None else conv.bias - mean) * scale
    if norm.bias is not None:
        bias = bias + norm.bias
    taps = [1] * (weight.dim() - 2)
    if conv.transposed:
        rows = scale.view(conv.groups, 1, -1).expand(-1, weight.shape[0] // conv.groups, -1)
        return (weight * rows.reshape(*weight.shape[:2], *taps)).to(dtype), bias.to(dtype)
    return (weight * scale.view(-1, 1, *taps)).to(dtype), bias.to(dtype)


def kept_fold(conv: Any, norm: Any, weight: Tensor, dtype: torch.dtype) -> Folded | None:
    """What `fold` gives, kept until a tensor behind it changes. None where each call must fold anew."""
    if torch.compiler.is_compiling() or not isinstance(weight, nn.Parameter):
        return None
    tensors = (*conv._parameters.values(), *norm._parameters.values(), *norm._buffers.values())
    sources = [tensor for tensor in tensors if tensor is not None]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in sources):
        return None
    stamp = [norm.eps, *[(each.data_ptr(), each.is_inference() or each._version) for each in sources]]
    by_norm = _kept.get(conv) or _kept.setdefault(conv, {})
    kept = by_norm.get((id(norm), dtype))
    if kept and kept.stamp == stamp:
        return kept
    if weight.is_cuda and torch.cuda.is_current_stream_capturing():  # nothing is computed until a replay
        return None
    with torch.inference_mode(False), torch.no_grad():
        fresh = Folded(stamp, *fold(conv, norm, weight, dtype))
        if (
            kept
            and all(getattr(kept.weight, name) == getattr(fresh.weight, name) for name in ("device", "shape"))
            and kept.weight.stride() == fresh.weight.stride()
        ):
            fresh = Folded(stamp, kept.weight.copy_(fresh.weight), kept.bias.copy_(fresh.bias))
    if weight.is_cuda:
        torch.cuda.current_stream(weight.device).synchronize()  # any stream may be the next to read them
    by_norm[id(norm), dtype] = fresh
    return fresh
