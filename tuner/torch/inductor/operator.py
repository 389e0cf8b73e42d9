"""The custom op that stands for a convolution with its epilogue in a compiled graph."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tuner.torch import fused
from tuner.torch.native import operators

operators.define(
    "fused_convolution(Tensor x, Tensor w, Tensor? bias, Tensor? residual, str description) -> Tensor",
    tags=[torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag],
)
FUSED_CONVOLUTION = torch.ops.convtune.fused_convolution.default
OPERANDS = ("x", "w", "bias", "residual")


def describe(
    geometry: Sequence[Any], activation: str | None = None, negative_slope: float = 0.01, **late: Any
) -> str:
    """The op's last argument. It is text, since compiled code is kept on disk as text."""
    return json.dumps([geometry, activation, negative_slope, late])


@cache
def _described(description: str, names: tuple[str, ...]) -> fused.Convolution:
    geometry, *epilogue, late = json.loads(description)
    sizes: Any = [tuple(field) if type(field) is list else field for field in geometry]
    return fused.Convolution(names, fused.Geometry(*sizes), *epilogue, **late)


def run(*arguments: Any, is_fake: bool = False) -> Tensor:
    given = {name: tensor for name, tensor in zip(OPERANDS, arguments, strict=False) if tensor is not None}
    call = _described(arguments[-1], tuple(given))
    return call.by_pytorch(tuple(given.values())) if is_fake else call(*given.values())


operators.impl("fused_convolution", run, "CompositeExplicitAutograd")
