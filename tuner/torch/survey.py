"""Runs a model once, leaving no trace, to see which problems its layers would look up."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves, tree_map_only

from solvers.problem import Problem
from tuner import settings
from tuner.runtime.call import Site
from tuner.runtime.find import NotTunedError, resolve
from tuner.torch import fusion, layers, routes


@dataclass(frozen=True)
class Placement:
    """Where one problem of one layer runs. `source` is a solution's, or the reason why PyTorch runs it."""

    layer: str
    problem: Problem
    solver: str  # "pytorch" for PyTorch's own kernel
    source: str

    def __str__(self) -> str:
        return f"{self.layer}  {self.problem}  {self.solver} ({self.source})"


@contextlib.contextmanager
def _state_kept(model: nn.Module, tensors: Sequence[Tensor]) -> Iterator[None]:
    """A forward pass moves running statistics and the random generators."""
    buffers = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and not is_lazy(buffer)
    ]
    for module, name, buffer in buffers:
        module._buffers[name] = buffer.clone()
    try:
        with torch.random.fork_rng({tensor.device.index for tensor in tensors if tensor.is_cuda}):
            yield
    finally:
        for module, name, buffer in buffers:
            module._buffers[name] = buffer


def _stand_in(tensor: Tensor) -> Tensor:
    """A copy with the same strides, which the model may change in place."""
    with torch.no_grad():
        copy = (
            tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
            if all(tensor.stride())
            else tensor.detach()
        )
    return copy.requires_grad_(tensor.requires_grad)


def calls(
    model: nn.Module, inputs: Sequence[Any], named_inputs: Mapping[str, Any], fuse: bool
) -> list[tuple[nn.Module | None, Site, bool]]:
    """Each convolution call of one step: its layer, its arguments, and whether the layer is forced."""
    inputs, named_inputs = tree_map_only(Tensor, _stand_in, (inputs, named_inputs))
    tensors = [
        each
        for each in (*tree_leaves((inputs, named_inputs)), *model.parameters())
        if isinstance(each, Tensor)
    ]
    surveyed: list[tuple[nn.Module | None, Site, bool]] = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(layers.restoring(model))
        stack.enter_context(_state_kept(model, tensors))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.callback(routes.survey.reset, routes.survey.set(surveyed))
        layers.convert_layers(model, force=None)
        if fuse:
            fusion.fuse_modules(model)
        outputs = tree_leaves(model(*inputs, **named_inputs))
        results = [each for each in outputs if isinstance(each, Tensor) and each.requires_grad]
        if model.training and results:
            sources = [each for each in tensors if each.requires_grad]
            torch.autograd.grad(results, sources, list(map(torch.ones_like, results)), allow_unused=True)
    return surveyed


def placement(name: str, site: Site, force: bool) -> Placement:
    """What the stored records say now. Nothing is timed, whatever the find mode."""
    problem, device, now = site.request.problem, site.device, settings.current()
    try:
        verdict = routes.decide(
            problem, device, now, force, lambda: resolve(problem, device, None, now, False)
        )
    except NotTunedError as error:
        return Placement(name, problem, "none", str(error))
    if isinstance(verdict, str):
        return Placement(name, problem, "pytorch", verdict)
    return Placement(name, problem, verdict.best.solver, verdict.best.source)
