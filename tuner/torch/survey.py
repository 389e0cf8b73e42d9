"""Runs a model once, leaving no trace, to see which problems its layers would look up."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves, tree_map_only

from solvers.problem import Problem
from tuner import settings
from tuner.runtime.call import Site
from tuner.runtime.find import NoSolverError, NotTunedError, resolve
from tuner.torch import fusion, override, routes, scope


@dataclass(frozen=True)
class Placement:
    """Where one problem of one layer runs. `source` is a solution's, or the reason why PyTorch runs it."""

    layer: str
    problem: Problem
    solver: str  # "pytorch" for PyTorch's own kernel
    source: str

    def __str__(self) -> str:
        return f"{self.layer}  {self.problem}  {self.solver} ({self.source})"


class Call(NamedTuple):
    layer: nn.Module
    site: Site
    remark: str  # why no more is fused into it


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


class _Listener:
    """Lists each call with the layer that makes it: its filter's owner, or else the running module."""

    def __init__(self, model: nn.Module) -> None:
        self.calls: list[Call] = []
        self._model, self._members = model, set(model.modules())
        self._running, self._thread = [model], threading.get_ident()
        self._layers: dict[int, nn.Module] = {}  # by the address of an operand, for the backward pass
        self.refusals: dict[nn.Module, str] = {}  # why fused modules run their own code
        self._remark: str | None = None

    @contextlib.contextmanager
    def inside(self, layer: nn.Module, remark: str) -> Iterator[None]:
        """For a fused module's program, which does not call its layers."""
        self._running.append(layer if layer in self._members else self._running[-1])
        self._remark = remark
        try:
            yield
        finally:
            self._running.pop()
            self._remark = None

    def enter(self, module: nn.Module, inputs: Any) -> None:
        if module in self._members and threading.get_ident() == self._thread:
            self._running.append(module)

    def leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if module is self._running[-1] and threading.get_ident() == self._thread:
            self._running.pop()

    def _owner(self, w: Tensor) -> nn.Module | None:
        for module in (self._running[-1], *self._model.modules()):
            for each in module.parameters(recurse=False):
                if type(each) is nn.Parameter and each.shape == w.shape and each.data_ptr() == w.data_ptr():
                    return module
        return None

    def __call__(self, site: Site, w: Tensor) -> None:
        if len(self._running) > 1 or w.data_ptr() not in self._layers:
            self._layers[w.data_ptr()] = self._owner(w) or self._running[-1]
        refused = [each for each in self._running if each in self.refusals]
        reason = f"{type(refused[-1]).__name__}: {self.refusals[refused[-1]]}" if refused else ""
        self.calls.append(
            Call(self._layers[w.data_ptr()], site, reason if self._remark is None else self._remark)
        )


@contextlib.contextmanager
def stepping(
    model: nn.Module, inputs: Sequence[Any], named_inputs: Mapping[str, Any]
) -> Iterator[Callable[[], None]]:
    """What takes an eager step, with the backward pass if the model is training. Steps leave no trace."""
    inputs, named_inputs = tree_map_only(Tensor, _stand_in, (inputs, named_inputs))
    tensors = [
        each
        for each in (*tree_leaves((inputs, named_inputs)), *model.parameters())
        if isinstance(each, Tensor)
    ]

    def step() -> None:
        outputs = tree_leaves(model(*inputs, **named_inputs))
        results = [each for each in outputs if isinstance(each, Tensor) and each.requires_grad]
        if model.training and results:
            sources = [each for each in tensors if each.requires_grad]
            torch.autograd.grad(results, sources, list(map(torch.ones_like, results)), allow_unused=True)

    with _state_kept(model, tensors), torch.compiler.set_stance("force_eager"):
        yield step


def calls(model: nn.Module, inputs: Sequence[Any], named_inputs: Mapping[str, Any], fuse: bool) -> list[Call]:
    """Each convolution call of one step."""
    listener = _Listener(model)
    with contextlib.ExitStack() as stack:
        step = stack.enter_context(stepping(model, inputs, named_inputs))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(override.at_least(scope.SURVEY))
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                stack.enter_context(module.register_forward_pre_hook(listener.enter, prepend=True))
                stack.enter_context(module.register_forward_hook(listener.leave, always_call=True))
        stack.callback(setattr, routes.surveys, "listen", routes.surveys.listen)
        routes.surveys.listen = listener
        if fuse and not fusion.is_fused(model):
            stack.callback(fusion.unfuse, model)
            fusion.fuse(model)
        step()
    return listener.calls


def placement(name: str, site: Site, force: bool) -> Placement:
    """What the stored records say now. Nothing is timed, whatever the find mode."""
    problem, device, now = site.problem, site.device, settings.current()
    try:
        if reason := None if force else routes.refusal(problem, device, now):
            return Placement(name, problem, "pytorch", reason)
        best = resolve(problem, device, None, now, False).best
    except NotTunedError as error:
        return Placement(name, problem, "none", str(error))
    except NoSolverError as error:
        return Placement(name, problem, "pytorch", str(error))
    if reason := None if force else routes.objection(now, best):
        return Placement(name, problem, "pytorch", reason)
    return Placement(name, problem, best.solver, best.source)
