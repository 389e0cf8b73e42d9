"""Serves an operator in Python: the C kernel's misses, and every call where that kernel is missing."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solvers.cuda.program import raise_pending
from tuner.runtime import dispatch, table
from tuner.runtime.call import Arrays, BoundCall, Call
from tuner.runtime.libraries import library_of
from tuner.runtime.rounds import Measurement
from tuner.runtime.table import Binding, Entry
from tuner.select.choice import Solution
from tuner.settings import Settings, numbered
from tuner.torch import native, scope, timing

_TENSORS: Any = library_of(Tensor)


class Part(NamedTuple):
    """One problem within a call of an operator."""

    describe: Callable[[Arrays], Call]  # raises ValueError or TypeError for what convtune does not run
    arguments: Sequence[str]  # the buffer that each argument is to it, by position; "" for none
    results: Sequence[str]  # and each result
    is_companion: bool = False  # of the part before it

    def arrays(self, given: Sequence[Any]) -> dict[str, Tensor]:
        pairs = zip(self.arguments, given, strict=False)
        return {name: tensor for name, tensor in pairs if name and isinstance(tensor, Tensor)}


def unsupported(reason: str) -> Part:
    """For a call that is no problem of ours. `usage()` gives the reason."""

    def describe(arrays: Arrays) -> Call:
        raise ValueError(reason)

    return Part(describe, (), ())


def _is_real(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.is_floating_point()


def _all_or_nothing(pytorch: Callable[..., Any], arguments: Sequence[Any], ours: Sequence[Any]) -> Any:
    return None if ours[0] else pytorch(*arguments)


class Operator(NamedTuple):
    """A row in the table of operators. fallbacks.c has a function of the same name."""

    name: str
    parts: Callable[..., Sequence[Part | None]]  # from its arguments
    pytorch_symbol: (
        str  # of its C++ kernel. `{device}` stands for cpu or cuda, and `{namespace}` for that mangled
    )
    # The arguments by which a backward pass finds the policy of its forward pass.
    x: int
    w: int
    # Computes with PyTorch's kernel what is not ours, as the function in fallbacks.c does.
    fallback: Callable[[Callable[..., Any], Sequence[Any], Sequence[Any]], Any] = _all_or_nothing
    momentum: int | None = None  # the argument that is no part of the key

    @property
    def is_shared(self) -> bool:
        return self.fallback is not _all_or_nothing

    @property
    def is_backward(self) -> bool:
        return self.name.endswith("backward")


class TorchInvocation(dispatch.Invocation):
    """A call that PyTorch can run too. Here it then gives None, and the caller runs PyTorch's operations."""

    has_fallback = True

    def __init__(
        self, parts: Sequence[Part | None], arguments: Sequence[Any], w: int, momentum: float
    ) -> None:
        self._parts, self.arguments, self._w, self._momentum = parts, arguments, w, momentum
        self.is_cudnn_enabled = torch._C._get_cudnn_enabled()

    def serve(self, key: Hashable, policy: int, epoch: int) -> Any:
        self.level, options_number = scope.split(policy)
        if scope.leave_if_interrupted():
            key, self.level = None, scope.level()
        self.key, self.is_forced = None if self.level == scope.SURVEY else key, self.level == scope.FORCED
        with torch._C.DisableTorchFunction():  # subclasses and modes have had their turn
            return dispatch.serve(self, self.key, numbered(options_number), epoch)

    def parts(self) -> Sequence[Call | Binding]:
        return [self._describe(part) if part and self.level else Binding() for part in self._parts]

    def _describe(self, part: Part) -> Call | Binding:
        if part.is_companion:  # whatever is wrong, the part before it says so
            with contextlib.suppress(ValueError, TypeError, RuntimeError, ImportError, OSError):
                return replace(part.describe(part.arrays(self.arguments)), is_companion=True)
            return Binding()
        try:
            call = part.describe(part.arrays(self.arguments))
        except (ValueError, TypeError) as error:  # PyTorch runs it, or raises its own error
            return dispatch.fallback(None, str(error))
        except (RuntimeError, ImportError, OSError) as error:
            return dispatch.unusable_gpu(None, error)
        if self.level == scope.SURVEY and not call.is_empty and scope.thread.listener:
            scope.thread.listener(call, self.arguments[self._w])
        return Binding() if call.is_empty or self.level == scope.SURVEY else call

    def run(self, bound: Sequence[BoundCall | None]) -> Any:
        results = self.run_pytorch(bound)
        for call, part in zip(bound, self._parts, strict=True):
            if call and part:
                ours, theirs = (
                    call(part.arrays(self.arguments), self._momentum),
                    results or [None] * len(part.results),
                )
                results = tuple(map(ours.get, part.results, theirs))
        return results[0] if isinstance(results, tuple) and len(results) == 1 else results

    def run_pytorch(self, bound: Sequence[BoundCall | None]) -> Any:
        return None

    def measure(
        self, index: int, call: Call, settings: Settings, configs: Sequence[Solution]
    ) -> Measurement | None:
        part = self._parts[index]
        assert part

        def pytorch(arrays: Arrays) -> Arrays:
            is_double = arrays[next(iter(call.operands))].dtype is torch.float64
            arguments = [
                arrays.get(name, given.double() if is_double and _is_real(given) else given)
                for name, given in zip_longest(part.arguments, self.arguments)
            ]
            results = self.run_pytorch_for(part, arguments)
            named = zip(part.results, [results] if isinstance(results, Tensor) else results, strict=False)
            return {name: result for name, result in named if result is not None}

        return timing.Burst(call, part.arrays(self.arguments), self._momentum, pytorch).measure(
            configs, settings
        )

    def run_pytorch_for(self, part: Part, arguments: Sequence[Any]) -> Any:
        """One part's results alone, by their positions."""
        raise NotImplementedError

    def publish(self, entry: Entry) -> bool:
        return native.publish(
            self.key, entry, [(part.arguments, part.results) if part else ((), ()) for part in self._parts]
        )


