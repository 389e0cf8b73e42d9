"""Gives modules a second, fused `forward`. The first still runs whenever the second might differ."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn
from torch.nn.modules import module as global_hooks
from torch.nn.modules.batchnorm import _BatchNorm

from tuner.torch import layers
from tuner.torch.chains import Fuser
from tuner.torch.classes import change_class, derived_class
from tuner.torch.tracing import has_hooks, is_inlined, trace


@dataclass(frozen=True)
class _Variant:
    """A fused `forward`, and what it assumes."""

    forward: Callable[..., Any]
    arity: int
    children: list[tuple[nn.Module, list[nn.Module | None]]]  # of the module and its inlined sequences
    bypassed: list[nn.Module]
    norms: list[nn.Module]

    def holds_for(self, arguments: tuple[Any, ...]) -> bool:
        if (
            len(arguments) != self.arity
            or global_hooks._global_forward_hooks
            or global_hooks._global_forward_pre_hooks
        ):
            return False
        for parent, children in self.children:
            if list(parent._modules.values()) != children:
                return False
        return (
            all([isinstance(argument, Tensor) for argument in arguments])
            and not any([has_hooks(module) for module in self.bypassed])
            and not any([norm.training for norm in self.norms])
        )


def _sequences(module: nn.Module) -> Iterator[nn.Module]:
    """The containers below a module whose contents its trace may name."""
    for child in module.children():
        if is_inlined(child) or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
            yield from _sequences(child)


def _variant(module: nn.Module, training: bool) -> _Variant | None:
    parents = [module, *_sequences(module)]
    if not any(layers.is_plain(child) for parent in parents for child in parent.children()):
        return None
    forward = getattr(module, "convtune_unfused", module.forward)
    graph = trace(module, forward.__func__, training) if inspect.ismethod(forward) else None
    absorbed = Fuser(module, graph, folds_norms=not training).absorbed if graph else []
    if not graph or not absorbed:
        return None
    return _Variant(
        type(
            fx.GraphModule(module, graph)
        ).forward,  # it only names attributes, so it runs on the module itself
        len(graph.find_nodes(op="placeholder")),
        [(parent, list(parent._modules.values())) for parent in parents],
        list(dict.fromkeys(absorbed + parents[1:])),
        [each for each in absorbed if isinstance(each, _BatchNorm)],
    )


@functools.cache
def _fused_class(original: Any) -> type:
    @functools.wraps(original.forward)
    def forward(self: Any, *arguments: Any, **named: Any) -> Any:
        variant = self.convtune_fusion[1 if self.training else 0]
        if variant is not None and not named and variant.holds_for(arguments):
            return variant.forward(self, *arguments)
        return original.forward(self, *arguments, **named)

    def set_attribute(self: Any, name: str, value: Any) -> None:
        if name != "training" and name in vars(self):  # the trace may have frozen its old value
            vars(self).pop("convtune_fusion", None)
        original.__setattr__(self, name, value)

    def get_state(self: Any) -> dict[str, Any]:
        return {
            name: value for name, value in original.__getstate__(self).items() if name != "convtune_fusion"
        }

    def set_state(self: Any, state: dict[str, Any]) -> None:
        original.__setstate__(self, state)
        _fuse_one(self)

    special = {"__setattr__": set_attribute, "__getstate__": get_state, "__setstate__": set_state}
    members = {"forward": forward, "convtune_unfused": original.forward, "convtune_fusion": (None, None)}
    return derived_class(_fused_class, original, (original,), **special, **members)


def _fuse_one(module: nn.Module) -> None:
    variants = _variant(module, training=False), _variant(module, training=True)
    if any(variants) and not hasattr(module, "convtune_fusion"):
        change_class(module, _fused_class)
    if hasattr(module, "convtune_fusion"):
        vars(module)["convtune_fusion"] = variants


def fuse_modules(model: nn.Module) -> None:
    for module in model.modules():
        _fuse_one(module)
