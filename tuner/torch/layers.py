"""Converted convolution layers."""

import contextlib
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import Tensor, nn

from tuner.torch import folding, ops
from tuner.torch.classes import change_class, derived_class

ORDINARY = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Converted(nn.modules.conv._ConvNd):
    """Sits just before PyTorch's class, behind any subclass, whose own methods therefore still run."""

    convtune_force = False

    def takes(self, x: Any, w: Any) -> bool:
        return ops.may_run(x, w, self.convtune_force) and 0 <= w.dim() - x.dim() <= 1

    def padded(self, x: Tensor, w: Tensor) -> tuple[Tensor, ops.Geometry]:
        """As in PyTorch, what is not zeros at both ends alike is padded beforehand."""
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            x = nn.functional.pad(x, self._reversed_padding_repeated_twice, mode=self.padding_mode)
            padding = (0,) * (w.dim() - 2)
        elif isinstance(padding, str):
            totals = [
                d * (f - 1) * (padding == "same") for d, f in zip(self.dilation, w.shape[2:], strict=True)
            ]
            padding = tuple([total // 2 for total in totals])
            if any(total % 2 for total in totals):
                x = nn.functional.pad(x, [end for total in reversed(totals) for end in (0, total % 2)])
        return x, ops.Geometry(
            self.stride, padding, self.dilation, self.transposed, self.output_padding, self.groups
        )

    def convolve(self, x: Tensor, w: Tensor, bias: Tensor | None, geometry: ops.Geometry) -> Tensor:
        if x.dim() < w.dim():
            return self.convolve(x.unsqueeze(0), w, bias, geometry).squeeze(0)
        return ops.convolution(self, x, w, bias, geometry, self.convtune_force)

    def train(self, mode: bool = True) -> Any:
        folding.outdate(self)
        return super().train(mode)

    def _apply(self, *arguments: Any, **named: Any) -> Any:
        folding.outdate(self)
        return super()._apply(*arguments, **named)

    def _load_from_state_dict(self, *arguments: Any, **named: Any) -> None:
        folding.outdate(self)
        super()._load_from_state_dict(*arguments, **named)


def _hook_point(base: Any) -> type:
    """A class with the one method of `base` that runs the convolution."""

    def conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self.takes(input, weight):
            return base._conv_forward(self, input, weight, bias)
        x, geometry = self.padded(input, weight)
        return self.convolve(x, weight, bias, geometry)

    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            return base.forward(self, input, output_size)
        sizes, weight = (self.stride, self.padding, self.kernel_size), self.weight
        extra = self._output_padding(input, output_size, *sizes, len(self.kernel_size), self.dilation)
        if not self.takes(input, weight):
            # Not `base.forward`, which would compute a parametrized weight a second time.
            transpose = getattr(nn.functional, f"conv_transpose{len(self.kernel_size)}d")
            return transpose(input, weight, self.bias, *sizes[:2], extra, self.groups, self.dilation)
        geometry = ops.Geometry(self.stride, self.padding, self.dilation, True, extra, self.groups)
        return self.convolve(input, weight, self.bias, geometry)

    members: dict[str, Any] = {"forward": forward} if base in TRANSPOSED else {"_conv_forward": conv_forward}
    return derived_class(_converted_class, base, (Converted, base), **members)


@cache
def _converted_class(original: type) -> type:
    if original in ORDINARY + TRANSPOSED:
        return _hook_point(original)
    base = next(base for base in ORDINARY + TRANSPOSED if issubclass(original, base))
    later = getattr(original, "cls_to_become", None)  # a lazy layer changes its class at the first call
    members = {"cls_to_become": _converted_class(later)} if later else {}
    return derived_class(_converted_class, original, (original, _converted_class(base)), **members)


def is_plain(module: nn.Module) -> bool:
    """Whether it is a converted layer that does nothing but its convolution."""
    if not isinstance(module, Converted) or "forward" in vars(module) or hasattr(module, "cls_to_become"):
        return False
    plain: Any = _converted_class(next(base for base in ORDINARY + TRANSPOSED if isinstance(module, base)))
    return type(module).forward is plain.forward and type(module)._conv_forward is plain._conv_forward


def convert_layers(model: nn.Module, force: bool | None) -> None:
    """With `force` None, layers that are already converted keep theirs."""
    for module in model.modules():
        if isinstance(module, ORDINARY + TRANSPOSED):
            if not isinstance(module, Converted):
                change_class(module, _converted_class)
            if force is not None:
                vars(module)["convtune_force"] = force


@contextlib.contextmanager
def restoring(model: nn.Module) -> Iterator[None]:
    """Undo any conversion of the model afterwards."""
    before = [(module, type(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for module, cls, state in before:
            # A lazy layer that has run is no longer of its old class.
            has_run = hasattr(cls, "cls_to_become") and not hasattr(module, "cls_to_become")
            module.__class__ = getattr(cls, "cls_to_become") if has_run else cls  # noqa: B009
            for name in ("convtune_force", "convtune_fusion"):
                vars(module).pop(name, None)
                vars(module).update({name: state[name]} if name in state else {})