# The kernel that ours replaced, by operator and dispatch key.
replaced: dict[tuple[str, str], Callable[..., Any]] = {}


def _pytorch(name: str, *arguments: Any) -> Any:
    is_cuda = any(isinstance(argument, Tensor) and argument.is_cuda for argument in arguments)
    with scope.paused():  # `_convolution` calls `cudnn_convolution`, which is ours too
        return replaced[name, "CUDA" if is_cuda else "CPU"](*arguments)


class _OperatorInvocation(TorchInvocation):
    def __init__(self, operator: Operator, arguments: Sequence[Any]) -> None:
        momentum = arguments[operator.momentum] if operator.momentum else 0.0
        with torch._C.DisableTorchFunction():
            super().__init__(operator.parts(*arguments), arguments, operator.w, momentum)
        self._operator = operator

    def run_pytorch(self, bound: Sequence[BoundCall | None]) -> Any:
        return self._operator.fallback(partial(_pytorch, self._operator.name), self.arguments, bound)

    def run_pytorch_for(self, part: Part, arguments: Sequence[Any]) -> Any:
        if self._operator.is_shared:  # its last argument says which results are wanted
            arguments = [*arguments[:-1], [bool(name) for name in part.results]]
        return _pytorch(self._operator.name, *arguments)


def python_key(name: Hashable, policy: int, arguments: Sequence[Any]) -> Hashable:
    """What the C kernel's key holds."""
    others = [type(argument) if isinstance(argument, Tensor) else repr(argument) for argument in arguments]
    tensors = _TENSORS.signature(argument for argument in arguments if isinstance(argument, Tensor))
    return name, policy, native.flags(), *others, *tensors


def python_kernel(operator: Operator, *arguments: Any) -> Any:
    epoch = table.epoch
    with torch._C.DisableTorchFunction():
        policy = scope.policy(arguments[operator.x], arguments[operator.w], operator.is_backward)
        if scope.split(policy)[0] == scope.OFF:
            return _pytorch(operator.name, *arguments)
        key = python_key(
            operator.name, policy, [a for at, a in enumerate(arguments) if at != operator.momentum]
        )
    return _OperatorInvocation(operator, arguments).serve(key, policy, epoch)


class _Raiser(Tensor):
    """Carries an exception through PyTorch's C shim, which would lose its type: see pytorch.c."""

    errors: list[BaseException]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise args[0].errors.pop()  # with no cycle to keep the failed call's memory


def missed(operator: Operator, *arguments: Any) -> Any:
    """Serve a call for the C kernel, and tell it how to serve the next."""
    epoch, (key, policy) = table.epoch, native.missed(native.linked())
    raise_pending()
    return _OperatorInvocation(operator, arguments).serve(key, policy, epoch)


def carry_error(result_count: int, error: BaseException) -> Any:
    """What `missed` gives in place of raising."""
    with native.unobserved():
        raiser = Tensor._make_wrapper_subclass(_Raiser, (), device="cpu")  # type: ignore[arg-type]
    raiser.errors = [error]
    native.linked().fail(f"{type(error).__name__}: {error}".encode(errors="replace"))
    return raiser if result_count == 1 else (raiser, *[None] * (result_count - 1))
