"""Where a fused module's call arrives. It runs a program whose guards hold, or else its own code."""

import contextlib
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as every_module
from torch.utils._device import DeviceContext

from tuner import settings
from tuner.torch import layers, scope
from tuner.torch.fusion.guards import MISSING
from tuner.torch.fusion.program import OWN_CODE, OtherSizes, Program
from tuner.torch.fusion.recording import CALL_IMPL, has_users_hooks, level_inside, record

MAX_RECORDINGS = 16  # that a module keeps
# A recording costs as much as up to a few hundred calls, and a module may differ in every call, as when it is
# given a step's number. So after its first in each mode it may make only a few, and then one every so often.
SPARE_RECORDINGS, CALLS_PER_RECORDING = 3, 256
# A module whose recordings serve one size each gets another for a size that has come so often. The figure
# grows with each that it gets, so that sizes that seldom return cost next to nothing.
CALLS_PER_SIZE = (2, 4, 8, 16, 32, 64, 128, 128, 128, 128, 128, 128)
_MAX_COUNTED_SIZES = 1024

_C: Any = torch._C
compiler = _C._dynamo.eval_frame.get_eval_frame_callback  # not None inside a compiled function
# `nn.Module.__call__` runs this attribute if it is set. `Module.compile` sets it too, and so takes over.
SLOT = "_compiled_call_impl"
_RECORDINGS = "_convtune_recordings"
ATTRIBUTES = (SLOT, _RECORDINGS)  # all that fusing adds to a module
_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm)
# The modules whose slots `disable` empties. By id, since a module may define equality.
seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


class _Thread(threading.local):
    is_at_new_size = False  # a module is running its own code, because it has no recording for this size


_thread = _Thread()


