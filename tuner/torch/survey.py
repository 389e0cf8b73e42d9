"""Runs a model once, leaving no trace, to see which problems its layers would look up."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from solvers.problem import Problem
from tuner import settings
from tuner.runtime.call import Call
from tuner.select.choice import NotTunedError
from tuner.select.decide import Facts, decide
from tuner.select.stored import Stored
from tuner.torch import fusion, override, scope, steps


@dataclass(frozen=True)
class Placement:
    """Where one problem of one layer runs. `source` is a solution's, or the reason why PyTorch runs it."""

    layer: str
    problem: Problem
    solver: str  # "pytorch" for PyTorch's own kernel
    source: str

    def __str__(self) -> str:
        return f"{self.layer}  {self.problem}  {self.solver} ({self.source})"


class LayerCall(NamedTuple):
    layer: nn.Module
    call: Call
    remark: str  # why no more is fused into it


class _Listener:
    """Lists each call with the layer that makes it: its filter's owner, or else the running module."""

    def __init__(self, model: nn.Module) -> None:
        self.calls: list[LayerCall] = []
        self._members = dict.fromkeys(model.modules())
        self._parameters = {p.data_ptr() for p in model.parameters() if type(p) is nn.Parameter}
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
        for module in (self._running[-1], *self._members):
            for own in module.parameters(recurse=False):
                if type(own) is nn.Parameter and own.shape == w.shape and own.data_ptr() == w.data_ptr():
                    return module
        return None

    def __call__(self, call: Call, w: Tensor) -> None:
        """A norm gives its input for `w`. Where that is a filter, it standardises weights and is no layer."""
        if call.problem.operation == "norm" and w.data_ptr() in self._parameters:
            return
        if len(self._running) > 1 or w.data_ptr() not in self._layers:
            self._layers[w.data_ptr()] = self._owner(w) or self._running[-1]
        refused = [module for module in self._running if module in self.refusals]
        reason = f"{type(refused[-1]).__name__}: {self.refusals[refused[-1]]}" if refused else ""
        remark = "" if self._remark == "" else "; ".join(filter(None, (self._remark, reason)))
        self.calls.append(LayerCall(self._layers[w.data_ptr()], call, remark))


def calls(
    model: nn.Module, inputs: Sequence[Any], named_inputs: Mapping[str, Any], fuse: bool
) -> list[LayerCall]:
    """Each call of one step."""
    listener = _Listener(model)
    with contextlib.ExitStack() as stack:
        step = stack.enter_context(steps.stepping(model, inputs, named_inputs))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(override.at_least(scope.SURVEY))
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                stack.enter_context(module.register_forward_pre_hook(listener.enter, prepend=True))
                stack.enter_context(module.register_forward_hook(listener.leave, always_call=True))
        stack.callback(setattr, scope.thread, "listener", scope.thread.listener)
        scope.thread.listener = listener
        if fuse:
            fusion.fuse(model)
        step()
    return listener.calls


def placement(name: str, call: Call, is_forced: bool) -> Placement:
    """What the stored records say now. Nothing is timed, whatever the find mode."""
    problem, device, now = call.problem, call.device, settings.current()
    facts = Facts(now, Stored(problem, device, now), True, is_forced, torch._C._get_cudnn_enabled())
    try:
        decision = decide(problem, device, facts)
    except NotTunedError as error:
        return Placement(name, problem, "none", str(error))
    solver = decision.solution.solver if decision.solution else "pytorch"
    return Placement(name, problem, solver, decision.reason)
