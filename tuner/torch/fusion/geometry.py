"""Turns the arguments of `F.conv*` into a `Geometry`. None stands for what is left to PyTorch."""

from collections.abc import Mapping, Sequence
from typing import Any

from tuner.torch.fused import Geometry


def _per_axis(value: Any, axes: int) -> Any:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    values *= axes if len(values) == 1 else 1
    return values if len(values) == axes and all(type(each) is int for each in values) else None


def of_convolution(given: Mapping[str, Any], filter_shape: Sequence[int]) -> Geometry | None:
    """`given` has the arguments by name. Only a transposed convolution has an `output_padding`."""
    axes, padding, groups = len(filter_shape) - 2, given["padding"], given["groups"]
    stride, dilation = _per_axis(given["stride"], axes), _per_axis(given["dilation"], axes)
    output_padding = _per_axis(given.get("output_padding", 0), axes)
    before = after = _per_axis(0 if padding == "valid" else padding, axes)
    if padding == "same" and dilation and stride == (1,) * axes:
        totals = [step * (taps - 1) for step, taps in zip(dilation, filter_shape[2:], strict=True)]
        before, after = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    if not (stride and dilation and output_padding and before and type(groups) is int):
        return None
    if (transposed := "output_padding" in given) and isinstance(padding, str):
        return None
    return Geometry(
        stride, before, dilation, transposed, output_padding, groups, None if after == before else after
    )
