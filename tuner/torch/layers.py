"""Converts a model: hooks raise the thread's level while its modules run. Nothing else about it changes."""

import contextlib
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tuner.torch import override, scope

_is_compiling = torch.compiler.is_compiling
# The hooks' key. PyTorch's own numbers start again in each process, so they clash in a loaded model.
# They also differ between layers, for each of which Dynamo would then compile anew.
_KEY = -1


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

    def __init__(self, level: int, *_unused: Any) -> None:  # 0.1's pickles give one more argument
        self.convtune_level = level
        override.need(self, level)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Enter, (self.convtune_level,)

    @property
    def __name__(self) -> str:
        """TorchScript asks for it."""
        raise AttributeError("convtune's hooks cannot be scripted: use tuner.torch.enable(), not convert()")

    def __call__(self, module: nn.Module, inputs: Any) -> None:
        if _is_compiling():
            _run_compiled_at(self.convtune_level)
        elif scope.thread.level != scope.SURVEY:
            if _KEY not in module._forward_hooks:  # programs clear this table to be rid of their own hooks
                _add_leave(module)
            scope.enter(id(module), self.convtune_level, sys._getframe(1))


def _leave(module: nn.Module, inputs: Any, output: Any) -> None:
    if not _is_compiling():
        scope.leave(id(module))


def never_compile_alone(function: Any, nor_its_calls: bool) -> None:
    """Dynamo may still trace the function as a part of its caller."""
    frames: Any = torch._C._dynamo.eval_frame
    calls = frames._FrameAction.SKIP if nor_its_calls else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(
        function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, calls)
    )


# Run eagerly, the hooks set the level around a compiled `forward`, whose graph may be a plain module's.
never_compile_alone(_Enter.__call__, nor_its_calls=True)
never_compile_alone(_leave, nor_its_calls=True)


def _add_leave(module: nn.Module) -> None:
    module._forward_hooks[_KEY] = _leave
    module._forward_hooks_always_called[_KEY] = True


def members(model: nn.Module) -> dict[int, nn.Module]:
    """`model.modules()` by id. A module may have no hash, or a list of its own by that name."""
    found: dict[int, nn.Module] = {}
    waiting: list[Any] = [model]
    while waiting:
        if (module := waiting.pop()) is not None and id(module) not in found:
            found[id(module)] = module
            waiting += module._modules.values()
    return found


def may_convolve(module: nn.Module) -> bool:
    """It is a convolution layer, or holds what could be the filter of a functional call."""
    held = (*module._parameters.values(), *module._buffers.values())
    ranks = (tensor.dim() for tensor in held if tensor is not None and not is_lazy(tensor))
    return isinstance(module, nn.modules.conv._ConvNd) or any(rank > 2 for rank in ranks)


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
    for module in members(model).values():
        is_wanted = module is model or may_convolve(module) or scope.level_of(module)
        if is_wanted and not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
            _remove_hooks(module)
            module._forward_pre_hooks[_KEY] = enter
            _add_leave(module)


def revert(model: nn.Module) -> None:
    for module in members(model).values():
        if not isinstance(module, torch.jit.ScriptModule):
            _leave(module, None, None)  # it may be running, or have been interrupted
            _remove_hooks(module)


def _converted_class() -> None:
    """Models that were saved by earlier releases name this: see saved.py."""
