"""Converts a model: hooks raise the thread's level while its modules run. Nothing else about it changes."""

import contextlib
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tuner.torch import override, scope

_is_compiling = torch.compiler.is_compiling


class _Thread(threading.local):
    def __init__(self) -> None:
        self.entered: dict[int, int] = {}  # for each running module's id, the level before it


_thread = _Thread()


def _run_compiled_at(level: int) -> bool:
    """Called while Dynamo traces a converted module: the graph that it builds is to run at this level."""
    with contextlib.suppress(Exception):  # Dynamo's inner workings. Without them, PyTorch's kernels run
        from torch._dynamo.symbolic_convert import InstructionTranslator

        output = InstructionTranslator.current_tx().output
        if not (
            torch.compiler.is_exporting() or output.export or hasattr(output.compiler_fn, "convtune_level")
        ):
            output.compiler_fn = _compiler_at(output.compiler_fn, level)
    return True


_run_compiled_at._dynamo_marked_constant = True  # type: ignore[attr-defined]  # without importing Dynamo


def _compiler_at(compiler: Any, level: int) -> Any:
    @wraps(compiler)
    def compile_graph(*arguments: Any, **named: Any) -> Callable[..., Any]:
        graph = compiler(*arguments, **named)

        def run(*inputs: Any) -> Any:
            with scope.at_least(level):
                return graph(*inputs)

        return run

    compile_graph.convtune_level = level  # type: ignore[attr-defined]
    return compile_graph


class _Enter:
    """Saved models name this class and `_leave`."""

    def __init__(self, level: int) -> None:
        self.convtune_level = level
        override.need(self, level)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Enter, (self.convtune_level,)

    def __call__(self, module: nn.Module, inputs: Any) -> None:
        if _is_compiling():
            _run_compiled_at(self.convtune_level)
        elif scope.thread.level != scope.SURVEY:
            # It is there already if a KeyboardInterrupt cut its last call short.
            _thread.entered.setdefault(id(module), scope.thread.level)
            scope.set_thread_level(self.convtune_level)


def _leave(module: nn.Module, inputs: Any, output: Any) -> None:
    """Tools that move hooks between modules may unbalance them, so this also leaves all that is inside."""
    if not _is_compiling() and id(module) in (entered := _thread.entered):
        while (last := entered.popitem())[0] != id(module):
            pass
        scope.set_thread_level(last[1])


def may_convolve(module: nn.Module) -> bool:
    """It is a convolution layer, or holds what could be the filter of a functional call."""
    tensors = (*module._parameters.values(), *module._buffers.values())
    return isinstance(module, nn.modules.conv._ConvNd) or any(
        each is not None and not is_lazy(each) and each.dim() > 2 for each in tensors
    )


def is_own_hook(hook: Any) -> bool:
    return hook is _leave or isinstance(hook, _Enter)


def _remove_hooks(module: nn.Module) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for number in [number for number, hook in hooks.items() if is_own_hook(hook)]:
            del hooks[number]
            module._forward_hooks_always_called.pop(number, None)


def convert(model: nn.Module, level: int) -> None:
    """The root reaches every functional call. The layers serve where a part of the model is called alone."""
    enter = _Enter(level)
    for module in model.modules():
        is_wanted = module is model or may_convolve(module) or scope.level_of(module)
        if is_wanted and not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
            _remove_hooks(module)
            module.register_forward_pre_hook(enter)
            module.register_forward_hook(_leave, always_call=True)


def revert(model: nn.Module) -> None:
    for module in model.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            _remove_hooks(module)


def _converted_class() -> None:
    """Models that were saved by earlier releases name this: see classes.py."""
