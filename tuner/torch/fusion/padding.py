"""Concatenation and then reflected or replicated padding, as causal video layers do them, with one copy."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, fx
from torch._prims_common import suggest_memory_format
from torch.nn import functional

from tuner.torch.fusion import aliasing, layouts, patterns
from tuner.torch.fusion.graph import add_call, value_of
from tuner.torch.fusion.operators import call_of
from tuner.torch.fusion.patterns import Chain

_MIN_ELEMENTS = 2**25  # on a GPU, for the copy that is saved to pay for the borders' launches


def _padded_concatenation(parts: Sequence[Tensor], axis: int, widths: Sequence[int], mode: str) -> Tensor:
    """Copies the parts into the middle of the result, and then fills its borders from there."""
    (inner := list(parts[0].shape))[axis] = sum(part.shape[axis] for part in parts)
    # `F.pad` lists both ends of the last axis first.
    ends = {len(inner) - 1 - at // 2: (widths[at], widths[at + 1]) for at in range(0, len(widths), 2)}
    others = {(*part.shape[:axis], *part.shape[axis + 1 :]) for part in parts}
    if len(others) > 1 or any(max(pair) >= inner[padded] for padded, pair in ends.items()):
        return functional.pad(torch.cat(list(parts), axis), widths, mode)  # which may raise
    shape = [size + sum(ends.get(at, ())) for at, size in enumerate(inner)]
    last = parts[-1]
    middle = result = torch.empty(
        shape, dtype=last.dtype, device=last.device, memory_format=suggest_memory_format(last)
    )
    for padded, (before, _) in ends.items():
        middle = middle.narrow(padded, before, inner[padded])
    for place, part in zip(middle.split([part.shape[axis] for part in parts], axis), parts, strict=True):
        place.copy_(part)
    for padded, (before, after) in ends.items():
        end = before + inner[padded]
        for start, width, edge, mirrored in (
            (0, before, before, before + 1),
            (end, after, end - 1, end - 1 - after),
        ):
            if width:
                source = (
                    result.narrow(padded, mirrored, width)
                    if mode == "reflect"
                    else result.narrow(padded, edge, 1)
                )
                # A copy of the source, since PyTorch refuses views that interleave in memory.
                result.narrow(padded, start, width).copy_(source.flip(padded))
    return result


def _start(pad: fx.Node) -> Chain | None:
    name, given = call_of(pad)
    if name != "pad" or given["mode"] not in ("reflect", "replicate") or pad.meta["needs_gradient"]:
        return None
    (joining, joined), result = call_of(given["input"]), value_of(pad)
    if joining not in ("cat", "concat", "concatenate") or len(given["input"].users) > 1:
        return None
    parts, axis, widths = joined["tensors"], joined["dim"], given["pad"]
    is_plain = type(axis) is int and all(type(width) is int and width >= 0 for width in widths)
    is_alike = all(
        (value_of(part).dim(), value_of(part).dtype) == (result.dim(), result.dtype) for part in parts
    )
    pays = pad.meta["device"].type == "cpu" or result.numel() >= _MIN_ELEMENTS
    if not (is_plain and is_alike and pays) or aliasing.is_disturbed([given["input"], pad]):
        return None
    options = {"parts": parts, "axis": axis % result.dim(), "widths": widths, "mode": given["mode"]}
    return Chain(pad, [given["input"], pad], options=options)


def join(graph: fx.Graph) -> None:
    for chain in patterns.chains(graph, [(_start, ())]):
        write = partial(add_call, graph, _padded_concatenation, *chain.options.values(), name=layouts.FUSED)
        patterns.replace(chain, write).meta["is_reordered"] = True
