"""Where a fused module's call arrives. It runs a program whose guards hold, or else its own code."""

import contextlib
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as every_module
from torch.utils._device import DeviceContext

from tuner.torch import layers, scope
from tuner.torch.fusion.guards import MISSING
from tuner.torch.fusion.program import OWN_CODE, Program
from tuner.torch.fusion.recording import CALL_IMPL, has_users_hooks, level_inside, record

MAX_RECORDINGS = 16  # that a module keeps, and that it may make in a row
CALLS_PER_RECORDING = 256  # after that. A recording costs as much as some tens of calls

_C: Any = torch._C
_dynamo = _C._dynamo.eval_frame
# `nn.Module.__call__` runs this attribute if it is set. `Module.compile` sets it too, and so takes over.
_SLOT = "_compiled_call_impl"
_RECORDINGS = "_convtune_recordings"
ATTRIBUTES = (_SLOT, _RECORDINGS)  # all that fusing adds to a module


class Recordings:
    """A module's recordings, latest first. Saved models name this class.

    PyTorch leaves the slot out of a copy or a pickle. This object is in a second attribute too, and
    making it again fills the slot.
    """

    def __init__(self, module: nn.Module | None) -> None:
        self.kept: list[tuple[Any, Program]] = []  # replaced as a whole, since other threads read it
        self.allowance: float = MAX_RECORDINGS
        self._module: Any = weakref.ref(module) if module is not None else lambda: None
        if module is not None:
            vars(module).setdefault(_SLOT, self)

    def __reduce__(self) -> tuple[Any, ...]:
        # A class with a `__reduce__` of its own may not exist yet while its attributes are pickled.
        module: Any = self._module()
        is_usual = all(
            getattr(type(module), name) is getattr(object, name) for name in ("__reduce__", "__reduce_ex__")
        )
        return Recordings, (module if is_usual else None,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Recordings":
        """Never copies the module, whose own `__deepcopy__` may be copying its attributes one by one."""
        return Recordings(memo.get(id(self._module())))

    def __bool__(self) -> bool:
        """Libraries such as PEFT take a true value in the slot to mean that the module is compiled."""
        return False

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        # The caller is not always the module that this was made for: `DataParallel`'s replicas share it.
        if is_dynamo_compiling():
            module: Any = self._module()
            _trace_the_caller()
            return module._call_impl(*arguments, **named)
        module = sys._getframe(1).f_locals["self"]
        if (
            (module.training and _C.is_grad_enabled())
            or _dynamo.get_eval_frame_callback() is not None
            or _is_watched()
            or type(module)._call_impl is not CALL_IMPL
            or "_call_impl" in module.__dict__
        ):
            return module._call_impl(*arguments, **named)
        if has_users_hooks(module):
            watches_gradients = module._backward_hooks or module._backward_pre_hooks
            return CALL_IMPL(module if watches_gradients else _WithProgram(module, self), *arguments, **named)
        result = self.run(module, arguments, named)
        return module._call_impl(*arguments, **named) if result is OWN_CODE else result

    def run(self, module: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        level = level_inside(module)
        state = level, *_modes()
        for recorded_state, recording in self.kept:
            if recorded_state == state and (result := recording(module, arguments, named)) is not MISSING:
                return result
        self.allowance = min(self.allowance + 1 / CALLS_PER_RECORDING, MAX_RECORDINGS)
        # During a capture, the recording's own operations would be captured too.
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if is_capturing or (self.allowance < 1 and level != scope.SURVEY):
            return OWN_CODE
        recording = record(module, arguments, named, Recordings)
        if level != scope.SURVEY:  # a survey's program talks to that survey's listener
            self.allowance -= 1
            self.kept = [(state, recording), *self.kept[: MAX_RECORDINGS - 1]] if recording else self.kept
        result = recording(module, arguments, named) if recording else OWN_CODE
        return OWN_CODE if result is MISSING else result


def _trace_the_caller() -> bool:
    """Dynamo has no `sys._getframe`. It runs this as it traces, which sets the traced variable `module`."""
    with contextlib.suppress(Exception):  # Dynamo's inner workings
        from torch._dynamo.symbolic_convert import InstructionTranslator

        frame: Any = InstructionTranslator.current_tx().output.current_tx
        frame.symbolic_locals["module"] = frame.parent.symbolic_locals["self"]
    return True


_trace_the_caller._dynamo_marked_constant = True  # type: ignore[attr-defined]  # without importing Dynamo


def _modes() -> tuple[Any, ...]:
    """All that changes what an operation gives, besides its arguments."""
    autocast = _C._is_any_autocast_enabled() and [
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu")
    ]
    device = _C._len_torch_function_stack() and _C._get_function_stack_at(0).device
    return _C.is_grad_enabled(), autocast, torch.get_default_dtype(), device


def _is_watched() -> bool:
    """Whether a tracer, a transform, a mode or a global hook must see the model's own operations."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
        # `torch.device` is a mode, but only fills in a default.
        or (
            (modes := _C._len_torch_function_stack())
            and (modes > 1 or type(_C._get_function_stack_at(0)) is not DeviceContext)
        )
    )


def _run_hook(hook: Callable[..., Any], module: nn.Module, _: Any, *arguments: Any) -> Any:
    return hook(module, *arguments)


class _Hooks:
    """A live view of the hooks, since one may add or remove another. Each gets the real module."""

    def __init__(self, module: nn.Module, table: dict[int, Callable[..., Any]]) -> None:
        self._module, self._table = module, table

    def items(self) -> list[tuple[int, Callable[..., Any]]]:
        return [(key, partial(_run_hook, hook, self._module)) for key, hook in self._table.items()]


class _WithProgram:
    """Takes a module's place in `nn.Module._call_impl`, so that PyTorch itself runs its hooks."""

    def __init__(self, module: nn.Module, recordings: Recordings) -> None:
        self._module, self._recordings, self._forward = module, recordings, module.forward
        self._forward_pre_hooks = _Hooks(module, module._forward_pre_hooks)
        self._forward_hooks = _Hooks(module, module._forward_hooks)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def forward(self, /, *arguments: Any, **named: Any) -> Any:
        # A pre-hook may have entered a mode, or replaced `forward` too late for this call.
        is_stopped = _is_watched() or self._module.forward != self._forward
        result = OWN_CODE if is_stopped else self._recordings.run(self._module, arguments, named)
        return self._forward(*arguments, **named) if result is OWN_CODE else result


# After a graph break Dynamo would compile this frame by itself, anew for each module.
layers.never_compile_alone(Recordings.__call__, nor_its_calls=False)


def fuse(model: nn.Module) -> None:
    """Every module that holds a convolution can be recorded by itself, in case its parent cannot."""
    unfuse(model)
    for module in model.modules():
        is_single_layer = type(module).__module__ == nn.modules.conv.__name__
        if is_single_layer or isinstance(module, torch.jit.ScriptModule) or vars(module).get(_SLOT):
            continue
        if any(map(layers.may_convolve, module.modules())):
            vars(module)[_SLOT] = vars(module)[_RECORDINGS] = Recordings(module)


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_RECORDINGS, None)
        if type(vars(module).get(_SLOT)) is Recordings:
            del vars(module)[_SLOT]
