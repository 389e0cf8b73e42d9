"""The two convolution operators in Python: the C library's slow path, and all of it where that is missing."""

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solvers.cuda.program import raise_pending
from tuner import settings as settings_module
from tuner.runtime import table, torch_link
from tuner.runtime.arguments import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, TRANSPOSE, Function, Options
from tuner.runtime.binding import Binding, declined
from tuner.runtime.libraries import library_of
from tuner.settings import Settings
from tuner.torch import routes, scope

FORWARD_OPERATOR, BACKWARD_OPERATOR = "_convolution", "convolution_backward"
_TENSORS: Any = library_of(Tensor)


class _Part(NamedTuple):
    """One result of an operator, as a call of one of the four functions."""

    function: Function
    buffers: tuple[str, str, str]  # what the operator's three tensors are to it; "" if nothing
    options: Options

    def arrays(self, tensors: Sequence[Any]) -> dict[str, Tensor]:
        named = dict(zip(self.buffers, tensors, strict=False))
        return {name: named[name] for name in (*self.function.names, "bias") if named.get(name) is not None}


def _forward_parts(arguments: Sequence[Any]) -> list[_Part | None]:
    stride, padding, dilation, transposed, output_padding, groups, _, deterministic, _, tf32 = arguments[3:]
    # A traced model carries the switches of its tracing, as it does for PyTorch's kernels.
    switches = routes.allows_tf32(tf32), deterministic or routes.switches()[1]
    options = Options(stride, padding, dilation, groups, *switches, output_padding=output_padding)
    if transposed:
        return [_Part(TRANSPOSE, ("y", "w", "bias"), options)]
    return [None if any(output_padding) else _Part(FORWARD, ("x", "w", "bias"), options)]


def _backward_parts(arguments: Sequence[Any]) -> list[_Part | None]:
    """dx and dw. A transposed layer is an ordinary one with x and y exchanged."""
    _dy, x, w, _, stride, padding, dilation, transposed, output_padding, groups, wanted = arguments
    options = partial(Options, stride, padding, dilation, groups, *routes.switches())
    if not transposed:
        of_x = _Part(BACKWARD_DATA, ("y", "", "w"), options(result_shape=x.shape))
        of_w = _Part(BACKWARD_WEIGHTS, ("y", "x", ""), options(result_shape=w.shape))
    # Output padding of a stride or more makes the ordinary convolution of dy larger than x.
    elif max(output_padding) < min(stride) or (
        len(output_padding) == len(stride) and all(map(operator.lt, output_padding, stride))
    ):
        of_x = _Part(FORWARD, ("x", "", "w"), options())
        of_w = _Part(BACKWARD_WEIGHTS, ("x", "y", ""), options(result_shape=w.shape))
    else:
        return [None, None]
    return [of_x if wanted[0] else None, of_w if wanted[1] else None]


@cache
def pytorch_kernel(name: str, dispatch_key: str) -> Callable[..., Any]:
    """The kernel that was registered when this was first called, which must be before ours is."""
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, dispatch_key))
    return partial(torch.library.get_kernel(f"aten::{name}", dispatch_key).call_boxed, keys)


def _pytorch(name: str, *arguments: Any) -> Any:
    is_cuda = any(tensor is not None and tensor.is_cuda for tensor in arguments[:3])
    return pytorch_kernel(name, "CUDA" if is_cuda else "CPU")(*arguments)


class _Call:
    """One call of either operator."""

    def __init__(self, name: str, arguments: Sequence[Any]) -> None:
        self.name, self.arguments, self.is_backward = name, arguments, name == BACKWARD_OPERATOR
        self.x, self.w = arguments[self.is_backward :][:2]
        self.parts = (_backward_parts if self.is_backward else _forward_parts)(arguments)

    def entry(self, level: int, settings: Settings, has_earned: bool) -> table.Entry:
        geometry = self.arguments[3 + self.is_backward :]
        uses_cudnn = torch._C._get_cudnn_enabled() if self.is_backward else geometry[8]
        layer, bindings, site = routes.Layer(self.x, self.w, geometry[3]), [], None
        for part in self.parts:
            if not part or level == scope.OFF:
                bindings.append(Binding(None))
            elif not uses_cudnn:
                bindings.append(declined(None, "cuDNN is switched off"))
            else:
                options = part.options._replace(output_padding=geometry[4])
                arrays = part.arrays(self.arguments)
                binding, found = routes.route(
                    part.function, arrays, options, layer, level, settings, has_earned
                )
                bindings.append(binding)
                site = site or found
        return table.Entry(bindings, site)

    def run(self, entry: table.Entry) -> Any:
        pairs = zip(entry.calls, self.parts, strict=True)
        ours: list[Any] = [
            call and part and partial(call, part.arrays(self.arguments)) for call, part in pairs
        ]
        if not self.is_backward:
            return ours[0]() if ours[0] else _pytorch(self.name, *self.arguments)
        dy, *others, wanted = self.arguments
        theirs, results = [wanted[0] and not ours[0], wanted[1] and not ours[1], wanted[2]], [None] * 3
        if theirs[0] or theirs[1] or not any(ours):
            results = [*_pytorch(self.name, dy, *others, theirs)]
        elif wanted[2]:
            results[2] = dy.sum([0, *range(2, dy.dim())])
        return *(run() if run else result for run, result in zip(ours, results, strict=False)), results[2]

    def serve(self, key: Any, policy: int, epoch: int, publish: Callable[[table.Entry], bool]) -> Any:
        level, settings = policy % 2**scope.LEVEL_BITS, settings_module.numbered(policy >> scope.LEVEL_BITS)
        key = None if level == scope.SURVEY else key
        with torch._C.DisableTorchFunction():  # subclasses and modes have had their turn
            return table.serve(key, settings, epoch, partial(self.entry, level), self.run, publish)


def python_kernel(name: str, *arguments: Any) -> Any:
    epoch, is_backward = table.epoch(), name == BACKWARD_OPERATOR
    with torch._C.DisableTorchFunction():
        policy = scope.policy(arguments[is_backward], arguments[is_backward + 1], is_backward)
        if policy % 2**scope.LEVEL_BITS == scope.OFF:
            return _pytorch(name, *arguments)
        tensors = _TENSORS.signature(each for each in arguments[:3] if each is not None)
    key = name, policy, torch_link.flags(), repr(arguments[3:]), *tensors
    return _Call(name, arguments).serve(key, policy, epoch, bool)


class _Raiser(Tensor):
    """Carries an exception through PyTorch's C shim, which would lose its type: see pytorch.c."""

    errors: list[BaseException]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise args[0].errors.pop()  # with no cycle to keep the failed call's memory


def missed(name: str, *arguments: Any) -> Any:
    """Serve a call for the C library, and tell it how to serve the next."""
    library = torch_link.linked()
    try:
        epoch, key, policy = table.epoch(), torch_link.missed_key(library), torch_link.missed_policy(library)
        raise_pending()
        with torch._C.DisableTorchFunction():
            call = _Call(name, arguments)
        names = [part.buffers if part else () for part in call.parts]
        return call.serve(key, policy, epoch, partial(torch_link.publish, key, names))
    except BaseException as error:
        with torch_link.unobserved():
            raiser = Tensor._make_wrapper_subclass(_Raiser, (), device="cpu")  # type: ignore[arg-type]
        raiser.errors = [error]
        library.fail(f"{type(error).__name__}: {error}".encode(errors="replace"))
        return (raiser, None, None) if name == BACKWARD_OPERATOR else raiser
