"""Turns nearest upsampling and the convolution after it into one transposed convolution.

Repeating each pixel s times is a transposed convolution with s ones, and the two filters combine into one of
k + s - 1 taps. For a 3x3 filter after doubling, that is 4/9 of the products, and no upsampled tensor.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from tuner.torch.fusion import aliasing, patterns
from tuner.torch.fusion.graph import value_of
from tuner.torch.fusion.layouts import with_contiguous_gradient
from tuner.torch.fusion.operators import call_of
from tuner.torch.fusion.patterns import Chain

# Adding up the taps takes a few passes over the filter, and as many launches. On a GPU, the products that
# are saved pay for the passes from so many pixels of the result, and for the launches from so many elements.
_MIN_PIXELS, _MIN_ELEMENTS = 2**15, 2**21


def _summed_filter(
    w: Tensor, taps: list[int], scales: tuple[int, ...], dtype: torch.dtype, layout: Any
) -> Tensor:
    """With so many taps on each axis. It is made anew in each call, since `w` may have changed."""
    summed = functional.pad(w.float(), [scale - 1 for scale in reversed(scales) for _ in range(2)])
    for axis, (length, scale) in enumerate(zip(taps, scales, strict=True), 2):
        first, *others = (summed.narrow(axis, start, length) for start in range(scale))
        summed = sum(others, first)
    flipped = summed.flip(list(range(2, 2 + len(scales)))).transpose(0, 1)
    return flipped.to(dtype=dtype, memory_format=layout, copy=True)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype)


def _scales(node: fx.Node) -> tuple[int, ...] | None:
    """The whole number by which a nearest upsampling multiplies each spatial axis."""
    name, given = call_of(node)
    if name != "interpolate" or (given["mode"] or "nearest") not in ("nearest", "nearest-exact"):
        return None
    sizes, factors = value_of(given["input"]).shape[2:], given["scale_factor"]
    if factors is None:  # it is given the result's size
        pairs = list(zip(value_of(node).shape[2:], sizes, strict=True))
        if node.meta.get("is_dynamic") or not all(
            type(size) is int and size for pair in pairs for size in pair
        ):
            return None
        factors = [new / old for new, old in pairs]
    factors = factors if isinstance(factors, tuple | list) else [factors] * len(sizes)
    # PyTorch finds the source of a pixel with a rounded reciprocal, which is exact for a power of two.
    is_exact = all(type(factor) in (int, float) and factor in (1, 2, 4, 8) for factor in factors)
    return tuple(map(int, factors)) if is_exact else None


def _pays(head: fx.Node) -> bool:
    result = value_of(head)
    if head.meta.get("device", result.device).type == "cpu":
        return True
    # A symbolic size has the value that it had when the graph was traced.
    elements, channels = (
        size if type(size) is int else size.node.hint or 0 for size in (result.numel(), result.shape[1])
    )
    return elements >= max(_MIN_ELEMENTS, _MIN_PIXELS * channels)


def _take_upsampling(chain: Chain) -> tuple[int, ...] | None:
    """With the casts around it, if they change no value or only do what the convolution would."""
    node, scales = chain.operands["x"], None
    while len(node.users) == 1 and (patterns.is_cast(node) or (not scales and (scales := _scales(node)))):
        chain.nodes.insert(0, node)
        node = node.all_input_nodes[0]
    chain.operands["x"] = node
    exact = {value_of(node).dtype, value_of(chain.head).dtype, torch.float32} & {*patterns.DTYPES}
    return scales if all(value_of(member).dtype in exact for member in (node, *chain.nodes)) else None


def _fits(chain: Chain) -> bool:
    geometry, taps = chain.options["geometry"], value_of(chain.operands["w"]).shape[2:]
    is_plain = {*geometry.stride, *geometry.dilation, geometry.groups} == {1} and not geometry.transposed
    is_known = all(type(length) is int for length in taps) and not chain.operands["w"].meta.get("is_dynamic")
    is_even = is_known and geometry.padding_after is None and all(map(operator.lt, geometry.padding, taps))
    return is_plain and is_even and taps.numel() > 1


def _write(chain: Chain, scales: tuple[int, ...], add: Callable[..., fx.Node]) -> fx.Node:
    def cast(node: Any) -> Any:
        if node is None or value_of(node).dtype is dtype:
            return node
        return patterns.like(add(_cast, node, dtype), node, value_of(node).to(dtype))

    result, w = value_of(chain.head), chain.operands["w"]
    dtype, (k, c, *old_taps) = result.dtype, value_of(w).shape
    taps = [length + scale - 1 for length, scale in zip(old_taps, scales, strict=True)]
    padding = [
        length - 1 - width for length, width in zip(old_taps, chain.options["geometry"].padding, strict=True)
    ]
    source = add(with_contiguous_gradient, w) if w.meta.get("needs_gradient") else w
    summed = add(
        _summed_filter, source, taps, scales, dtype, torch._prims_common.suggest_memory_format(result)
    )
    patterns.like(summed, w, result.new_empty(c, k, *taps))
    x = cast(original := chain.operands["x"])
    # The backward pass reads x itself, where PyTorch's reads the upsampled tensor.
    if x is original and chain.head.meta.get("needs_gradient") and aliasing.may_change(chain.nodes[0], x):
        x = patterns.like(add(torch.clone, x), x, value_of(x))
    operands = x, summed, cast(chain.operands.get("bias"))
    return add(getattr(torch, f"conv_transpose{len(scales)}d"), *operands, scales, padding)


def fold(graph: fx.Graph, add: Callable[..., fx.Node], is_wanted: Callable[[Chain], bool]) -> None:
    """`add(function, *arguments)` adds a call to the graph, and `is_wanted` has the last word on a match."""
    for chain in patterns.chains(graph, [(patterns.start_convolution, ())]):
        if (scales := _take_upsampling(chain)) and _fits(chain) and _pays(chain.head) and is_wanted(chain):
            patterns.replace(chain, partial(_write, chain, scales, add)).meta["is_reordered"] = True
