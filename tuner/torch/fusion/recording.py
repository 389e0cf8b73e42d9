"""Records one call of a module, with the modules that it calls in turn."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import nn

from tuner.torch import layers, scope
from tuner.torch.fusion import program
from tuner.torch.fusion.graph import NeedsSizes, OperationFailed
from tuner.torch.fusion.guards import Unrecordable
from tuner.torch.fusion.sandbox import Sandbox, pytorchs_own
from tuner.torch.fusion.stand_ins import StandIn, target_of

CALL_IMPL = pytorchs_own("_call_impl")


def _is_convtunes(hook: Any) -> bool:
    """These only set the level, or tell a survey which layer is running."""
    listener = scope.thread.listener
    return layers.is_own_hook(hook) or (listener is not None and getattr(hook, "__self__", None) is listener)


def has_users_hooks(module: nn.Module) -> bool:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return bool(module._backward_hooks or module._backward_pre_hooks) or not all(map(_is_convtunes, hooks))


def _additions(own_slot: type, attributes: dict[str, Any]) -> Any:
    """What a module's call runs besides `forward`: its hooks, or None if the call has been taken over."""
    slot = attributes.get("_compiled_call_impl")
    if "_call_impl" in attributes or not (slot is None or type(slot) is own_slot):
        return None
    if attributes["_backward_hooks"] or attributes["_backward_pre_hooks"]:
        return None
    before, after = attributes["_forward_pre_hooks"], attributes["_forward_hooks"]
    return (*before.values(), *after.values()) if before or after else ()


class _Recorder:
    def __init__(self, own_slot: type, may_fix_sizes: bool) -> None:
        self.sandbox = Sandbox(self._call_module, may_fix_sizes)
        self._additions = partial(_additions, own_slot)
        self.level = scope.level()  # the highest that a hook of convtune's would set

    def _call_module(self, stand_in: StandIn, /, *arguments: Any, **named: Any) -> Any:
        """`nn.Module.__call__`."""
        sandbox, guards, module = self.sandbox, self.sandbox.guards, target_of(stand_in).value
        attributes, path = sandbox.instance_dictionary(stand_in)
        if sandbox.member(type(module), "_call_impl") is not CALL_IMPL:
            raise Unrecordable(f"its {type(module).__name__} is called in a way of its own")
        if has_users_hooks(module):
            guards.require(f"{guards.name(has_users_hooks)}({target_of(stand_in).path})")
            raise Unrecordable(f"its {type(module).__name__} has a hook")
        found = self._additions(attributes)
        guards.require(f"{guards.name(self._additions)}({path}) == {guards.name(found)}")
        if found is None:
            raise Unrecordable(f"its {type(module).__name__} is compiled, or is called in a way of its own")
        return self.forward(stand_in, arguments, named)

    def forward(self, stand_in: Any, arguments: Any, named: Any) -> Any:
        tracer, module = self.sandbox.tracer, target_of(stand_in).value
        outer, tracer.module = tracer.module, weakref.ref(module)
        self.level = max(self.level, level_inside(module))
        result = stand_in.forward(*arguments, **named)
        tracer.module = outer
        return result


def level_inside(module: nn.Module) -> int:
    """What the module's hooks would make of the level."""
    own, outer = scope.level_of(module), scope.level()
    return max(own, scope.process_level()) if own and outer != scope.SURVEY else outer


def _saving_nothing(function: Any, *arguments: Any) -> Any:
    """For a backward pass. Ctrl-C could strike inside `saved_tensors_hooks`, and leave its hooks for good."""
    autograd: Any = torch._C._autograd
    if not autograd._saved_tensors_hooks_is_enabled():
        return function(*arguments)
    try:
        autograd._push_saved_tensors_default_hooks(lambda tensor: None, lambda nothing: nothing)
        return function(*arguments)
    finally:
        autograd._pop_saved_tensors_default_hooks()


def record(
    module: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any], own_slot: type, may_fix_sizes: bool
) -> program.Program | None:
    """None if PyTorch refuses these arguments. The module's own hooks are left to the caller."""
    recorder = _Recorder(own_slot, may_fix_sizes)
    sandbox, title = recorder.sandbox, type(module).__name__
    try:
        try:
            sandbox.is_wrapping_arguments = True
            inputs = sandbox.wrap(arguments, "arguments"), sandbox.wrap(named, "named")
            sandbox.is_wrapping_arguments = False
            with scope.paused():  # no kernel is compiled for these operations
                sandbox.finish(_saving_nothing(recorder.forward, sandbox.wrap(module, "module"), *inputs))
            return program.write(title, sandbox, recorder.level)
        except Exception as error:  # the model's own, or from what a stand-in cannot do
            raise Unrecordable(f"recording it raised {type(error).__name__}: {error}") from None
    except OperationFailed:
        return None
    except Unrecordable as refusal:
        if listener := scope.thread.listener:
            listener.refusals[module] = str(refusal)
        return program.refusal(title, sandbox.tracer, needs_sizes=type(refusal) is NeedsSizes)
    finally:
        sandbox.close()
