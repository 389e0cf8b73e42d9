"""Records one call of a module, with the modules that it calls in turn."""

import weakref
from typing import Any

from torch import nn

from tuner.torch import layers, scope
from tuner.torch.fusion import program
from tuner.torch.fusion.graph import OperationFailed
from tuner.torch.fusion.guards import Unrecordable
from tuner.torch.fusion.sandbox import Sandbox, pytorchs_own
from tuner.torch.fusion.stand_ins import StandIn, target_of

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
CALL_IMPL = pytorchs_own("_call_impl")


def _is_convtunes(hook: Any) -> bool:
    """These only set the level, or tell a survey which layer is running."""
    listener = scope.thread.listener
    return layers.is_own_hook(hook) or (listener is not None and getattr(hook, "__self__", None) is listener)


def has_users_hooks(module: nn.Module) -> bool:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return bool(module._backward_hooks or module._backward_pre_hooks) or not all(map(_is_convtunes, hooks))


class _Recorder:
    def __init__(self, own_slot: type) -> None:
        self.sandbox, self._own_slot = Sandbox(self._call_module), own_slot
        self.level = scope.level()  # the highest that a hook of convtune's would set

    def _call_module(self, stand_in: StandIn, /, *arguments: Any, **named: Any) -> Any:
        """`nn.Module.__call__`."""
        sandbox, guards, module = self.sandbox, self.sandbox.guards, target_of(stand_in).value
        attributes, path = sandbox.instance_dictionary(stand_in)
        slot = type(attributes.get("_compiled_call_impl"))
        guards.require(f"type({path}.get('_compiled_call_impl')) is {guards.name(slot)}")
        if slot not in (type(None), self._own_slot):
            raise Unrecordable(f"its {type(module).__name__} is compiled")
        guards.require_constant(f"('_call_impl' in {path})", "_call_impl" in attributes)
        if sandbox.member(type(module), "_call_impl") is not CALL_IMPL or "_call_impl" in attributes:
            raise Unrecordable(f"its {type(module).__name__} is called in a way of its own")
        if has_users_hooks(module):
            guards.require(f"{guards.name(has_users_hooks)}({target_of(stand_in).path})")
            raise Unrecordable(f"its {type(module).__name__} has a hook")
        for table in _HOOK_TABLES:
            hooks, text = list(attributes[table].values()), f"{path}[{table!r}]"
            guards.require(f"[*{text}.values()] == {guards.name(hooks)}" if hooks else f"not {text}")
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


def record(
    module: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any], own_slot: type
) -> program.Program | None:
    """None if PyTorch refuses these arguments. The module's own hooks are left to the caller."""
    recorder = _Recorder(own_slot)
    sandbox, title = recorder.sandbox, type(module).__name__
    try:
        try:
            inputs = sandbox.wrap(arguments, "arguments"), sandbox.wrap(named, "named")
            sandbox.finish(recorder.forward(sandbox.wrap(module, "module"), *inputs))
        except Exception as error:  # the model's own, or from what a stand-in cannot do
            raise Unrecordable(f"recording it raised {type(error).__name__}: {error}") from None
        return program.write(title, sandbox.tracer, sandbox.guards, recorder.level)
    except OperationFailed:
        return None
    except Unrecordable as refusal:
        if listener := scope.thread.listener:
            listener.refusals[module] = str(refusal)  # type: ignore[attr-defined]
        return program.refusal(title, sandbox.tracer, sandbox.guards)
    finally:
        sandbox.close()
