"""What runs in db-only without a record of its own, because the first release ran it without one."""

import itertools
import weakref
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from solvers.problem import Problem
from tuner.runtime.arguments import FORWARD, TRANSPOSE, Function, Options
from tuner.runtime.binding import Binding, bound, declined
from tuner.runtime.call import Site
from tuner.select import records
from tuner.settings import Settings
from tuner.torch import scope

# For each live conversion, the `_kind` of its standard layers. A call is known to be such a layer's only
# by this, since the backward pass, compiled graphs and fused programs all run outside the layer itself.
conversions: weakref.WeakKeyDictionary[Any, frozenset[Hashable]] = weakref.WeakKeyDictionary()


def _kind(filter_size: Any, channels: int, stride: Any, groups: int) -> Hashable:
    """Programs set a layer's sizes to plain numbers as well as to tuples."""
    return int(np.prod(filter_size)), channels, int(np.max(stride)), groups


def _is_standard(module: nn.Module) -> bool:
    """Whether it is a convolution layer whose `forward` is PyTorch's, or calls that."""
    code = isinstance(module, nn.modules.conv._ConvNd) and getattr(type(module).forward, "__code__", None)
    return bool(code and {"forward", "_conv_forward", "_output_padding"} & set(code.co_names))


def standard_layers(model: nn.Module) -> frozenset[Hashable]:
    layers: Iterable[Any] = filter(_is_standard, model.modules())
    return frozenset(_kind(each.kernel_size, each.out_channels, each.stride, each.groups) for each in layers)


def _fused_forms(problem: Problem) -> list[Problem]:
    """That release fused a norm, a residual and ReLU even where a gradient was needed."""
    forms = itertools.product(sorted({problem.bias, True}), (False, True), (None, "relu"))
    _itself, *fused = (replace(problem, bias=b, residual=r, activation=a) for b, r, a in forms)
    return fused


def stand_in(
    site: Site, function: Function, w: Any, transposed: bool, options: Options, settings: Settings
) -> Binding | None:
    """None where the missing record is an error."""
    problem = site.problem
    is_plain = not (problem.scale or problem.residual or problem.activation)
    may_borrow = is_plain and function in (FORWARD, TRANSPOSE)
    if may_borrow and (solutions := records.known(problem, site.device, settings, _fused_forms).solutions):
        try:
            return bound(site, solutions[0], settings)
        except Exception:  # libraries raise what they like
            return declined(problem, f"{solutions[0].solver} cannot be loaded")
    channels = w.shape[1] * options.groups if transposed else len(w)
    kind = _kind(w.shape[2:], channels, options.stride, options.groups)
    if scope.process_level() or not conversions or any(kind in layers for layers in conversions.values()):
        return None
    return declined(problem, "a functional call with no record")