class Recordings:
    """A module's recordings, latest first. Saved models name this class.

    PyTorch leaves the slot out of a copy or a pickle. This object is in a second attribute too, and
    making it again fills the slot.
    """

    def __init__(self, module: nn.Module | None) -> None:
        self.kept: list[tuple[Any, Program]] = []  # replaced as a whole, since other threads read it
        self._states: list[Any] = []  # in which it has been called
        self._spare: float = SPARE_RECORDINGS
        self._calls_by_size: Counter[OtherSizes] = Counter()
        self._calls_needed: tuple[int, ...] = CALLS_PER_SIZE
        self._module: Any = weakref.ref(module) if module is not None else lambda: None
        if module is not None:
            vars(module).setdefault(SLOT, self)

    def __reduce__(self) -> tuple[Any, ...]:
        module: Any = self._module()
        if module is not None and not is_converted(module):  # the saved model must not need convtune
            return type(None), ()
        # A class with a `__reduce__` of its own may not exist yet while its attributes are pickled.
        is_usual = all(
            getattr(type(module), name) is getattr(object, name) for name in ("__reduce__", "__reduce_ex__")
        )
        return Recordings, (module if is_usual else None,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Recordings":
        """Never copies the module, whose own `__deepcopy__` may be copying its attributes one by one."""
        if (copy := memo.get(id(self._module()))) is not None and id(self._module()) in seen:
            seen[id(copy)] = copy
        return Recordings(copy)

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
            compiler() is not None
            or must_run_own_code()
            or type(module)._call_impl is not CALL_IMPL
            or "_call_impl" in module.__dict__
        ):
            return module._call_impl(*arguments, **named)
        if has_users_hooks(module):
            watches_gradients = module._backward_hooks or module._backward_pre_hooks
            return CALL_IMPL(module if watches_gradients else _WithProgram(module, self), *arguments, **named)
        return self.run(module, module._call_impl, arguments, named)

    def run(self, module: nn.Module, own_code: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        state, sizes = (level_inside(module), *_modes()), None
        for recorded_state, program in self.kept:
            if recorded_state == state and (result := program(module, arguments, named)) is not MISSING:
                if type(result) is not OtherSizes:
                    return own_code(*arguments, **named) if result is OWN_CODE else result
                sizes = result
        # Tuned problems are those of the whole module, and db-only accepts no others.
        must_record = state[0] == scope.SURVEY or settings.current().find_mode == "db-only"
        if must_record or (self._may_record(state) if sizes is None else self._is_hot(sizes)):
            may_fix_sizes = must_record or sizes is not None or not _thread.is_at_new_size
            recorded = self._record(state, module, arguments, named, Recordings, may_fix_sizes)
            result = recorded(module, arguments, named) if recorded else OWN_CODE
            if type(result) is not OtherSizes:
                return own_code(*arguments, **named) if result is OWN_CODE or result is MISSING else result
        elif sizes is None:
            return own_code(*arguments, **named)
        was_at_new_size, _thread.is_at_new_size = _thread.is_at_new_size, True
        try:
            return own_code(*arguments, **named)
        finally:
            _thread.is_at_new_size = was_at_new_size

    def _is_hot(self, sizes: OtherSizes) -> bool:
        if len(self._calls_by_size) > _MAX_COUNTED_SIZES:
            self._calls_by_size.clear()
        self._calls_by_size[sizes] += 1
        if not self._calls_needed or self._calls_by_size[sizes] < self._calls_needed[0]:
            return False
        del self._calls_by_size[sizes]
        self._calls_needed = self._calls_needed[1:]
        return True

    def _may_record(self, state: tuple[Any, ...]) -> bool:
        if state not in self._states:
            self._states.append(state)
            return True
        self._spare = min(self._spare + 1 / CALLS_PER_RECORDING, SPARE_RECORDINGS)
        if self._spare < 1:
            return False
        self._spare -= 1
        return True

    def _record(self, state: tuple[Any, ...], *call: Any) -> Program | None:
        # During a capture, the recording's own operations would be captured too.
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return None
        program = record(*call)
        if program and state[0] != scope.SURVEY:  # a survey's program talks to that survey's listener
            self.kept = [(state, program), *self.kept[: MAX_RECORDINGS - 1]]
        return program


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
    return _C.is_grad_enabled(), autocast, torch.get_default_dtype(), device, _C._get_cudnn_enabled()


def must_run_own_code() -> bool:
    """Whether a tracer, a transform, a mode or a global hook must see the model's own operations."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        # A checkpoint runs the code again, perhaps under a mode, and needs it to save the same tensors then.
        or (_C.is_grad_enabled() and _C._autograd._top_saved_tensors_default_hooks(False))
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
        if must_run_own_code() or self._module.forward != self._forward:
            return self._forward(*arguments, **named)
        return self._recordings.run(self._module, self._forward, arguments, named)


# After a graph break Dynamo would compile this frame by itself, anew for each module.
layers.never_compile_alone(Recordings.__call__, nor_its_calls=False)


def can_fuse(module: nn.Module) -> bool:
    """Each module that holds a convolution or a norm is recorded by itself, if its parent cannot be."""
    is_single_layer = type(module).__module__.startswith("torch.nn.modules") and not module._modules
    is_compiled = (
        isinstance(module, torch.jit.ScriptModule) or vars(module).get(SLOT) or "_orig_mod" in module._modules
    )
    return not (is_single_layer or is_compiled) and any(
        layers.may_convolve(member) or isinstance(member, _NORMS)
        for member in layers.members(module).values()
    )


def is_converted(module: nn.Module) -> bool:
    return _RECORDINGS in vars(module)


def fuse(model: nn.Module) -> None:
    unfuse(model)
    for module in filter(can_fuse, layers.members(model).values()):
        vars(module)[SLOT] = vars(module)[_RECORDINGS] = Recordings(module)


def unfuse(model: nn.Module) -> None:
    for module in layers.members(model).values():
        vars(module).pop(_RECORDINGS, None)
        if type(vars(module).get(SLOT)) is Recordings:
            del vars(module)[SLOT]
