"""What the ways to describe a layer have in common: layouts, pad modes and transposition."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from solvers.buffers import DIRECTIONS
from solvers.dtypes import TYPES

_CHANNELS_LAST = {"NCHW": False, "NCDHW": False, "NHWC": True, "NDHWC": True}
LAYOUT_FLAGS = ("--in_layout", "--fil_layout", "--out_layout")

Axes = dict[str, tuple[int, ...]]


class Description(NamedTuple):
    """The fields of a `Problem` for each direction that a command runs, and remarks
    on what was not taken as written."""

    directions: list[dict[str, Any]]
    notes: Sequence[str]
    operation: str = "conv"


def all_directions(dtype: str) -> Sequence[str]:
    return DIRECTIONS[:1] if TYPES[dtype].is_quantised else DIRECTIONS


def is_transposed(mode: str) -> bool:
    if mode.lower() not in ("conv", "convolution", "trans", "transpose"):
        raise ValueError(f"the mode must be conv or trans, not {mode!r:.40}")
    return mode.lower().startswith("trans")


def mode_padding(mode: str, axes: Axes) -> Axes:
    """The `pad` that one of MIOpen's pad modes sets, and for "same" the `output` as well."""
    if mode.lower() not in ("default", "same", "valid"):
        raise ValueError(f"the pad mode must be default, same or valid, not {mode!r:.40}")
    is_dilated = max(axes["dilation"]) > 1 and max(axes["filter"]) > 1
    if mode.lower() == "default" or is_dilated or min(axes["stride"]) < 1:
        return {}
    if mode.lower() == "valid":
        return {"pad": (0,) * len(axes["pad"])}
    output = tuple(-(-size // stride) for size, stride in zip(axes["input"], axes["stride"], strict=True))
    totals = map(total_padding, axes["input"], output, axes["filter"], axes["stride"], axes["dilation"])
    return {"pad": tuple(max(total, 0) // 2 for total in totals), "output": output}


def total_padding(x_size: int, y_size: int, taps: int, stride: int, dilation: int) -> int:
    """How far the last window ends beyond x along one axis, if the first one starts with x."""
    return stride * (y_size - 1) + dilation * (taps - 1) + 1 - x_size


@lru_cache(maxsize=64)
def settle_layout(*layouts: str) -> tuple[bool, tuple[str, ...]]:
    """Whether the first of these layouts is channels-last, and a note if the others differ."""
    # rocMLIR numbers the spatial axes, and shows the groups' axis: N01GC is NHWC.
    numbered = (layout.upper().replace("G", "") or "NCHW" for layout in layouts)
    names = [name.replace("012", "DHW").replace("01", "HW") for name in numbered]
    if names[0] not in _CHANNELS_LAST:
        raise ValueError(f"the layout must be one of {', '.join(_CHANNELS_LAST)}, not {layouts[0]!r:.40}")
    channels_last = _CHANNELS_LAST[names[0]]
    agree = all(_CHANNELS_LAST.get(name) == channels_last for name in names)
    return channels_last, () if agree else ("the tensors' layouts differ, so the input's is used for all",)


def convolution_fields(directions: Sequence[str], **fields: Any) -> list[dict[str, Any]]:
    """A problem's fields for each direction. A transposed layer, described by the tensor fed in and the
    channels that it produces, becomes the ordinary convolution that leads back."""
    output_pad = fields.pop("output_pad")
    if fields.pop("transposed", False):
        window = [fields[name] for name in ("filter", "stride", "dilation")]
        if any(not 0 <= extra < max(s, d, 1) for extra, _, s, d in zip(output_pad, *window, strict=True)):
            raise ValueError(f"the output padding {output_pad} must be less than the stride or the dilation")
        axes = zip(fields["pad"], output_pad, fields["input"], *window, strict=True)
        produced = tuple(total_padding(0, *axis) - 2 * pad + extra for pad, extra, *axis in axes)
        if min(produced) < 1:
            raise ValueError(f"the transposed output would have the size {produced}")
        fields |= {"c": fields["k"], "k": fields["c"], "input": produced, "output": fields["input"]}
        directions = [{"fwd": "bwd-data", "bwd-data": "fwd"}.get(name, name) for name in directions]
    return [{"direction": direction, **fields} for direction in directions]
