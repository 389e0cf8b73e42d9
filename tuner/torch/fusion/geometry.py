"""Turns the arguments of `F.conv*` and `F.pad` into a `Geometry`. None stands for what is left to PyTorch."""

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
    transposed = "output_padding" in given
    return Geometry(
        stride, before, dilation, transposed, output_padding, groups, None if after == before else after
    )


def with_padding(geometry: Any, widths: Sequence[Any]) -> Geometry | None:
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


def padding_widths(geometry: Any) -> list[int]:
    """All of a geometry's padding, as `F.pad` takes it."""
    ends = zip(geometry.padding, geometry.padding_after or geometry.padding, strict=True)
    return [width for pair in reversed(list(ends)) for width in pair]
